"""Between Forkback's stored messages and LangChain's."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from langchain_core import messages as their
from pydantic_core import to_jsonable_python

from forkback.agent.transcript import aside, storable
from forkback.errors import UsageError
from forkback.trace.messages import (
    AssistantMessage,
    Attachment,
    Document,
    Image,
    Message,
    Opaque,
    Text,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)

PROVIDER = "langchain"
"""An Opaque part under this name has what else a reply held, such as signed thinking."""
_PDF = "application/pdf"


def from_langchain(message: their.BaseMessage) -> Message:
    match message:
        case their.AIMessage():
            return from_reply(message)
        case their.ToolMessage():
            return from_result(message)
        case their.HumanMessage():
            return UserMessage(tuple(_parts(message, strict=True)))
        case their.SystemMessage():
            return aside(message.text)
    raise UsageError(
        f"Forkback does not support a {type(message).__name__}. Send user, assistant, tool and "
        "system messages. To take messages back, revert or fork the thread's branch."
    )


def from_result(message: their.ToolMessage) -> ToolMessage:
    parts = tuple(_parts(message, strict=False)) or (Text("(no output)"),)
    return ToolMessage(message.tool_call_id, message.name or "", parts, message.status == "error")


def from_reply(message: their.AIMessage, model: str = "", prefix: str = "") -> AssistantMessage:
    """`prefix` identifies how the request began, for blocks that are valid only after that."""
    parts: list[Text | ToolCall | Opaque] = [Text(storable(message.text))] if message.text else []
    parts += (ToolCall(each["id"] or "", each["name"], each["args"]) for each in message.tool_calls)
    parts += (
        ToolCall(each["id"] or "", each["name"] or "", each["args"] or "")
        for each in message.invalid_tool_calls
    )
    rest = {
        "content": isinstance(message.content, list) and message.content,
        "additional_kwargs": message.additional_kwargs,
        "response_metadata": message.response_metadata,
    }
    if rest := {key: value for key, value in rest.items() if value}:
        ids = [part.id for part in parts if isinstance(part, ToolCall)]
        saved = {"fields": as_plain_data(rest), "prefix": prefix, "call_ids": ids}
        parts.insert(0, Opaque(PROVIDER, saved))
    return AssistantMessage(tuple(parts), model, _usage(message.usage_metadata or {}))


def to_langchain(message: Message, **fields: Any) -> their.BaseMessage:
    if isinstance(message, AssistantMessage):
        return to_reply(message, **fields)
    content: Any = message.text
    if not all(isinstance(part, Text) for part in message.parts):
        content = [*map(_block, message.parts)]
    if isinstance(message, UserMessage):
        return their.HumanMessage(content, **fields)
    status = "error" if message.is_error else "success"
    return their.ToolMessage(
        content, tool_call_id=message.call_id, name=message.name, status=status, **fields
    )


def to_reply(message: AssistantMessage, **fields: Any) -> their.AIMessage:
    """The reply gets copies, as LangChain's messages can be changed and stored ones must not be."""
    calls = [
        {"id": call.id, "name": call.name, "args": call.args if isinstance(call.args, dict) else {}}
        for call in message.tool_calls
    ]
    saved, ids = _saved_with(message), [call.id for call in message.tool_calls]
    reply = their.AIMessage(
        **deepcopy({"content": message.text, **saved.get("fields", {}), "tool_calls": calls}),
        usage_metadata=_usage_metadata(message.usage),
        **fields,
    )
    # Middleware or a repair may since have changed what the saved blocks hold.
    if reply.text.strip() != message.text.strip() or saved.get("call_ids", ids) != ids:
        reply.content = message.text
    return reply


def _saved_with(message: AssistantMessage) -> Mapping[str, Any]:
    parts = (part for part in message.parts if isinstance(part, Opaque))
    return next((part.data for part in parts if part.provider == PROVIDER), {})


def as_plain_data(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def _parts(message: their.BaseMessage, *, strict: bool) -> Iterator[Text | Attachment]:
    """A block of another kind is an error if `strict`, and otherwise is shown as JSON."""
    block: Mapping[str, Any]
    for block in message.content_blocks:
        if block["type"] in ("text", "text-plain") and "text" in block:
            yield Text(storable(block["text"]))
        elif block["type"] == "image" and block.get("base64"):
            yield Image(block.get("mime_type") or "image/png", b64decode(block["base64"]))
        elif block["type"] == "file" and block.get("base64") and block.get("mime_type") == _PDF:
            yield Document(_PDF, b64decode(block["base64"]))
        elif not strict:
            yield Text(json.dumps(block, default=str))
        else:
            raise UsageError(
                f"Forkback does not support the content block {block!r:.80}. Send text, or an "
                'image or PDF as base64. Other files go in the "files" of the input.'
            )


def _block(part: Text | Attachment) -> dict[str, str]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    kind = "image" if isinstance(part, Image) else "file"
    return {"type": kind, "mime_type": part.media_type, "base64": b64encode(part.data).decode()}


def _usage(counts: Mapping[str, Any]) -> Usage:
    details = counts.get("input_token_details", {})
    return Usage(
        counts.get("input_tokens", 0),
        counts.get("output_tokens", 0),
        details.get("cache_read") or 0,
        details.get("cache_creation") or 0,
    )


def _usage_metadata(usage: Usage) -> their.UsageMetadata | None:
    if usage == Usage():
        return None
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "input_token_details": {
            "cache_read": usage.cached_tokens,
            "cache_creation": usage.cache_write_tokens,
        },
    }
