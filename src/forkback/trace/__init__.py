"""Events, commits, names and the operation log."""
