"""An agent behind HTTP, for many users."""

from forkback.server.app import AgentServer

__all__ = ["AgentServer"]
