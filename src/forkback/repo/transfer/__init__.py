"""Push and pull: moving branches through a directory or an S3-compatible store."""
