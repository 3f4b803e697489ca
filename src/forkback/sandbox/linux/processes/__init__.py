"""A container's processes: starting, watching, freezing and restarting them."""
