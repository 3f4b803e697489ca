"""A LangChain chat model as a Forkback model."""

import asyncio
import json
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

from langchain_core import exceptions
from langchain_core import messages as their
from langchain_core.utils.json_schema import dereference_refs
from msgspec.structs import replace

from forkback.agent.run import current_run
from forkback.agent.transcript import describe_error
from forkback.errors import UsageError
from forkback.langchain.messages import from_reply, to_langchain
from forkback.models.endings import ending_of, fault_of
from forkback.models.endpoint import Endpoint
from forkback.models.negotiation import Negotiator
from forkback.models.prefix import Outgoing
from forkback.models.protocol import ContextOverflowError, ModelError, ModelRequest, ToolSchema
from forkback.models.refusals import Refusal, one_line, tells_of_overflow
from forkback.threads import in_thread
from forkback.trace.messages import AssistantMessage, Usage

_NO_REFUSALS = (
    ModelError,
    exceptions.ModelAuthenticationError,
    exceptions.ModelConnectionError,
    exceptions.ModelNotFoundError,
    exceptions.ModelPermissionDeniedError,
    exceptions.ModelRateLimitError,
    exceptions.ModelTimeoutError,
)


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
        labels = (getattr(chat, field, None) for field in ("model_name", "model", "model_id"))
        label = next((each for each in labels if isinstance(each, str)), type(chat).__name__)
        self._endpoint = Endpoint("langchain", label, None, "", "", "")
        self.name = self._endpoint.name
        self._negotiator = Negotiator(self._endpoint, provider_tools, _refusal_in)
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
        discarded = Usage()

        def show(text: str) -> None:
            loop.call_soon_threadsafe(on_text, text)

        async def send(outgoing: Outgoing) -> AssistantMessage:
            gather = partial(_gather, show=show, over=over) if streams else None
            reply = await in_thread(self._ask, outgoing, gather)
            answer = from_reply(reply, self.name, outgoing.digest)
            has_calls = bool(reply.tool_calls or reply.invalid_tool_calls)
            ending = ending_of(reason := _stop_reason(reply), has_calls=has_calls)
            if fault := fault_of(ending, self.name, reason):
                fault.usage = answer.usage
                raise fault
            return replace(answer, truncated=ending == "cut short")

        async def probe(outgoing: Outgoing) -> None:
            nonlocal discarded
            discarded += from_reply(await in_thread(self._ask, outgoing, None)).usage

        try:
            answer = await self._negotiator.answer(request, send, probe)
        except ModelError:
            raise
        except Exception as error:
            is_full = (refusal := _refusal_in(error)) and refusal.is_overflow
            kind = ContextOverflowError if is_full else ModelError
            raise kind(f"{self.name}: {describe_error(error)}") from error
        finally:
            over.set()
        return replace(answer, discarded=discarded)

    def _ask(
        self, outgoing: Outgoing, gather: Callable[[Any], their.AIMessage] | None
    ) -> their.AIMessage:
        plain = {tool.name: _plain(tool.parameters) for tool in outgoing.tools}
        outgoing.toolset.rewritten = json.dumps(plain)
        tools = [_described(tool, plain[tool.name]) for tool in outgoing.tools]
        tools += self._provider_tools
        chat = self._chat.bind_tools(tools) if tools else self._chat
        messages = [*map(to_langchain, outgoing.to_convert)]
        _name_documents(messages)
        if outgoing.request.system.strip():
            messages.insert(0, their.SystemMessage(outgoing.request.system))
        if gather:
            return gather(chat.stream(messages, **self._options))
        reply: their.AIMessage = chat.invoke(messages, **self._options)
        return reply


def _refusal_in(error: Exception) -> Refusal | None:
    """Not every package uses LangChain's classes, so any other error may be a refusal too."""
    words = describe_error(error)
    if isinstance(error, _NO_REFUSALS) or "ThrottlingException" in words:
        return None
    is_overflow = isinstance(error, exceptions.ContextOverflowError) or tells_of_overflow(words)
    return Refusal(words, one_line(words), is_overflow)


def _plain(schema: dict[str, Any]) -> dict[str, Any]:
    """It is made as plain as LangChain's own, since some models warn of every other keyword."""
    plain = dereference_refs(schema)
    plain.pop("$defs", None)
    if plain.get("additionalProperties") is False:
        del plain["additionalProperties"]
    return plain


def _described(tool: ToolSchema, parameters: dict[str, Any]) -> object:
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _name_documents(messages: Sequence[their.BaseMessage]) -> None:
    """OpenAI needs a name for each, and Bedrock refuses two that have the same."""
    given = (each.content for each in messages if not isinstance(each, their.AIMessage))
    blocks = (block for content in given if isinstance(content, list) for block in content)
    files = (block for block in blocks if isinstance(block, dict) and block["type"] == "file")
    for number, file in enumerate(files, 1):
        file |= {"filename": f"document-{number}.pdf", "name": f"document-{number}"}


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


def _stop_reason(reply: their.AIMessage) -> object:
    """Each provider has its own name for the field."""
    if reply.additional_kwargs.get("refusal"):
        return "refusal"
    facts = reply.response_metadata
    reasons = map(facts.get, ("finish_reason", "stop_reason", "stopReason", "done_reason"))
    return (facts.get("incomplete_details") or {}).get("reason") or next(filter(None, reasons), "")
