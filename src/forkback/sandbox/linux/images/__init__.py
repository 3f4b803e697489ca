"""Container images: reading them from their sources, keeping them unpacked, and running in them."""
