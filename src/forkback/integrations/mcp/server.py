"""A branch as an MCP server: each call of another agent is a step that can be taken back."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from forkback.agent.calls import as_result
from forkback.agent.definition import Definition
from forkback.agent.loop import open_loop
from forkback.agent.run import Options
from forkback.agent.tools import Tool, ToolError, from_function
from forkback.agent.transcript import with_text, without_colours
from forkback.backends.branch import BranchBackend
from forkback.errors import ForkbackError
from forkback.integrations.mcp.content import to_mcp
from forkback.integrations.mcp.history import Family
from forkback.middleware.files import Files
from forkback.middleware.offload import Offload
from forkback.middleware.processes import Processes
from forkback.middleware.shell import Shell
from forkback.models.scripted import ScriptedModel
from forkback.repo.repo import Branch
from forkback.repo.report import explained, listed
from forkback.repo.steps import remarks
from forkback.threads import to_the_end
from forkback.trace.conversation import ToolOutcome
from forkback.trace.messages import ToolCall, ToolMessage

_INSTRUCTIONS = """\
These tools work on a branch: a private copy of the user's project, at the same path, with its own \
processes. Use them for all reading, editing and running, as other tools do not see the branch. \
Each call is a step that log lists and revert takes back, and fork lets you try two ways. \
Each execute call gets a fresh shell with no input; start a server with `&` and it lives on. \
The user's files change only when they run `forkback apply {name}`."""
_BRANCH = {"type": "string", "description": "A fork of yours. Omit it for your first branch."}
_HISTORY_READS, _HISTORY_MOVES = ("log", "diff"), ("fork", "revert", "sync")
_RESULT_TOKENS = 15_000


def serve_branch(name: str, open_branch: Callable[[], Branch]) -> None:
    """Serve on standard input and output until the client leaves."""
    tools = _BranchTools(open_branch)
    server: Server[Any] = Server(
        "forkback",
        version=version("forkback"),
        instructions=_INSTRUCTIONS.format(name=name),
        on_list_tools=tools.list_tools,
        on_call_tool=tools.call_tool,
    )

    async def serve() -> None:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    asyncio.run(serve())


class _BranchTools:
    """The first call opens the branch: clients start a server in any folder, and wait little."""

    def __init__(self, open_branch: Callable[[], Branch]) -> None:
        self._open_branch = open_branch
        self._family: Family | None = None
        self._news: list[str] = []
        self._opening = asyncio.Lock()
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        features = [Offload(_RESULT_TOKENS), Files(), Shell(), Processes()]
        self._agent = Definition("mcp", ScriptedModel([]), "", (), features, BranchBackend())
        self._history = {
            name: from_function(partial(getattr(Family, name), None, None))
            for name in (*_HISTORY_READS, *_HISTORY_MOVES)
        }
        """Only their schemas are used, so the family and the branch are left blank."""
        self._tools = self._agent.tools | self._history

    async def list_tools(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[*map(_listing, self._tools.values())])

    async def call_tool(
        self, _: object, asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        arguments = dict(asked.arguments or {})
        on = arguments.pop("branch", None)
        call = ToolCall(f"mcp_{secrets.token_hex(8)}", asked.name, arguments)
        try:
            with explained():
                result = await self._perform(call, on)
        except ForkbackError as error:
            result = as_result(call, error)
        news, self._news = self._news, []
        return to_mcp(_with_notices(result, news))

    async def _perform(self, call: ToolCall, on: object) -> ToolMessage:
        if call.name not in self._tools:
            raise ToolError(f"There is no tool {call.name!r}. Use: {', '.join(self._tools)}.")
        if not isinstance(on, str | None):
            raise ToolError(f"branch is the name of a fork, not {on!r:.80}.")
        async with self._opening:
            family = self._family or await to_the_end(self._open)
            branch = await to_the_end(family.member, on)
        async with self._queues[branch.name]:
            if call.name not in self._history:
                return await self._step(branch, call)
            arguments = self._history[call.name].parse(call.args)
            work = getattr(family, call.name)
            return as_result(call, await to_the_end(work, branch, **arguments))

    def _open(self) -> Family:
        branch = self._open_branch()
        self._news = list(branch.notices)
        if paths := branch.unsynced():
            self._news.append(f"The branch lacks the user's edits to {listed(paths)}. Call sync.")
        self._family = Family(branch)
        return self._family

    async def _step(self, branch: Branch, call: ToolCall) -> ToolMessage:
        """The branch is held only during a call, so that the user can work on it in between."""
        async with open_loop(self._agent, branch, Options()) as loop:
            await loop.prepare(call).perform()
        head = loop.conversation.writer.head
        assert isinstance(head.event, ToolOutcome)
        return _with_notices(without_colours(head.event.message), remarks(head))


def _listing(tool: Tool) -> types.Tool:
    schema = tool.schema.parameters
    return types.Tool(
        name=tool.name,
        description=tool.schema.description,
        input_schema={**schema, "properties": {**schema["properties"], "branch": _BRANCH}},
        annotations=types.ToolAnnotations(
            read_only_hint=tool.order == "reads" or tool.name in _HISTORY_READS
        ),
    )


def _with_notices(result: ToolMessage, notices: list[str]) -> ToolMessage:
    return with_text(result, "\n\n".join([result.text, *notices])) if notices else result
