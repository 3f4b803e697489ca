"""The tools of a workspace's MCP servers."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from forkback.agent.tools import Tool
from forkback.errors import ForkbackError, UsageError
from forkback.integrations.mcp.config import Server, find_servers
from forkback.integrations.mcp.trust import is_trusted, question, trust
from forkback.repo.report import count, explained

ON_HOST = "MCP tools act on the host, not in the branch, and no revert takes back what they do."


@contextmanager
def load_mcp_tools(
    workspace: str | os.PathLike[str] = ".", *, trust_project: bool = False
) -> Iterator[list[Tool]]:
    """The tools of the servers in `.mcp.json`, which run until the block ends.

    A project's server is used if the user has approved it, or with `trust_project`. Each server
    that is left out gives a warning.
    """
    with McpServers(workspace, trust_project=trust_project, remedy="trust_project=True") as servers:
        for problem in servers.problems:
            warnings.warn(problem, stacklevel=3)
        yield servers.tools


class McpServers(ExitStack):
    """Making one blocks until each server has started or failed. Close it to end them.

    `ask` gets the words that describe an unapproved server, and says whether the user approves.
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
        self._tools: dict[str, list[Tool]] = {}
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
                self._start(stack, [chosen[name] for name in sorted(chosen)])
                self.push(stack.pop_all())

    @property
    def tools(self) -> list[Tool]:
        """They are sorted by name, so that the prompt's prefix is the same at each start."""
        return sorted((t for tools in self._tools.values() for t in tools), key=lambda t: t.name)

    @property
    def notices(self) -> list[str]:
        """What to tell the user at the start."""
        running = ", ".join(f"{n} ({count(len(t), 'tool')})" for n, t in self._tools.items())
        return [*self.problems, f"MCP servers: {running}. {ON_HOST}"] if running else self.problems

    def describe(self) -> str:
        """Every server with its tools, and what is wrong with the rest."""
        lines = [
            f"{tool.name} ({'read-only' if tool.effect == 'reversible' else 'irreversible'})"
            for tool in self.tools
        ]
        return "\n".join([*self.notices, *lines]) or "No .mcp.json file defines an MCP server."

    def _approved(self, server: Server, ask: Callable[[str], bool] | None) -> bool:
        if not server.in_project or is_trusted(self._workspace, server):
            return True
        if not (ask and ask(question(server))):
            return False
        with explained():
            trust(self._workspace, server)
        return True

    def _start(self, stack: ExitStack, servers: list[Server]) -> None:
        from anyio.from_thread import start_blocking_portal

        from forkback.integrations.mcp.connection import Connection  # The SDK is slow to import.

        portal = stack.enter_context(start_blocking_portal())
        stack.callback(portal.call, portal.stop, True)
        starts = [
            portal.start_task_soon(Connection(server, self._workspace, portal).tools)
            for server in servers
        ]
        for server, start in zip(servers, starts, strict=True):
            try:
                self._tools[server.name] = start.result()
            except ForkbackError as error:
                self.problems.append(
                    f"The MCP server {server.name!r} of {server.source} did not start. {error}"
                )
