"""The Linux driver: namespaces, overlayfs and CRIU."""
