"""What a store keeps on disk, as plain bytes and rows: its database, objects and locks."""
