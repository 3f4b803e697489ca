"""A run as OpenTelemetry spans, in the GenAI conventions. It is imported only to be used."""

import json
import os
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, TypeVar

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from forkback.agent.conversation import Conversation
from forkback.models.protocol import ModelRequest
from forkback.trace.commit import Commit
from forkback.trace.conversation import ToolOutcome
from forkback.trace.messages import (
    AssistantMessage,
    Message,
    Opaque,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)

_Result = TypeVar("_Result")
_VERSION = version("forkback")
_OPT_IN = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDERS = {
    "anthropic-vertex": "gcp.vertex_ai",
    "azure": "azure.ai.openai",
    "azure-responses": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "xai": "x_ai",
}
"""The providers that the conventions know by another name."""


class Spans:
    """Those of one run. `run`, `chat` and `tool` each await some work inside a span."""

    def __init__(self, agent: str, conversation: Conversation) -> None:
        self._tracer = trace.get_tracer("forkback", _VERSION)
        self._agent = agent
        self._conversation = main = conversation
        while main.parent:
            main = main.parent
        self._shared = {
            "gen_ai.agent.name": agent,
            "gen_ai.conversation.id": f"{main.branch.name}@{main.state.root[:12]}",
            "forkback.branch": conversation.branch.name,
        }
        choice = os.environ.get(_OPT_IN, "").strip().lower()
        self._has_text = choice in ("true", "span_only", "span_and_event")
        self._uncommitted: list[tuple[Span, int]] = []
        """The model calls of this turn with their ends, which wait for the id of its commit."""

    async def run(
        self, work: Awaitable[_Result], model: str, prompt: UserMessage | None
    ) -> _Result:
        start = {**_model(model), "forkback.commit.start": self._conversation.writer.head.id}
        with self._span("invoke_agent", self._agent, start) as span:
            self._text(span, "gen_ai.input.messages", [_message(prompt)] if prompt else None)
            try:
                status = await work
            finally:
                self._end_calls({})
                span.set_attribute("forkback.commit", self._conversation.writer.head.id)
            span.set_attribute("forkback.status", str(status))
            if (answer := self._conversation.state.answer) is not None:
                reply = AssistantMessage((Text(answer),))
                self._text(span, "gen_ai.output.messages", [_reply(reply)])
            return status

    async def chat(
        self, work: Awaitable[AssistantMessage], model: str, request: ModelRequest, is_turn: bool
    ) -> AssistantMessage:
        subject = _without_provider(model)
        with self._span("chat", subject, _model(model), SpanKind.CLIENT, waits=is_turn) as span:
            if self._has_text:
                system = [{"type": "text", "content": request.system}]
                self._text(span, "gen_ai.system_instructions", system)
                self._text(span, "gen_ai.input.messages", [*map(_message, request.messages)])
            reply = await work
            span.set_attributes(_usage(reply.usage))
            span.set_attribute("gen_ai.response.finish_reasons", [_finish_reason(reply)])
            if reply.model:
                span.set_attribute("gen_ai.response.model", _without_provider(reply.model))
            self._text(span, "gen_ai.output.messages", [_reply(reply)])
            return reply

    async def tool(self, work: Awaitable[_Result], call: ToolCall) -> _Result:
        named = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        with self._span("execute_tool", call.name, named) as span:
            self._text(span, "gen_ai.tool.call.arguments", call.args)
            return await work

    def committed(self, source: str, commit: Commit) -> None:
        """A tool's commit is made inside its span. A model's is made after its span's end."""
        span, event = trace.get_current_span(), commit.event
        if source == "model":
            self._end_calls({"forkback.commit": commit.id})
        elif source == "interrupt":
            span.set_attributes({"forkback.commit": commit.id, "forkback.status": "paused"})
        elif isinstance(event, ToolOutcome):
            span.set_attributes({"forkback.commit": commit.id, "forkback.effect": event.effect})
            self._text(span, "gen_ai.tool.call.result", event.message.text)
            if event.message.is_error:
                self._fail(span, "tool_error", event.message.text)

    @contextmanager
    def _span(
        self,
        operation: str,
        subject: str,
        attributes: dict[str, str],
        kind: SpanKind = SpanKind.INTERNAL,
        *,
        waits: bool = False,
    ) -> Iterator[Span]:
        attributes = {"gen_ai.operation.name": operation, **self._shared, **attributes}
        span = self._tracer.start_span(f"{operation} {subject}", kind=kind, attributes=attributes)
        try:
            # An exception's words may quote a message, so the SDK is kept from recording them.
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                yield span
        except BaseException as error:
            self._fail(span, type(error).__name__, str(error))
            waits = False
            raise
        finally:
            if waits:
                self._uncommitted.append((span, time.time_ns()))
            else:
                span.end()

    def _end_calls(self, attributes: dict[str, str]) -> None:
        for span, end in self._uncommitted:
            span.set_attributes(attributes)
            span.end(end)
        self._uncommitted.clear()

    def _fail(self, span: Span, kind: str, words: str) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, words[:1000] if self._has_text else None)

    def _text(self, span: Span, name: str, value: object) -> None:
        if self._has_text and value is not None:
            as_json = json.dumps(value, ensure_ascii=False, default=str)
            span.set_attribute(name, value if isinstance(value, str) else as_json)


def _model(name: str) -> dict[str, str]:
    provider = name.partition(":")[0]
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": _without_provider(name),
    }


def _without_provider(model: str) -> str:
    return model.partition(":")[2] or model


def _usage(usage: Usage) -> dict[str, float]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        **({} if usage.cost is None else {"forkback.cost": usage.cost}),
    }


def _finish_reason(reply: AssistantMessage) -> str:
    if reply.truncated:
        return "length"
    return "tool_call" if reply.tool_calls else "stop"


def _reply(reply: AssistantMessage) -> dict[str, Any]:
    return {**_message(reply), "finish_reason": _finish_reason(reply)}


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolMessage):
        response = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [response]}
    return {"role": message.role, "parts": [*_parts(message.parts)]}


def _parts(parts: Sequence[Any]) -> Iterator[dict[str, Any]]:
    for part in parts:
        if isinstance(part, Text):
            yield {"type": "text", "content": part.text}
        elif isinstance(part, ToolCall):
            yield {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.args}
        elif not isinstance(part, Opaque):  # The bytes of an image would be sent with every call.
            yield {"type": "text", "content": f"[{part.media_type}, {len(part.data):,} bytes]"}
        elif thinking := part.data.get("thinking"):
            yield {"type": "reasoning", "content": thinking}
