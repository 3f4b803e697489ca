"""The memory of a container's processes, dumped and restored with CRIU."""
