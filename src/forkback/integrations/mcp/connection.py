"""One server's connection, and its tools as the agent's own."""

import asyncio
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from hashlib import sha256
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from forkback.agent.tools import Tool, ToolError
from forkback.errors import ForkbackError
from forkback.integrations.mcp.config import Definition, Server
from forkback.integrations.mcp.content import from_mcp
from forkback.models.protocol import ToolSchema
from forkback.settings import Setting
from forkback.trace.messages import ToolMessage

_START_SECONDS = Setting("FORKBACK_MCP_TIMEOUT", 30, step=1)
_CALL_SECONDS = 1800
_LOG_TOLD = 500
_ON_HOST = "[It acts on the host, not on your branch's files or processes.]"

# Failures are told as notices. Without a handler, tracebacks would be printed over the chat.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Connection:
    """It lives on the portal's event loop, so that runs on any other loop can share it."""

    def __init__(self, server: Server, workspace: str, portal: BlockingPortal) -> None:
        self.server = server
        self._workspace = workspace
        self._portal = portal
        self._client: Client | None = None
        self._starting = asyncio.Lock()
        self._lost = asyncio.Event()
        self._status = ""

    async def tools(self) -> list[Tool]:
        async with self._starting:
            return [self._tool(each) for each in await self._start()]

    async def _start(self) -> list[types.Tool]:
        listed: asyncio.Future[list[types.Tool]] = asyncio.Future()
        self._lost = asyncio.Event()
        # A portal takes tasks only from other threads, and ends them when it closes.
        await anyio.to_thread.run_sync(self._portal.start_task_soon, self._hold, listed)
        return await listed

    async def _hold(self, listed: asyncio.Future[list[types.Tool]]) -> None:
        """Keep the connection until it is lost or the portal closes."""
        lost, failure = self._lost, ""
        with tempfile.TemporaryFile("a+", errors="replace") as log:
            try:
                seconds = _START_SECONDS.read()
                with anyio.move_on_after(seconds) as scope:
                    async with self._connect(self.server.resolved(self._workspace), log) as client:
                        tools = await _all_tools(client)
                        scope.deadline, self._client = float("inf"), client
                        listed.set_result(tools)
                        await lost.wait()
                failure = f"It did not answer in {seconds:g} s. {_START_SECONDS.name} sets that."
            except Exception as error:
                failure = self._explain(error)
            finally:
                lost.set()
                if not listed.done():
                    log.seek(0)
                    said = self.server.redacted(log.read(1 << 20)).strip()[-_LOG_TOLD:]
                    listed.set_exception(ToolError(failure + (said and f" It said: {said}")))

    @asynccontextmanager
    async def _connect(self, to: Definition, log: Any) -> AsyncIterator[Client]:
        async def note_status(response: httpx2.Response) -> None:
            refused = response.is_error and response.request.method == "POST"
            self._status = f"HTTP {response.status_code} {response.reason_phrase}" * refused

        async with AsyncExitStack() as stack:
            if to.type == "stdio":
                if not os.path.isdir(to.cwd):
                    raise ToolError(f"Its cwd, {to.cwd}, is not a directory.")
                program = StdioServerParameters(
                    command=to.command, args=list(to.args), env=to.env, cwd=to.cwd
                )
                transport = stdio_client(program, log)
            elif to.type == "sse":
                transport = sse_client(to.url, to.headers, sse_read_timeout=_CALL_SECONDS)
            else:
                http = httpx2.AsyncClient(
                    headers=to.headers,
                    timeout=_CALL_SECONDS,
                    event_hooks={"response": [note_status]},
                )
                await stack.enter_async_context(http)
                transport = streamable_http_client(to.url, http_client=http)
            us = types.Implementation(name="forkback", version=version("forkback"))
            client = Client(transport, client_info=us, validate_tool_results=False)
            yield await stack.enter_async_context(client)

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, FileNotFoundError):
            return (
                f"There is no program {self.server.definition.command!r}. Install it, and "
                'put any arguments in "args".'
            )
        cause = str(error).partition("\n")[0] or type(error).__name__
        if self._status and not isinstance(error, ForkbackError):
            cause = f"{self._status}: {cause}"
        return self.server.redacted(cause.removesuffix(".") + ".")

    def _tool(self, listed: types.Tool) -> Tool:
        async def call(**arguments: Any) -> object:
            work = self._portal.start_task_soon(self._call, listed.name, arguments)
            return await asyncio.wrap_future(work)

        schema = ToolSchema(
            _tool_name(self.server.name, listed.name),
            f"{listed.description or listed.name}\n{_ON_HOST}",
            {"properties": {}, **listed.input_schema},
        )
        reads = listed.annotations and listed.annotations.read_only_hint
        return Tool(call, schema, dict, "reversible" if reads else "irreversible")

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolMessage:
        async with self._starting:
            if self._lost.is_set():
                await self._start()
        client, lost = self._client, self._lost
        assert client
        try:
            return from_mcp(await client.call_tool(name, arguments, _CALL_SECONDS))
        except Exception as error:
            cause = f"The MCP server {self.server.name!r} failed: {self._explain(error)}"
            answered = isinstance(error, MCPError) and error.code != types.CONNECTION_CLOSED
            if self._status or not answered:
                lost.set()
                cause += " The call may have taken effect. The next one connects afresh."
            raise ToolError(cause) from None


async def _all_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    page = await client.list_tools()
    tools = page.tools
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return list({each.name: each for each in tools}.values())


def _tool_name(server: str, tool: str) -> str:
    """Providers take 64 plain characters. A name that had to change gets a hash, to stay apart."""
    wanted = f"mcp__{server}__{tool}"
    name = re.sub(r"[^\w-]", "_", wanted, flags=re.ASCII)
    if name == wanted and len(name) <= 64 and "__" not in server:
        return name
    return f"{name[:57]}_{sha256(ascii((server, tool)).encode()).hexdigest()[:6]}"
