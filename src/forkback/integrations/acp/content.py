"""Between the editor's content blocks and Forkback's messages."""

import base64
import html
from collections.abc import Iterable
from urllib.parse import unquote

from acp import schema

from forkback.agent.transcript import storable
from forkback.errors import UsageError
from forkback.integrations.attachments import decoded_attachment
from forkback.trace.messages import Attachment, Document, Image, Text, UserMessage

Block = schema.TextContentBlock | schema.ImageContentBlock


def from_prompt(blocks: Iterable[object]) -> UserMessage:
    parts = [
        part if isinstance(part, Attachment) else Text(storable(part))
        for part in map(_part, blocks)
        if isinstance(part, Attachment) or part.strip()
    ]
    if not parts:
        raise UsageError("The prompt is empty. Say what the agent should do.")
    return UserMessage(tuple(parts))


def to_block(part: str | Text | Attachment) -> Block:
    if isinstance(part, Document):
        return schema.TextContentBlock(text=f"[{part.media_type}, {len(part.data):,} bytes]")
    if isinstance(part, Image):
        data = base64.b64encode(part.data).decode()
        return schema.ImageContentBlock(data=data, mime_type=part.media_type)
    return schema.TextContentBlock(text=storable(part) if isinstance(part, str) else part.text)


def _part(block: object) -> str | Attachment:
    match block:
        case schema.TextContentBlock():
            return block.text
        case schema.ImageContentBlock():
            return decoded_attachment(block.data)
        case schema.ResourceContentBlock():
            return f" @{_place(block.uri)} "
        case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents() as given):
            place = html.escape(_place(given.uri))
            return f'\n<context from="{place}">\n{given.text}\n</context>\n'
        case schema.EmbeddedResourceContentBlock(resource=schema.BlobResourceContents() as binary):
            file = decoded_attachment(binary.blob)
            left_out = f"[{_place(binary.uri)} is binary, and is left out.]"
            return file if isinstance(file, Attachment) else left_out
    return "[Content that is neither text nor an image is left out.]"


def _place(uri: str) -> str:
    """A file as the tools name it. A selection keeps its lines, as in `/src/app.py#L3:9`."""
    return unquote(uri.removeprefix("file://")) if uri.startswith("file:///") else uri
