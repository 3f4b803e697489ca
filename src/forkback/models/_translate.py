"""Between Forkback's stored messages and pydantic-ai's.

What only the provider understands is stored in an Opaque part: a thinking block, the call or the
result of a tool that the provider ran, or the ids and signatures that go with the part after it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from pydantic import TypeAdapter
from pydantic_ai import messages as library
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.tools import ToolDefinition

from forkback.models.protocol import ToolSchema
from forkback.trace.messages import (
    AssistantMessage,
    Attachment,
    Message,
    Opaque,
    Text,
    Tokens,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)


def to_parameters(
    system: str, schemas: Iterable[ToolSchema], provider_tools: Iterable[AbstractNativeTool]
) -> ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=tool.name,
            description=tool.description,
            parameters_json_schema=tool.parameters,
            strict=False,
        )
        for tool in schemas
    ]
    return ModelRequestParameters(
        function_tools=tools,
        native_tools=list(provider_tools),
        instruction_parts=[library.InstructionPart(system)] if system.strip() else None,
    )


def rewritten_schemas(model: Model, schemas: Sequence[ToolSchema]) -> str:
    """The library changes schemas to suit each model, as by inlining their references."""
    sent = model.customize_request_parameters(to_parameters("", schemas, ())).function_tools
    changed = {
        given.name: tool.parameters_json_schema
        for given, tool in zip(schemas, sent, strict=True)
        if tool.parameters_json_schema != given.parameters
    }
    return json.dumps(changed)


def to_library(messages: Iterable[Message], model: str) -> list[library.ModelMessage]:
    converted: list[library.ModelMessage] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            converted.append(_to_response(message, model))
        elif converted and isinstance(last := converted[-1], library.ModelRequest):
            last.parts = [*last.parts, _to_request_part(message)]
        else:
            converted.append(library.ModelRequest([_to_request_part(message)]))
    return converted


def from_library(
    response: library.ModelResponse, model: str, prefix: str | None
) -> AssistantMessage:
    """`prefix` is the digest of the request, for a model whose thinking is bound to that."""
    parts = (own for part in response.parts for own in _from_part(part, prefix))
    # The Responses API scores each block of text by itself.
    details = (part.provider_details or {} for part in response.parts)
    logprobs = tuple(token["logprob"] for each in details for token in each.get("logprobs") or ())
    tokens = Tokens(logprobs=logprobs) if logprobs else None
    truncated = response.finish_reason == "length"
    return AssistantMessage(tuple(parts), model, usage_of(response), truncated, tokens)


def _to_request_part(message: UserMessage | ToolMessage) -> library.ModelRequestPart:
    content: Any = message.text
    if not all(isinstance(part, Text) for part in message.parts):
        content = [*map(_to_content, message.parts)]
    if isinstance(message, UserMessage):
        return library.UserPromptPart(content)
    return library.ToolReturnPart(
        message.name, content, message.call_id, outcome="failed" if message.is_error else "success"
    )


def _to_content(part: Text | Attachment) -> str | library.BinaryContent:
    if isinstance(part, Text):
        return part.text
    return library.BinaryContent(part.data, media_type=part.media_type)


def _to_response(message: AssistantMessage, model: str) -> library.ModelResponse:
    parts: list[library.ModelResponsePart] = []
    provider = None
    extra: dict[str, Any] = {}
    for part in message.parts:
        if isinstance(part, Text):
            parts.append(library.TextPart(part.text, **extra))
        elif isinstance(part, ToolCall):
            parts.append(library.ToolCallPart(part.name, part.args, part.id, **extra))
        extra = {}
        if isinstance(part, Opaque):
            data, provider = part.data, part.provider
            if "provider_tool" in data:
                parts.append(_part_adapter().validate_json(json.dumps(data["provider_tool"])))
                continue
            extra = {
                "id": data.get("id"),
                "provider_name": provider,
                "provider_details": data.get("details"),
            }
            if "thinking" in data:
                signature = data.get("signature")
                parts.append(library.ThinkingPart(data["thinking"], signature=signature, **extra))
                extra = {}
    return library.ModelResponse(parts, provider_name=provider, model_name=model.partition(":")[2])


def _from_part(
    part: library.ModelResponsePart, prefix: str | None
) -> Iterator[Text | ToolCall | Opaque]:
    if isinstance(part, library.NativeToolCallPart | library.NativeToolReturnPart):
        stored = _part_adapter().dump_python(part, mode="json")
        yield Opaque(part.provider_name or "", {"provider_tool": stored})
    if not isinstance(part, library.TextPart | library.ToolCallPart | library.ThinkingPart):
        return
    data: dict[str, Any] = {"id": part.id, "details": part.provider_details}
    if isinstance(part, library.ThinkingPart):
        data |= {"thinking": part.content, "signature": part.signature, "prefix": prefix}
    if data := {key: value for key, value in data.items() if value is not None}:
        yield Opaque(part.provider_name or "", msgspec.json.decode(msgspec.json.encode(data)))
    if isinstance(part, library.TextPart):
        yield Text(part.content)
    elif isinstance(part, library.ToolCallPart):
        yield ToolCall(part.tool_call_id, part.tool_name, _arguments(part.args))


@cache
def _part_adapter() -> TypeAdapter[library.ModelResponsePart]:
    return TypeAdapter(library.ModelResponsePart)


def _arguments(args: str | Mapping[str, Any] | None) -> dict[str, Any] | str:
    """Whatever the trace cannot store as an object stays text, for the loop to report."""
    if not isinstance(args, str):
        return dict(args or {})
    try:
        parsed = msgspec.json.decode(args.strip() or "{}", type=dict[str, Any])
        msgspec.msgpack.encode(parsed)
    except (msgspec.DecodeError, OverflowError, RecursionError):
        return args
    return parsed


def usage_of(response: library.ModelResponse) -> Usage:
    used = response.usage
    try:
        cost = float(response.cost().total_price if used.cost is None else used.cost)
    except (LookupError, ValueError):
        cost = None
    return Usage(
        used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens, cost
    )
