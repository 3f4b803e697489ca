"""pydantic-ai's models, on HTTP connections of ours."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

import httpx2
import pydantic_ai
from pydantic_ai.models import Model

from forkback.models.endpoint import Endpoint

pydantic_ai.BANNER_ENABLED = False  # Its version check starts only from the banner.

rewrite_body: ContextVar[Callable[[bytes], bytes]] = ContextVar("rewrite_body")
"""Applied to each request that the present task sends, after the SDK has encoded it."""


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
        if request.url.path.endswith("/responses") and "content-encoding" not in response.headers:
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _NamedCalls(response.stream)
        return response


class _NamedCalls(httpx2.AsyncByteStream):
    """llama.cpp's Responses stream gives a tool call no id, and its arguments would be lost."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        unfinished = b""
        async for chunk in self._stream:
            lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
            yield b"\n".join(map(_with_call_id, lines.split(b"\n"))) + newline
        yield unfinished

    async def aclose(self) -> None:
        await self._stream.aclose()


def _with_call_id(line: bytes) -> bytes:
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
        """A loop closes its generators as it ends, which is the last chance to hang up."""
        http = new_http_client()
        try:
            yield build_model(self._endpoint, http)
        finally:
            self._open.pop(loop, None)
            await http.aclose()


def new_http_client() -> httpx2.AsyncClient:
    # The caller times silence itself; a day only keeps the SDKs from applying their own limits.
    return _RewritingClient(timeout=httpx2.Timeout(86_400, connect=10))


def build_model(endpoint: Endpoint, http: httpx2.AsyncClient) -> Model:
    """Imports only the SDK that this provider needs."""
    options: dict[str, Any] = {
        "base_url": endpoint.url,
        "api_key": endpoint.key or "none",
        "http_client": http,
    }
    if endpoint.provider == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(endpoint.model, provider=AnthropicProvider(**options))
    if endpoint.provider == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(endpoint.model, provider=GoogleProvider(**options))
    if endpoint.provider == "ollama":
        from pydantic_ai.models.ollama import OllamaModel
        from pydantic_ai.providers.ollama import OllamaProvider

        return OllamaModel(endpoint.model, provider=OllamaProvider(**options))
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIResponsesModel if endpoint.provider == "openai" else OpenAIChatModel
    return kind(endpoint.model, provider=OpenAIProvider(**options))
