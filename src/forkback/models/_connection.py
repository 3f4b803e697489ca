"""HTTP connections that Forkback opens for the SDKs, so that it can rewrite what passes."""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import httpx2
from pydantic_ai.models import Model

from forkback.models._build import build_model
from forkback.models._quirks import with_item_id
from forkback.models.endpoint import Options


class Rewrites(NamedTuple):
    body: Callable[[bytes], bytes]
    """Applied to the request, after the SDK has encoded it."""
    chat_line: Callable[[bytes], bytes]
    """Applied to each line of a Chat Completions stream."""


rewrites: ContextVar[Rewrites] = ContextVar("rewrites")
"""What to do to the request for an answer that the present task sends."""


@cache
def tls_context() -> ssl.SSLContext:
    """Reading the trusted certificates takes longer than all the rest of making a client."""
    return httpx2.create_ssl_context()


class _RewritingClient(httpx2.AsyncClient):
    def __init__(self, silence: float) -> None:
        # An SDK tells its server the timeout that it sees here, as a deadline for the whole answer.
        super().__init__(timeout=httpx2.Timeout(86_400, connect=10), verify=tls_context())
        # This one counts bytes, so the pings during long thinking keep a stream alive.
        self._silence = httpx2.Timeout(silence, connect=10, pool=None).as_dict()

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if not options.get("stream"):  # This is no answer, but a side request such as a sign-in.
            return await super().send(request, **options)
        request.headers.pop("content-length", None)
        request.headers["accept-encoding"] = "identity"
        rewritten = httpx2.Request(
            request.method,
            request.url,
            headers=request.headers,
            content=rewrites.get().body(await request.aread()),
            extensions={**request.extensions, "timeout": self._silence},
        )
        response = await super().send(rewritten, **options)
        changes = {"responses": with_item_id, "completions": rewrites.get().chat_line}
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


class Connections:
    """One model for each event loop, because a connection belongs to the loop that opened it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._open: dict[asyncio.AbstractEventLoop, tuple[Model, AsyncGenerator[None]]] = {}
        self._unused: deque[tuple[Model, httpx2.AsyncClient]] = deque(maxlen=1)

    def build_ahead(self) -> Model:
        """This blocks, as it may import an SDK or look for a cloud's credentials."""
        self._unused.append(built := self._take())
        return built[0]

    def _take(self) -> tuple[Model, httpx2.AsyncClient]:
        with suppress(IndexError):
            return self._unused.pop()
        http = _RewritingClient(self._options.timeout)
        return build_model(self._options, http), http

    async def model(self) -> Model:
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            model, http = await asyncio.to_thread(self._take)
            if loop not in self._open:  # Another task may have been quicker.
                self._open[loop] = model, (holder := self._hold(loop, http))
                await anext(holder)
        return self._open[loop][0]

    async def _hold(
        self, loop: asyncio.AbstractEventLoop, http: httpx2.AsyncClient
    ) -> AsyncGenerator[None]:
        """A loop closes its generators as it ends, so a generator can close the connection then."""
        try:
            yield
        finally:
            self._open.pop(loop, None)
            await http.aclose()
