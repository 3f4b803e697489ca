"""Model turns as examples for a trainer, in the chat format that OpenAI's API made common."""

import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import chain, count
from typing import Any

from msgspec.structs import asdict

from forkback import Commit, Repo
from forkback.agent.exchanges import Exchange, Reader
from forkback.errors import ForkbackError, UsageError
from forkback.meta.recording import commits, with_states
from forkback.trace.conversation import ModelSaid
from forkback.trace.events import Noted
from forkback.trace.messages import (
    AssistantMessage,
    Attachment,
    Document,
    Message,
    Opaque,
    Text,
    Tokens,
    ToolCall,
    ToolMessage,
)
from forkback.trace.wrapped import Wrapped

BY_ROLLOUTS = "rollouts"
_OF_NODE = ("branch", "status", "value", "advantage")
_UNSCORED = dict.fromkeys(["group", "start", *_OF_NODE])


def tree_note(head: Commit) -> Noted | None:
    note = head.event
    if isinstance(note, Noted) and note.by == BY_ROLLOUTS and "nodes" in note.data:
        return note
    return None


def examples(repo: Repo, head: Commit) -> Iterator[dict[str, Any]]:
    """The model turns of the tree that `head` records, or else the ones that lead to `head`."""
    note = tree_note(head)
    if note is None:
        yield from (turn | _UNSCORED for turn in _turns(repo, head, None))
        return
    # The turns of an older trace do not name their tools.
    usual = _functions(note.data["tools"])
    for node in note.data["nodes"]:
        try:
            end, start = repo.resolve(node["head"]), repo.resolve(node["start"])
        except UsageError:
            raise ForkbackError(
                f"This store lacks the steps of {node['branch']}, which is part of the tree. Pull "
                "that branch, or export the others one at a time."
            ) from None
        # Trees with different prompts may start from one commit, so that alone makes no group.
        group = sha256((head.id + start.id).encode()).hexdigest()
        facts = {"group": group, "start": start.id} | {key: node.get(key) for key in _OF_NODE}
        for turn in _turns(repo, end, start):
            yield turn | facts | ({"tools": usual} if turn["tools"] is None else {})


def as_chat(exchange: Exchange) -> dict[str, Any]:
    """A model is sent no reasoning but its own, and no turn in which it said nothing."""
    prompt = [{"role": "system", "content": exchange.system}] if exchange.system else []
    for message in exchange.messages:
        if not isinstance(message, AssistantMessage):
            prompt.append(_chat(message))
        elif message.text.strip() or message.tool_calls:
            is_own = message.model == exchange.answer.model
            prompt.append(_chat(message) | _as_sent_back(message, is_own))
    return {
        "prompt": prompt,
        "completion": [_chat(exchange.answer) | _reasoning(exchange.answer)],
        "tools": None if exchange.tools is None else _functions(exchange.tools),
        "exact": exchange.is_exact,
    }


def token_fields(tokens: Tokens) -> dict[str, Any]:
    return {
        "prompt_token_ids": tokens.prompt_ids or None,
        "completion_token_ids": tokens.completion_ids or None,
        "logprobs": tokens.logprobs or None,
    }


def _turns(repo: Repo, head: Commit, after: Commit | None) -> Iterator[dict[str, Any]]:
    line = commits(repo, head)
    own = set(line[line.index(after) + 1 :] if after else line)
    for commit, turn, exchange in chain(_exchanges(line), _reported_exchanges(line)):
        if commit in own:
            yield _example(commit, turn, exchange)


def _exchanges(line: Sequence[Commit]) -> Iterator[tuple[Commit, int, Exchange]]:
    reader = Reader()
    for state, commit in with_states(line):
        if isinstance(commit.event, ModelSaid) and (found := reader.exchange(state, commit.event)):
            yield commit, state.turn, found


def _reported_exchanges(line: Sequence[Commit]) -> Iterator[tuple[Commit, int, Exchange]]:
    """A wrapped agent's hooks report no system prompt, tools or tokens."""
    earlier: list[Message] = []
    turns = count()
    for commit in line:
        for message in commit.event.messages() if isinstance(commit.event, Wrapped) else ():
            if isinstance(message, AssistantMessage):
                yield commit, next(turns), Exchange("", tuple(earlier), None, message, Tokens())
            earlier.append(message)


def _example(commit: Commit, turn: int, exchange: Exchange) -> dict[str, Any]:
    answer = exchange.answer
    return {
        "id": commit.id,
        "turn": turn,
        "model": answer.model,
        "usage": asdict(answer.usage),
        "truncated": answer.truncated,
        **as_chat(exchange),
        **token_fields(exchange.tokens),
    }


def _functions(schemas: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": each} for each in schemas]


def _reasoning(message: AssistantMessage) -> dict[str, str]:
    return {"reasoning_content": message.reasoning} if message.reasoning else {}


def _as_sent_back(answer: AssistantMessage, is_own: bool) -> dict[str, str]:
    """An answer's text and reasoning. Chat Completions gets reasoning back where it gave it."""
    fields = defaultdict[str, list[str]](list, content=[])
    for part in answer.parts:
        if isinstance(part, Text):
            fields["content"].append(part.text)
        elif is_own and isinstance(part, Opaque) and (thought := part.data.get("thinking")):
            if (source := part.data.get("id")) == "content":
                fields["content"].append(f"<think>\n{thought}\n</think>")
            else:
                fields["reasoning" if source == "reasoning" else "reasoning_content"].append(
                    thought
                )
    return {name: "\n\n".join(texts) for name, texts in fields.items()}


def _chat(message: Message) -> dict[str, Any]:
    chat: dict[str, Any] = {"role": message.role, "content": message.text}
    if isinstance(message, AssistantMessage):
        return chat | (
            {"tool_calls": [*map(_call, message.tool_calls)]} if message.tool_calls else {}
        )
    if any(isinstance(part, Attachment) for part in message.parts):
        chat["content"] = [*map(_part, message.parts)]
    return chat | ({"tool_call_id": message.call_id} if isinstance(message, ToolMessage) else {})


def _call(call: ToolCall) -> dict[str, Any]:
    """The arguments have no spaces, as in a request: a chat template may show them as they are."""
    text = call.args
    if not isinstance(text, str):
        text = json.dumps(text, ensure_ascii=False, separators=(",", ":"))
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": text}}


def _part(part: Text | Attachment) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    url = f"data:{part.media_type};base64,{b64encode(part.data).decode()}"
    if isinstance(part, Document):
        return {"type": "file", "file": {"file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}
