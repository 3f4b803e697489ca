"""The streams to one server: a program's pipes, or HTTP."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2
from anyio.abc import ObjectReceiveStream
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from forkback.agent.tools import ToolError
from forkback.integrations.mcp.config import Definition
from forkback.integrations.mcp.listing import sound_tools

CALL_SECONDS = 1800


class Transport:
    def __init__(self, leave_out: Callable[[str], None]) -> None:
        """`leave_out` is told of each malformed tool."""
        self._leave_out = leave_out
        self.refusal = ""
        """The HTTP status of the latest request, if that was refused."""

    @asynccontextmanager
    async def open(self, to: Definition, auth: httpx2.Auth | None, log: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            if to.type == "stdio":
                if not os.path.isdir(to.cwd):
                    raise ToolError(f"Its cwd, {to.cwd}, is not a directory.")
                program = StdioServerParameters(
                    command=to.command, args=list(to.args), env=to.env, cwd=to.cwd
                )
                streams = stdio_client(program, log)
            elif to.type == "sse":
                streams = sse_client(to.url, to.headers, sse_read_timeout=CALL_SECONDS, auth=auth)
            else:
                http = httpx2.AsyncClient(
                    headers=to.headers,
                    timeout=CALL_SECONDS,
                    auth=auth,
                    event_hooks={"response": [self._note_status]},
                )
                await stack.enter_async_context(http)
                streams = streamable_http_client(to.url, http_client=http)
            incoming, outgoing = await stack.enter_async_context(streams)
            yield _Screened(incoming, self._leave_out), outgoing

    async def _note_status(self, response: httpx2.Response) -> None:
        refused = response.is_error and response.request.method == "POST"
        self.refusal = f"HTTP {response.status_code} {response.reason_phrase}" if refused else ""


class _Screened(ObjectReceiveStream[Any]):
    """A server's messages, with the malformed tools taken out before the SDK reads them."""

    def __init__(self, incoming: Any, leave_out: Callable[[str], None]) -> None:
        self._incoming = incoming
        self._leave_out = leave_out

    async def receive(self) -> Any:
        item = await self._incoming.receive()
        if not isinstance(item, Exception) and isinstance(item.message, types.JSONRPCResponse):
            result = item.message.result
            if isinstance(result.get("tools"), list):
                result["tools"] = sound_tools(result["tools"], self._leave_out)
        return item

    async def aclose(self) -> None:
        await self._incoming.aclose()
