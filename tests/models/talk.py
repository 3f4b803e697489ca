"""Short ways to hold a conversation with a model."""

import asyncio

from forkback.models.protocol import ModelRequest, ToolSchema
from forkback.trace.messages import AssistantMessage, Text, ToolMessage, UserMessage

ADD = ToolSchema("add", "Add one.", {"type": "object", "properties": {"n": {"type": "integer"}}})
STOP = ToolSchema("stop", "Stop.", {"type": "object", "properties": {}})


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
