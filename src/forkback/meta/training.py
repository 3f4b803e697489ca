"""Model turns as examples for a trainer, in the chat format that OpenAI's API made common."""

import json
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from forkback import Commit, Repo
from forkback.errors import ForkbackError, UsageError
from forkback.meta.recording import commits, with_states
from forkback.trace.conversation import ModelSaid
from forkback.trace.events import Noted
from forkback.trace.messages import AssistantMessage, Image, Message, Text, ToolCall, ToolMessage

BY_ROLLOUTS = "rollouts"
_UNSCORED = dict.fromkeys(["branch", "status", "value", "advantage", "tools"])


def examples(repo: Repo, head: Commit) -> Iterator[dict[str, Any]]:
    """The model turns of the tree that `head` records, or else the ones that lead to `head`."""
    note = head.event
    if not (isinstance(note, Noted) and note.by == BY_ROLLOUTS and "nodes" in note.data):
        yield from (turn | _UNSCORED for turn in _turns(repo, head, None))
        return
    tools = [{"type": "function", "function": each} for each in note.data["tools"]]
    for node in note.data["nodes"]:
        facts = {key: node.get(key) for key in _UNSCORED} | {"tools": tools}
        try:
            end, start = repo.resolve(node["head"]), repo.resolve(node["start"])
        except UsageError:
            raise ForkbackError(
                f"This store lacks the steps of {node['branch']}, which is part of the tree. Pull "
                "that branch, or export the others one at a time."
            ) from None
        yield from (turn | facts for turn in _turns(repo, end, start))


def _turns(repo: Repo, head: Commit, after: Commit | None) -> Iterator[dict[str, Any]]:
    line = commits(repo, head)
    own = set(line[line.index(after) + 1 :] if after else line)
    for state, commit in with_states(line):
        if isinstance(commit.event, ModelSaid) and commit in own:
            reply = commit.event.message
            yield {
                "id": commit.id,
                "group": after and after.id,
                "turn": state.turn,
                "model": reply.model,
                "usage": asdict(reply.usage),
                "prompt": [
                    {"role": "system", "content": state.system},
                    *map(_chat, state.messages),
                ],
                "completion": [_chat(reply)],
            }


def _chat(message: Message) -> dict[str, Any]:
    chat: dict[str, Any] = {"role": message.role, "content": message.text}
    if isinstance(message, AssistantMessage):
        return chat | (
            {"tool_calls": [*map(_call, message.tool_calls)]} if message.tool_calls else {}
        )
    if any(isinstance(part, Image) for part in message.parts):
        chat["content"] = [*map(_part, message.parts)]
    return chat | ({"tool_call_id": message.call_id} if isinstance(message, ToolMessage) else {})


def _call(call: ToolCall) -> dict[str, Any]:
    text = call.args if isinstance(call.args, str) else json.dumps(call.args, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": text}}


def _part(part: Text | Image) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    url = f"data:{part.media_type};base64,{b64encode(part.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
