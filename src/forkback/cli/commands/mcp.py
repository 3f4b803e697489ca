"""`mcp`, and the MCP servers of the commands that run an agent."""

import sys
from functools import partial
from typing import TYPE_CHECKING

import click

from forkback.cli.opening import ImageChoice, start_branch
from forkback.cli.options import (
    branch_option,
    named_image,
    named_permissions,
    open_repo,
    sandbox_options,
)
from forkback.cli.terminal import notify, safe
from forkback.repo.repo import Branch, Repo, core_of
from forkback.trace.history import check_branch_name
from forkback.trace.permissions import Permissions

if TYPE_CHECKING:
    from forkback.integrations.mcp.client import McpServers

trust_option = click.option(
    "--trust-project-mcp",
    "trust_project",
    is_flag=True,
    help="Start the project's MCP servers this once, without asking.",
)


@click.command()
@branch_option
@sandbox_options
def mcp(name: str) -> None:
    """Serve a branch's shell, files and history over MCP, on stdio."""
    from forkback.integrations.mcp.server import serve_branch

    check_branch_name(name)
    serve_branch(name, partial(open_served, open_repo(), name, named_permissions(), named_image()))


def open_served(
    repo: Repo, name: str, named: Permissions | None, image: ImageChoice | None
) -> Branch:
    """Open a branch. As in the chat, only a new one gets the permissions of the TOML files."""
    from forkback.defaults import load_defaults

    if not core_of(repo).exists(name):
        named = load_defaults(repo.workspace).permissions_with(named, repo.workspace)
    return start_branch(repo, name, named, image)


def open_mcp(repo: Repo, trust_project: bool) -> "McpServers":
    """Start the workspace's MCP servers, which end with the command. It may ask the user."""
    from forkback.integrations.mcp.client import McpServers

    ask = _ask if all(each and each.isatty() for each in (sys.stdin, sys.stderr)) else None
    servers = McpServers(repo.workspace, trust_project=trust_project, ask=ask)
    notify(servers.notices)
    context = click.get_current_context()
    context.call_on_close(lambda: notify(servers.take_notices()))
    return context.with_resource(servers)


def _ask(question: str) -> bool:
    return click.confirm(safe(question), err=True)
