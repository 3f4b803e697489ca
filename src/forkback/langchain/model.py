"""A LangChain chat model as a Forkback model."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import closing
from hashlib import sha256
from typing import Any, Self

from langchain_core import exceptions
from langchain_core import messages as their
from langchain_core.utils.json_schema import dereference_refs
from msgspec.structs import replace

from forkback.agent.run import current_run
from forkback.agent.transcript import describe_error
from forkback.errors import UsageError
from forkback.langchain.messages import from_reply, saved_with, to_langchain
from forkback.models.endpoint import Endpoint
from forkback.models.history import Repair
from forkback.models.omissions import Omissions
from forkback.models.protocol import ContextOverflowError, ModelError, ModelRequest, ToolSchema
from forkback.models.repairs import repairs_for
from forkback.threads import in_thread
from forkback.trace.messages import AssistantMessage, Message, Opaque

_CUT_SHORT = {"length", "max_tokens", "max_output_tokens"}
_REFUSED = {
    *("refusal", "content_filter", "content_filtered", "guardrail_intervened"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii"),
}


class ChatModel:
    """It calls the blocking methods, in a thread.

    LangChain's models share their async connections for the life of the process, but those die
    with the event loop that opened them, and each blocking run has a loop of its own.
    """

    def __init__(self, chat: Any, *provider_tools: object) -> None:
        if not hasattr(chat, "bind_tools"):
            raise UsageError(
                f"A {type(chat).__name__} cannot call tools. Pass a chat model, and set "
                "max_retries on it in place of with_retry."
            )
        self._chat = chat
        self._provider_tools = provider_tools
        label = getattr(chat, "model_name", None) or getattr(chat, "model", None)
        label = label if isinstance(label, str) else type(chat).__name__
        self._endpoint = Endpoint("langchain", label, None, "", "", "")
        self.name = self._endpoint.name
        self._repairs = replace(repairs_for(self._endpoint, "", frozenset()), text_results=False)
        self._omissions = Omissions()
        profile = getattr(chat, "profile", None) or {}
        self.context_window: int | None = profile.get("max_input_tokens")
        # Claude caches a prompt only when it is asked to.
        is_claude = any(each.__name__ == "ChatAnthropic" for each in type(chat).__mro__)
        self._options = {"cache_control": {"type": "ephemeral"}} if is_claude else {}

    def with_provider_tools(self, *tools: object) -> Self:
        """A copy that also binds tools which the provider runs, such as web search."""
        return type(self)(self._chat, *self._provider_tools, *tools)

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantMessage:
        run, loop, over = current_run.get(None), asyncio.get_running_loop(), threading.Event()
        # As in LangGraph, the model streams only if someone reads its tokens.
        streams = run and run.options.stream and run.options.stream.wants("messages")
        prefix, repair = _prefix(request), Repair(self._repairs, set())

        def ask() -> their.AIMessage:
            chat, messages = self._with_tools(request), self._messages(request, prefix, repair)
            if streams:
                chunks = chat.stream(messages, **self._options)
                return _gather(chunks, lambda text: loop.call_soon_threadsafe(on_text, text), over)
            reply: their.AIMessage = chat.invoke(messages, **self._options)
            return reply

        try:
            reply = await in_thread(ask)
        except Exception as error:
            is_full = isinstance(error, exceptions.ContextOverflowError)
            kind = ContextOverflowError if is_full else ModelError
            raise kind(f"{self.name}: {describe_error(error)}") from error
        finally:
            over.set()
        answer = from_reply(reply, self.name, prefix)
        if fault := self._fault(reply):
            fault.usage = answer.usage
            raise fault
        notices = self._omissions.notices([], repair.unreadable)
        return replace(answer, truncated=_stop(reply) in _CUT_SHORT, notices=notices)

    def _fault(self, reply: their.AIMessage) -> ModelError | None:
        """Why a reply must not be acted on."""
        stop = _stop(reply)
        if stop == "model_context_window_exceeded":
            return ContextOverflowError(f"The window of {self.name} filled up during its answer.")
        if stop in _REFUSED or reply.additional_kwargs.get("refusal"):
            return ModelError(
                f"{self.name} refused to answer. Reword the request, go back to an earlier step, "
                "or use another model."
            )
        if stop.startswith("malformed"):
            return ModelError(f"{self.name} ended with {stop}. Try again, or use another model.")
        return None

    def _with_tools(self, request: ModelRequest) -> Any:
        tools = [*map(_described, request.tools), *self._provider_tools]
        return self._chat.bind_tools(tools) if tools else self._chat

    def _messages(
        self, request: ModelRequest, prefix: str, repair: Repair
    ) -> list[their.BaseMessage]:
        system = [their.SystemMessage(request.system)] if request.system else []
        messages = [self._valid(each, prefix) for each in request.messages]
        if self._endpoint.is_claude:  # It refuses much that other models write and take.
            messages = list(repair.of(messages))
        return [*system, *map(to_langchain, messages)]

    def _valid(self, message: Message, prefix: str) -> Message:
        """Another model cannot read a reply's own blocks, and Claude rejects them once moved."""
        if not isinstance(message, AssistantMessage):
            return message
        if message.model == self.name and saved_with(message).get("prefix") == prefix:
            return message
        parts = tuple(part for part in message.parts if not isinstance(part, Opaque))
        return replace(message, parts=parts)


def _described(tool: ToolSchema) -> dict[str, Any]:
    """Its schema is as plain as LangChain's own, since some models warn of every other keyword."""
    parameters = dereference_refs(tool.parameters)
    parameters.pop("$defs", None)
    if parameters.get("additionalProperties") is False:
        del parameters["additionalProperties"]
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _gather(chunks: Any, show: Callable[[str], object], over: threading.Event) -> their.AIMessage:
    """Read a stream to its end, or until the run that wanted it is over."""
    seen = []
    with closing(chunks):
        for chunk in chunks:
            if over.is_set():
                break
            if chunk.text:
                show(str(chunk.text))
            seen.append(chunk)
    first, *rest = seen or [their.AIMessage("")]
    whole: their.AIMessage = first + rest if rest else first
    return whole


def _prefix(request: ModelRequest) -> str:
    """A digest of how the request begins, which a compaction or another prompt changes."""
    first = [each.text for each in request.messages[:1]]
    return sha256(ascii((request.system, request.tools, first)).encode()).hexdigest()[:16]


def _stop(reply: their.AIMessage) -> str:
    """Why the reply ended. Each provider has its own name for that."""
    facts = reply.response_metadata
    reasons = (
        facts.get(key) for key in ("finish_reason", "stop_reason", "stopReason", "done_reason")
    )
    reason = next(filter(None, reasons), (facts.get("incomplete_details") or {}).get("reason"))
    return str(reason).lower()
