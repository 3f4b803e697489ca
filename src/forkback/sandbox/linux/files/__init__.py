"""A container's files: from trees to overlay layers, and from its writes back to trees."""
