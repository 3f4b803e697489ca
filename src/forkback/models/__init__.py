"""The Model protocol, real providers and a scripted model."""
