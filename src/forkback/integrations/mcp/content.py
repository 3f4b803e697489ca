"""Between MCP's results and Forkback's messages."""

import base64
import json
from contextlib import suppress

from mcp import types

from forkback.agent.transcript import storable
from forkback.backends.text import decode
from forkback.integrations.attachments import decoded_attachment
from forkback.trace.messages import Attachment, Image, Text, ToolMessage, UserMessage


def from_mcp(result: types.CallToolResult) -> ToolMessage:
    """The id and the name of the call are left blank, for the loop to fill in."""
    parts, data = [_part(block) for block in result.content], result.structured_content
    if data is not None and not _repeats(data, result.content):
        parts.append(json.dumps(data, ensure_ascii=False))
    return ToolMessage("", "", _joined(parts), bool(result.is_error))


def from_resource(result: types.ReadResourceResult) -> ToolMessage:
    return ToolMessage("", "", _joined([*map(_resource, result.contents)]))


def from_prompt(result: types.GetPromptResult) -> UserMessage:
    """A dialogue becomes one message, as the model never said the assistant's part of it."""
    is_dialogue = any(each.role != "user" for each in result.messages)
    parts: list[str | Attachment] = []
    for each in result.messages:
        if is_dialogue:
            parts.append(f"[{each.role}]")
        parts.append(_part(each.content))
    return UserMessage(_joined(parts))


def to_mcp(message: ToolMessage) -> types.CallToolResult:
    return types.CallToolResult(content=[*map(_block, message.parts)], is_error=message.is_error)


def _block(part: Text | Attachment) -> types.ContentBlock:
    if isinstance(part, Text):
        return types.TextContent(text=part.text)
    data = base64.b64encode(part.data).decode()
    if isinstance(part, Image):
        return types.ImageContent(data=data, mime_type=part.media_type)
    blob = types.BlobResourceContents(uri="forkback:document", blob=data, mime_type=part.media_type)
    return types.EmbeddedResource(resource=blob)


def _joined(parts: list[str | Attachment]) -> tuple[Text | Attachment, ...]:
    text = "\n".join(part for part in parts if isinstance(part, str))
    files = [part for part in parts if isinstance(part, Attachment)]
    words = [] if files and not text else [Text(storable(text) or "(no output)")]
    return (*words, *files)


def _repeats(data: object, content: list[types.ContentBlock]) -> bool:
    """Whether structured data says only what the text does, as the protocol asks of servers."""
    texts = [block.text for block in content if isinstance(block, types.TextContent)]
    values = [*map(_parsed, texts)]
    said = [*texts, *values, texts, values] if texts else []
    # The SDKs wrap a result that is not an object in one with a single key.
    wrapped = [*data.values()] if isinstance(data, dict) and len(data) == 1 else []
    blocks = [block.model_dump(by_alias=True, exclude_none=True) for block in content]
    return any(each in said or (blocks and each == blocks) for each in (data, *wrapped))


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _part(block: types.ContentBlock) -> str | Attachment:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return decoded_attachment(block.data)
        case types.EmbeddedResource():
            return _resource(block.resource)
        case types.ResourceLink():
            return f"[A link to {block.name}: {block.uri}]"
    return f"[Content of the type {block.type} is left out.]"


def _resource(
    resource: types.TextResourceContents | types.BlobResourceContents,
) -> str | Attachment:
    if isinstance(resource, types.TextResourceContents):
        return f"[{resource.uri}]\n{resource.text}"
    if resource.mime_type == "application/pdf":
        return decoded_attachment(resource.blob)
    with suppress(ValueError):
        if document := decode(base64.b64decode(resource.blob)):
            return f"[{resource.uri}]\n{document.plain}"
    if (resource.mime_type or "").startswith("image/"):
        return decoded_attachment(resource.blob)
    return f"[{resource.uri} is binary, and is left out.]"
