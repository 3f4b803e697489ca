"""The driver for where there are no namespaces or overlays: a directory for each branch."""
