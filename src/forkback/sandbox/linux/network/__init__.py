"""A sandbox's network: its own loopback, and a way out for any TCP client."""
