"""The loop, the state fold, tools and the middleware protocol."""
