"""The Model protocol, real providers and a scripted model."""

from forkback.models.protocol import (
    ContextOverflowError,
    Model,
    ModelError,
    ModelRequest,
    ToolSchema,
)
from forkback.models.provider import ProviderModel

__all__ = [
    "ContextOverflowError",
    "Model",
    "ModelError",
    "ModelRequest",
    "ProviderModel",
    "ToolSchema",
]
