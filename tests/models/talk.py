"""Short ways to hold a conversation with a model."""

import asyncio
import random
from io import BytesIO

import PIL.Image

from forkback.models import ProviderModel
from forkback.models.protocol import ModelRequest, ToolSchema
from forkback.trace.messages import (
    AssistantMessage,
    Document,
    Image,
    Text,
    ToolMessage,
    UserMessage,
)
from tests.models.fake_provider import ALL_MODELS

ADD = ToolSchema("add", "Add one.", {"type": "object", "properties": {"n": {"type": "integer"}}})
STOP = ToolSchema("stop", "Stop.", {"type": "object", "properties": {}})
PDF = Document("application/pdf", b"%PDF-1.4\n\xff\x00\n%%EOF\n")


def picture(width: int = 2, height: int = 2, shade: int = 0, kind: str = "PNG") -> Image:
    PIL.Image.new("L", (width, height), shade).save(file := BytesIO(), kind)
    return Image(f"image/{kind.lower()}", file.getvalue())


def noise(side: int = 1200, seed: int = 0) -> Image:
    """A PNG of three bytes a pixel, which no compression makes smaller."""
    pixels = random.Random(seed).randbytes(side * side * 3)
    PIL.Image.frombytes("RGB", (side, side), pixels).save(
        file := BytesIO(), "PNG", compress_level=0
    )
    return Image("image/png", file.getvalue())


def model_for(wire: str, **options) -> ProviderModel:
    """Vertex is given a token, so that Google's SDK never looks for the machine's credentials."""
    token = {"api_key": "test-key"} if "vertex" in wire else {}
    return ProviderModel(ALL_MODELS[wire], **token | options)


def user(text: str) -> UserMessage:
    return UserMessage((Text(text),))


def results(answer: AssistantMessage, *parts, is_error=False) -> list[ToolMessage]:
    parts = parts or (Text("done"),)
    return [ToolMessage(call.id, call.name, parts, is_error) for call in answer.tool_calls]


def request(*messages, **options) -> ModelRequest:
    options = {"system": "Be brief.", "tools": [ADD, STOP], "cache_key": "run-1"} | options
    return ModelRequest(messages=messages or (user("Hi"),), **options)


def ask(model, *messages, on_text=lambda text: None, **options) -> AssistantMessage:
    return asyncio.run(model.respond(request(*messages, **options), on_text))


def history_of(body: dict) -> list[dict]:
    """The messages of a request, on any wire format."""
    return body.get("messages") or body.get("input") or body["contents"]
