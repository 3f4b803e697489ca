"""pydantic-ai's models, on HTTP connections that Forkback opens and can rewrite."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

import httpx2
import pydantic_ai
from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import Provider, infer_provider_class

from forkback.models.endpoint import Endpoint

pydantic_ai.BANNER_ENABLED = False  # The banner would start a version check over the network.

rewrite_body: ContextVar[Callable[[bytes], bytes]] = ContextVar("rewrite_body")
"""Applied to each request that the present task sends, after the SDK has encoded it."""
hear_chat: ContextVar[Callable[[bytes], bytes]] = ContextVar("hear_chat")
"""Applied to each line of a Chat Completions stream that the present task opens."""


class _RewritingClient(httpx2.AsyncClient):
    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        request.headers.pop("content-length", None)
        rewritten = httpx2.Request(
            request.method,
            request.url,
            headers=request.headers,
            content=rewrite_body.get()(await request.aread()),
            extensions=request.extensions,
        )
        response = await super().send(rewritten, **options)
        changes = {"responses": _with_call_id, "completions": hear_chat.get()}
        change = changes.get(request.url.path.rpartition("/")[2])
        if change and "content-encoding" not in response.headers:
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _Lines(response.stream, change)
        return response


class _Lines(httpx2.AsyncByteStream):
    """A stream whose lines each go through a function."""

    def __init__(self, stream: httpx2.AsyncByteStream, change: Callable[[bytes], bytes]) -> None:
        self._stream = stream
        self._change = change

    async def __aiter__(self) -> AsyncIterator[bytes]:
        unfinished = b""
        async for chunk in self._stream:
            lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
            yield b"\n".join(map(self._change, lines.split(b"\n"))) + newline
        yield unfinished

    async def aclose(self) -> None:
        await self._stream.aclose()


def _with_call_id(line: bytes) -> bytes:
    """llama.cpp's Responses stream gives a tool call no id, and its arguments would be lost."""
    if not line.startswith(b"data:") or b'"response.output_item.' not in line:
        return line
    event = json.loads(line.removeprefix(b"data:"))
    if "call_id" in (item := event.get("item") or {}):
        item.setdefault("id", item["call_id"])
    return b"data: " + json.dumps(event).encode()


class Connections:
    """One model for each event loop, because a connection belongs to the loop that opened it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._open: dict[asyncio.AbstractEventLoop, tuple[Model, AsyncGenerator[Model]]] = {}

    async def model(self) -> Model:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            holder = self._hold(loop)
            self._open[loop] = await anext(holder), holder
        return self._open[loop][0]

    async def _hold(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[Model]:
        """A loop closes its generators as it ends, so a generator can close the connection then."""
        http = new_http_client()
        try:
            yield build_model(self._endpoint, http)
        finally:
            self._open.pop(loop, None)
            await http.aclose()


def new_http_client() -> httpx2.AsyncClient:
    # The caller has its own timeout. A day here only keeps the SDKs from applying theirs.
    return _RewritingClient(timeout=httpx2.Timeout(86_400, connect=10))


def build_model(endpoint: Endpoint, http: httpx2.AsyncClient) -> Model:
    """Our providers have the names that the library gives them. It imports only this one's SDK."""
    make: Callable[..., Provider[Any]] = infer_provider_class(endpoint.provider)
    provider = make(base_url=endpoint.url, api_key=endpoint.key or "none", http_client=http)
    return infer_model(endpoint.name, lambda _: provider)
