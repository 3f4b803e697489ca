"""What a container sees: the plan of its mounts, and the code in init that makes them."""
