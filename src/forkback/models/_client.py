"""Streams one answer from a provider, trying again where that can help."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, cast

from msgspec.structs import replace
from pydantic_ai import messages as library
from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import ModelConnectionError, ModelTimeoutError
from pydantic_ai.settings import ModelSettings

from forkback.models import _failures
from forkback.models._connection import Connections, Rewrites, rewrites
from forkback.models._quirks import ChatStream
from forkback.models._tokens import TokenTap
from forkback.models._translate import (
    from_library,
    rewritten_schemas,
    to_library,
    to_parameters,
    usage_of,
)
from forkback.models._window import Window, ask_server
from forkback.models.endings import ending_of, fault_of
from forkback.models.endpoint import RESPONSES_API, Options
from forkback.models.negotiation import Negotiator
from forkback.models.prefix import Outgoing
from forkback.models.protocol import ContextOverflowError, ModelError, ModelRequest
from forkback.trace.messages import AssistantMessage, Usage

RESTART_NOTICE = "\n[The answer was cut off, and starts again.]\n"
_log = logging.getLogger("forkback.models")
_SMALL_WINDOW = 16_000
_MAX_PAUSES = 10
_TAKE_NO_RETRY_SETTING = ("bedrock", "google-interactions", "huggingface", "xai")
_TAKE_A_CACHE_KEY = (*RESPONSES_API, "openai-chat", "azure")


class Client:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._endpoint = options.endpoint
        self._name = options.endpoint.name
        self._provider_tools = options.provider_tools
        self._connections = Connections(options)
        refusal_in = partial(_failures.refusal, endpoint=options.endpoint)
        self._negotiator = Negotiator(options.endpoint, options.provider_tools, refusal_in)
        self._window: Window | None = None
        self._filling_cache: dict[str, Future[None]] = {}

    def window(self) -> Window:
        """This blocks the first time, as it loads the SDK and may ask the server."""
        window = self._window or self._find_window()
        self._window = window if window.is_settled else None
        return window

    async def present_window(self) -> Window:
        return self._window or await asyncio.to_thread(self.window)

    def _find_window(self) -> Window:
        if given := self._options.context_window:
            return Window(given, is_ollama=self._endpoint.provider == "ollama")
        try:
            model = self._connections.build_ahead()
            served = ask_server(self._endpoint, self._options.timeout)
        except Exception as error:  # Such as a missing SDK, or a proxy that cannot be used.
            problem = _failures.cause(error, self._endpoint)
            raise ModelError(f"{self._name} could not be set up: {problem}.") from None
        if served.tokens and served.tokens < _SMALL_WINDOW:
            _log.warning(
                f"{self._name} has a window of only {served.tokens:,} tokens, so its "
                f"conversations will be summarised often. {served.remedy}"
            )
        return served if served.tokens else served._replace(tokens=model.context_window)

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None], window: Window
    ) -> AssistantMessage:
        if window.would_truncate(request):
            raise ContextOverflowError(
                f"The request is larger than the window of {self._name}, which is "
                f"{window.tokens:,} tokens. {window.remedy}"
            )
        listener = _Listener(on_text)
        try:
            message = await self._persist(request, window, listener)
        except ModelError as error:
            error.usage = listener.discarded
            raise
        tokens = listener.tap.tokens() or message.tokens
        return replace(message, tokens=tokens, discarded=listener.discarded)

    async def _persist(
        self, request: ModelRequest, window: Window, listener: "_Listener"
    ) -> AssistantMessage:
        """Try until there is an answer, waiting out the failures that may pass."""
        send, probe = partial(self._send, window, listener), partial(self._probe, listener)
        retries = 0
        while True:
            try:
                return await self._negotiator.answer(request, send, probe)
            except Exception as error:
                if error is listener.error or isinstance(error, ModelError):
                    raise
                delay = _failures.retry_delay(error, retries)
                if delay is None or retries >= self._options.max_retries:
                    raise _failures.explain(error, self._endpoint) from None
                retries += 1
                cause = _failures.cause(error, self._endpoint)
                _log.warning(f"{self._name} failed ({cause}). Trying again in {delay:.0f} s.")
                await asyncio.sleep(delay)

    async def _send(
        self, window: Window, listener: "_Listener", outgoing: Outgoing
    ) -> AssistantMessage:
        listener.restart()
        response = await self._answer(outgoing, listener)
        self._check_ending(response, window, listener)
        toolset = outgoing.toolset
        if toolset.rewritten is None:
            toolset.rewritten = rewritten_schemas(await self._connections.model(), toolset.schemas)
        prefix = outgoing.digest if self._endpoint.is_claude else None
        return from_library(response, self._name, prefix)

    async def _probe(self, listener: "_Listener", outgoing: Outgoing) -> None:
        listener.discard(await self._answer(outgoing, _Listener(lambda _: None)))

    async def _answer(self, outgoing: Outgoing, listener: "_Listener") -> library.ModelResponse:
        """Claude pauses during long work with its own tools, and goes on if sent its answer."""
        messages = to_library(outgoing.to_convert, self._name)
        response = await self._stream(messages, outgoing, listener)
        first_sent = outgoing.sent
        for _ in range(_MAX_PAUSES):
            if response.state != "suspended":
                break
            rest = await self._stream([*messages, response], outgoing, listener)
            rest.parts, rest.usage = [*response.parts, *rest.parts], response.usage + rest.usage
            response = rest
        outgoing.sent = first_sent
        reason = (response.provider_details or {}).get("finish_reason")
        # Chat Completions has no closing event, so a whole answer is known by what comes last.
        closed = reason or response.usage.output_tokens or listener.chat.is_done
        if response.finish_reason != "content_filter" and (
            response.state != "complete" or not closed
        ):
            listener.discard(response)
            raise ModelConnectionError(self._name, "the answer ended before it was complete")
        has_calls = any(isinstance(part, library.BaseToolCallPart) for part in response.parts)
        if ending_of(response.finish_reason, reason, has_calls=has_calls) == "broken":
            listener.discard(response)
            lack = " and no call" if response.finish_reason == "tool_call" else ""
            ended = f"its answer ended with {reason or 'an error'}{lack}"
            raise _failures.MalformedAnswerError(ended)
        return response

    async def _stream(
        self, messages: list[library.ModelMessage], outgoing: Outgoing, listener: "_Listener"
    ) -> library.ModelResponse:
        request = outgoing.request
        opening = model_request_stream(
            await self._connections.model(),
            messages,
            model_settings=self._settings_for(request),
            model_request_parameters=to_parameters(
                request.system, outgoing.tools, self._provider_tools
            ),
            instrument=False,
        )
        rewriting = rewrites.set(Rewrites(outgoing.complete, listener.chat_line))
        try:
            async with AsyncExitStack() as stack:
                async with self._behind_first_request(outgoing.shared):
                    stream = await stack.enter_async_context(opening)
                    events = aiter(stream)
                    event = await anext(events, None)
                while event:
                    listener.hear(event)
                    event = await anext(events, None)
        except ModelTimeoutError:
            silence = f"the server sent nothing for {self._options.timeout:g} s"
            raise ModelConnectionError(self._name, silence) from None
        finally:
            rewrites.reset(rewriting)
        return stream.get()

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
        provider = self._endpoint.provider
        settings: dict[str, Any] = {"cache": True, "framing_announcement": "never"}
        if provider in RESPONSES_API:
            settings["openai_store"] = False
        if provider in _TAKE_A_CACHE_KEY and request.cache_key:
            settings["openai_prompt_cache_key"] = request.cache_key[:64]
        if provider == "groq":  # Its SDK brings its own HTTP client.
            settings["timeout"] = self._options.timeout
        settings |= self._options.settings
        if provider.removeprefix("gateway/") not in _TAKE_NO_RETRY_SETTING:
            settings["max_retries"] = 0
        return cast(ModelSettings, settings)

    def _check_ending(
        self, response: library.ModelResponse, window: Window, listener: "_Listener"
    ) -> None:
        """Raise for an answer that must not be acted on, and that another try would not change."""
        details, used = response.provider_details or {}, response.usage
        reason = details.get("finish_reason") or details.get("block_reason")
        ending = ending_of(response.finish_reason, reason)
        # A local server reports a full window as if the answer had reached its own limit.
        is_full = window.tokens and used.input_tokens + used.output_tokens >= window.tokens - 1
        if ending_of(reason) == "window full" or (ending == "cut short" and is_full):
            ending = "window full"
        if fault := fault_of(ending, self._name, details.get("refusal") or reason):
            listener.discard(response)
            raise fault


class _Listener:
    """Passes the text of a stream on, and says so before any of it comes a second time."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._heard = False
        self.tap, self.chat = TokenTap(), ChatStream()
        self.error: Exception | None = None
        """What `on_text` raised, which is no failure of the provider's."""
        self.discarded = Usage()

    def discard(self, response: library.ModelResponse) -> None:
        """A reply is paid for even if it cannot be used."""
        self.discarded += usage_of(response)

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

    def chat_line(self, line: bytes) -> bytes:
        return self.chat.mend(self.tap.hear(line))

    def restart(self) -> None:
        self.tap, self.chat = TokenTap(), ChatStream()
        if self._heard:
            self._heard = False
            self._on_text(RESTART_NOTICE)
