"""Between MCP's results and Forkback's messages."""

import base64
import json

from mcp import types

from forkback.agent.transcript import storable
from forkback.integrations.images import decoded_image
from forkback.trace.messages import Image, Text, ToolMessage


def from_mcp(result: types.CallToolResult) -> ToolMessage:
    """The id and the name of the call are left blank, for the loop to fill in."""
    parts = [_part(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    text = "\n".join(part for part in parts if isinstance(part, str))
    images = [part for part in parts if isinstance(part, Image)]
    words = [] if images and not text else [Text(storable(text) or "(no output)")]
    return ToolMessage("", "", (*words, *images), bool(result.is_error))


def to_mcp(message: ToolMessage) -> types.CallToolResult:
    content: list[types.ContentBlock] = [
        types.TextContent(text=part.text)
        if isinstance(part, Text)
        else types.ImageContent(
            data=base64.b64encode(part.data).decode(), mime_type=part.media_type
        )
        for part in message.parts
    ]
    return types.CallToolResult(content=content, is_error=message.is_error)


def _part(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return decoded_image(block.data)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[{block.resource.uri} is binary, and is left out.]"
        case types.ResourceLink():
            return f"[A link to {block.name}: {block.uri}]"
    return f"[Content of the type {block.type} is left out.]"
