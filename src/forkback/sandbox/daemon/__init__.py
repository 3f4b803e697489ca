"""What the local drivers share: a process for each store that holds its sandboxes."""
