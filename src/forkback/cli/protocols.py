"""`mcp` and `acp`, and the MCP servers of the commands that run an agent."""

import sys
from typing import TYPE_CHECKING

import click

from forkback.cli.terminal import notify, safe
from forkback.repo.repo import Repo

if TYPE_CHECKING:
    from forkback.integrations.mcp.client import McpServers

trust_option = click.option(
    "--trust-project-mcp",
    "trust_project",
    is_flag=True,
    help="Start the project's MCP servers this once, without asking.",
)


def open_mcp(repo: Repo, trust_project: bool) -> "McpServers":
    """Start the workspace's MCP servers, which end with the command. It may ask the user."""
    from forkback.integrations.mcp.client import McpServers

    ask = _ask if all(each and each.isatty() for each in (sys.stdin, sys.stderr)) else None
    servers = McpServers(repo.workspace, trust_project=trust_project, ask=ask)
    notify(servers.notices)
    return click.get_current_context().with_resource(servers)


def _ask(question: str) -> bool:
    return click.confirm(f"{safe(question)}\nTrust it from now on?", err=True)
