"""The Model Context Protocol: the tools of other servers, and a server for a branch."""

from forkback.integrations.mcp.client import load_mcp_tools

__all__ = ["load_mcp_tools"]
