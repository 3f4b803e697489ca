"""An agent behind HTTP, for many users."""

from forkback.backends.protocol import User
from forkback.server.app import AgentServer

__all__ = ["AgentServer", "User"]
