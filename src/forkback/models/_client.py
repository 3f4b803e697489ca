"""Streams one answer from a provider, trying again where that can help."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, cast

from msgspec.structs import replace
from pydantic_ai import messages as library
from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.settings import ModelSettings

from forkback.models import _failures
from forkback.models._connection import (
    Connections,
    build_model,
    hear_chat,
    new_http_client,
    rewrite_body,
)
from forkback.models._prefix import Outgoing, Prefixes
from forkback.models._tokens import TokenTap
from forkback.models._translate import from_library, to_library, to_parameters
from forkback.models.endpoint import Endpoint
from forkback.models.protocol import ModelError, ModelRequest
from forkback.trace.messages import AssistantMessage, Image

RESTART_NOTICE = "\n[The answer was cut off, and starts again.]\n"
_log = logging.getLogger("forkback.models")


class Client:
    def __init__(
        self, endpoint: Endpoint, settings: Mapping[str, Any], timeout: float, max_retries: int
    ) -> None:
        self._endpoint = endpoint
        self._name = endpoint.name
        self._settings = settings
        self._timeout = timeout
        self._max_retries = max_retries
        self._connections = Connections(endpoint)
        self._prefixes = Prefixes(self._name)
        self._refused_images: set[Image] = set()
        self._takes_cache_key = endpoint.provider.startswith("openai")
        self._filling_cache: dict[str, Future[None]] = {}

    def context_window(self) -> int | None:
        try:
            return build_model(self._endpoint, new_http_client()).context_window
        except Exception as error:  # Such as a proxy variable that cannot be used.
            problem = _failures.cause(error, self._endpoint)
            raise ModelError(f"{self._name} could not be set up: {problem}.") from None

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantMessage:
        outgoing, listener, retries = self._prefixes.split(request), _Listener(on_text), 0
        refused = set(self._refused_images)
        while True:
            listener.restart()
            sent_key = self._takes_cache_key
            try:
                response = await self._stream(request, outgoing, refused, listener)
                break
            except Exception as error:
                if error is listener.error:
                    raise
                # An image stays in every later request, so one bad one would end the branch.
                if _failures.is_about_images(error) and (images := outgoing.images() - refused):
                    refused |= images
                    await self._back_off(error, "Leaving the images out", 0)
                    continue
                if sent_key and _failures.is_about_the_cache_key(error):
                    self._takes_cache_key = False
                    continue
                delay = _failures.retry_delay(error, retries)
                if delay is None or retries >= self._max_retries:
                    raise _failures.explain(error, self._endpoint) from None
                retries += 1
                await self._back_off(error, f"Trying again in {delay:.0f} s", delay)
        self._refused_images |= refused
        self._prefixes.remember(outgoing)
        message = self._accept(response, outgoing)
        return replace(message, tokens=listener.tap.tokens() or message.tokens)

    async def _back_off(self, error: Exception, plan: str, delay: float) -> None:
        _log.warning(
            "%s failed (%s). %s.", self._name, _failures.cause(error, self._endpoint), plan
        )
        await asyncio.sleep(delay)

    async def _stream(
        self, request: ModelRequest, outgoing: Outgoing, refused: set[Image], listener: "_Listener"
    ) -> library.ModelResponse:
        tools = request.tools[:1] if outgoing.earlier else request.tools
        opening = model_request_stream(
            await self._connections.model(),
            to_library(outgoing.to_convert, self._name, refused),
            model_settings=self._settings_for(request),
            model_request_parameters=to_parameters(request.system, tools),
            instrument=False,
        )
        rewriting, hearing = rewrite_body.set(outgoing.complete), hear_chat.set(listener.tap.hear)
        try:
            async with asyncio.timeout(None) as silence, AsyncExitStack() as stack:
                async with self._behind_first_request(outgoing.shared):
                    self._extend(silence)
                    stream = await stack.enter_async_context(opening)
                    events = aiter(stream)
                    event = await anext(events, None)
                while event:
                    self._extend(silence)
                    listener.hear(event)
                    event = await anext(events, None)
        except TimeoutError:
            raise TimeoutError(f"the server sent nothing for {self._timeout:g} s") from None
        finally:
            rewrite_body.reset(rewriting)
            hear_chat.reset(hearing)
        response = stream.get()
        # Chat Completions has no closing event, so a whole answer is known by what comes last.
        closed = (
            "finish_reason" in (response.provider_details or {}) or response.usage.output_tokens
        )
        if response.state != "complete" or not closed:
            raise ModelConnectionError(self._name, "the answer ended before it was complete")
        return response

    def _extend(self, silence: asyncio.Timeout) -> None:
        silence.reschedule(asyncio.get_running_loop().time() + self._timeout)

    @asynccontextmanager
    async def _behind_first_request(self, prefix: str) -> AsyncIterator[None]:
        """A prompt is in the cache once its answer has begun, so forks wait for the first."""
        mine: Future[None] = Future()
        mine.set_running_or_notify_cancel()  # Now a waiter who gives up cannot cancel it.
        first = self._filling_cache.setdefault(prefix, mine)
        if first is not mine:
            await asyncio.wrap_future(first)
        try:
            yield
        finally:
            if first is mine:
                del self._filling_cache[prefix]
                mine.set_result(None)

    def _settings_for(self, request: ModelRequest) -> ModelSettings:
        settings: dict[str, Any] = {"cache": True, "framing_announcement": "never"}
        if self._endpoint.provider == "openai":
            settings["openai_store"] = False
        if self._takes_cache_key and request.cache_key:
            settings["openai_prompt_cache_key"] = request.cache_key[:64]
        return cast(ModelSettings, {**settings, **self._settings, "max_retries": 0})

    def _accept(self, response: library.ModelResponse, outgoing: Outgoing) -> AssistantMessage:
        message = from_library(response, self._name, outgoing.digest)
        if response.finish_reason in ("content_filter", "length", "error"):
            reason = (response.provider_details or {}).get("finish_reason", response.finish_reason)
            stopped = f"{self._name} stopped early ({reason})."
            if not message.text and not message.tool_calls:
                remedy = "Raise max_tokens." if response.finish_reason == "length" else "Reword it."
                raise ModelError(f"{stopped} The request got no answer. {remedy}")
            _log.warning(stopped)
            return replace(message, truncated=True)
        return message


class _Listener:
    """Passes the text of a stream on, and says so before any of it comes a second time."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._heard = False
        self.tap = TokenTap()
        self.error: Exception | None = None
        """What `on_text` raised, which is no failure of the provider's."""

    def hear(self, event: library.ModelResponseStreamEvent) -> None:
        match event:
            case (
                library.PartStartEvent(part=library.TextPart(content=text))
                | library.PartDeltaEvent(delta=library.TextPartDelta(content_delta=text))
            ) if text:
                self._heard = True
                try:
                    self._on_text(text)
                except Exception as error:
                    self.error = error
                    raise

    def restart(self) -> None:
        self.tap = TokenTap()
        if self._heard:
            self._heard = False
            self._on_text(RESTART_NOTICE)
