"""The trace viewer: a page, and the private routes that it calls."""
