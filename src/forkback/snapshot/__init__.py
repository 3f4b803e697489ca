"""Content-addressed file trees: storing, reading, comparing and merging them."""
