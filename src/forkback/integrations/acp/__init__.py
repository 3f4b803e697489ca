"""The Agent Client Protocol: an agent inside an editor."""

from forkback.integrations.acp.server import AgentServerACP
from forkback.integrations.acp.stdio import run_acp

__all__ = ["AgentServerACP", "run_acp"]
