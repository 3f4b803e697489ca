"""The features of the harness, one to a file."""
