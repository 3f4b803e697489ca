"""A workspace's MCP servers, with their tools and prompts."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from forkback.agent.tools import Tool
from forkback.errors import ForkbackError, UsageError
from forkback.integrations.mcp.config import Server, find_servers
from forkback.integrations.mcp.trust import is_trusted, question, trust
from forkback.repo.report import count, explained

if TYPE_CHECKING:  # The SDK is slow to import.
    from forkback.integrations.mcp.connection import Connection
    from forkback.integrations.mcp.prompts import Prompt
    from forkback.integrations.mcp.toolset import ServerTools

ON_HOST = "MCP tools act on the host, not in the branch, and no revert takes back what they do."


@contextmanager
def load_mcp_tools(
    workspace: str | os.PathLike[str] = ".", *, trust_project: bool = False
) -> Iterator[list[Tool]]:
    """The tools of the servers in `.mcp.json`, which run until the block ends.

    A project's server is used if the user has approved it, or with `trust_project`. Each server
    or tool that is left out gives a warning.
    """
    with McpServers(workspace, trust_project=trust_project, remedy="trust_project=True") as servers:
        for problem in servers.problems:
            warnings.warn(problem, stacklevel=3)
        yield servers.tools
        for problem in servers.take_notices():
            warnings.warn(problem, stacklevel=3)


class McpServers(ExitStack):
    """Making one blocks until each server has started or failed. Close it to end them.

    `ask` puts a question to the user: whether to trust a server, or to sign in to one.
    `servers` take the place of those in the `.mcp.json` files.
    """

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        *,
        trust_project: bool = False,
        ask: Callable[[str], bool] | None = None,
        servers: Sequence[Server | UsageError] | None = None,
        remedy: str = "--trust-project-mcp",
    ) -> None:
        super().__init__()
        self.problems: list[str] = []
        self._workspace = os.path.realpath(workspace)
        self._running: dict[Connection, ServerTools] = {}
        chosen = {}
        for server in find_servers(self._workspace) if servers is None else servers:
            if isinstance(server, UsageError):
                self.problems.append(str(server))
            elif trust_project or self._approved(server, ask):
                chosen[server.name] = server
            else:
                self.problems.append(
                    f"Skipped the MCP server {server.name!r} of {server.source}, as it is not "
                    f"approved. Approve it when `forkback` asks in a terminal, or pass {remedy}."
                )
        if chosen:
            with ExitStack() as stack:
                self._start(stack, [chosen[name] for name in sorted(chosen)], ask)
                self.push(stack.pop_all())
        self._told = len(self.problems)

    @property
    def tools(self) -> list[Tool]:
        """Those that the servers began with. An agent that has them learns of later ones.

        They are sorted by name, so that the prompt's prefix is the same at each start.
        """
        tools = (tool for toolset in self._running.values() for tool in toolset.first.values())
        return sorted(tools, key=lambda tool: tool.name)

    @property
    def prompts(self) -> dict[str, "Prompt"]:
        """The prompts that the servers offer now, by the names of their commands."""
        if not self._running:
            return {}
        from forkback.integrations.mcp.prompts import Prompt

        found = (Prompt(c, listed) for c in self._running for listed in c.listing.prompts.values())
        return {prompt.name: prompt for prompt in found}

    @property
    def notices(self) -> list[str]:
        """What to tell the user at the start."""
        running = ", ".join(
            f"{connection.server.name} ({count(len(toolset.current), 'tool')})"
            for connection, toolset in self._running.items()
        )
        return [*self.problems, f"MCP servers: {running}. {ON_HOST}"] if running else self.problems

    def take_notices(self) -> list[str]:
        """The problems that have come up since the start, or since this was last called."""
        news = self.problems[self._told :]
        self._told += len(news)
        return news

    def describe(self) -> str:
        """Every server with its tools and prompts, and what is wrong with the rest."""
        tools = [
            f"{tool.name} ({'read-only' if tool.effect == 'reversible' else 'irreversible'})"
            for toolset in self._running.values()
            for tool in toolset.current
        ]
        prompts = [f"/{name} {prompt.usage}".strip() for name, prompt in self.prompts.items()]
        lines = [*self.notices, *tools, *prompts]
        return "\n".join(lines) or "No .mcp.json file defines an MCP server."

    def _warn(self, problem: str) -> None:
        if problem not in self.problems:  # Each new listing would repeat it.
            self.problems.append(problem)

    def _approved(self, server: Server, ask: Callable[[str], bool] | None) -> bool:
        if not server.in_project or is_trusted(self._workspace, server):
            return True
        if not (ask and ask(question(server))):
            return False
        with explained():
            trust(self._workspace, server)
        return True

    def _start(
        self, stack: ExitStack, servers: list[Server], ask: Callable[[str], bool] | None
    ) -> None:
        from anyio.from_thread import start_blocking_portal

        from forkback.integrations.mcp.connection import Connection
        from forkback.integrations.mcp.toolset import ServerTools

        portal = stack.enter_context(start_blocking_portal())
        stack.callback(portal.call, portal.stop, True)
        connections = [Connection(each, self._workspace, portal, self._warn) for each in servers]
        starts = [portal.start_task_soon(connection.start) for connection in connections]
        for connection, start in zip(connections, starts, strict=True):
            called = f"The MCP server {connection.server.name!r} of {connection.server.source}"
            question = f"{called} needs you to sign in. Do that now, in a browser?"
            if start.exception() and connection.demand and ask and ask(question):
                start = portal.start_task_soon(connection.start)
            try:
                start.result()
                self._running[connection] = ServerTools(connection)
            except ForkbackError as error:
                self.problems.append(f"{called} did not start. {error}")
