"""The part of a request that was sent before.

The SDKs convert and check the whole history on every request, which soon costs more than the rest
of a step. So they are given only the new messages behind a placeholder, and one of the tools. The
JSON that they made of the rest last time is put back on the way out.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw

from forkback.models.protocol import ModelRequest
from forkback.trace.messages import AssistantMessage, Image, Message, Text, UserMessage

_PLACEHOLDER = "forkback-5d1c0e7a-earlier-messages"
_HISTORY_FIELDS = ("messages", "input", "contents")
_CONVERSATIONS_KEPT = 32


@dataclass(frozen=True, slots=True)
class _Sent:
    seed: str
    messages: list[Message]
    digest: str
    items: list[Raw]
    tools: Raw | None


class Outgoing:
    """One request, split into what was sent before and what is new."""

    def __init__(self, seed: str, messages: list[Message], earlier: _Sent | None) -> None:
        self._seed = seed
        self._messages = messages
        self.sent: _Sent | None = None
        self.earlier = earlier
        self.digest = earlier.digest if earlier else seed
        """A digest of the tools, the system prompt and all the messages."""
        self.shared = seed
        """The digest of the request before this one, which its forks have in common."""
        self.to_convert: list[tuple[Message, str]] = []
        """What the SDK is to be given, each message with the digest of all that precedes it."""
        if earlier:
            self.to_convert.append((UserMessage((Text(_PLACEHOLDER),)), seed))
        for message in messages[len(earlier.messages) if earlier else 0 :]:
            if isinstance(message, AssistantMessage):
                self.shared = self.digest
            self.to_convert.append((message, self.digest))
            self.digest = _digest(self.digest, message)

    def images(self) -> set[Image]:
        parts = (part for message, _ in self.to_convert for part in message.parts)
        return {part for part in parts if isinstance(part, Image)}

    def complete(self, body: bytes) -> bytes:
        """Turn the SDK's JSON for `to_convert` into that for the whole request."""
        fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, Raw])
        history = next(name for name in _HISTORY_FIELDS if name in fields)
        items = [item.copy() for item in msgspec.json.decode(fields[history], type=list[Raw])]
        if self.earlier:
            held = next(n for n, item in enumerate(items) if _PLACEHOLDER.encode() in bytes(item))
            items = self.earlier.items + items[held + 1 :]
            if self.earlier.tools:
                fields["tools"] = self.earlier.tools
        tools = fields["tools"].copy() if "tools" in fields else None
        self.sent = _Sent(self._seed, self._messages, self.digest, items, tools)
        mark = fields.get("cache_control")
        fields[history] = _with_breakpoint(items, mark) if mark else items
        return msgspec.json.encode(fields)


class Prefixes:
    """The latest request of each recent conversation with one model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._sent: list[_Sent] = []
        self._lock = threading.Lock()

    def split(self, request: ModelRequest) -> Outgoing:
        seed = _digest(self._model, request.system, tuple(request.tools))
        messages = list(request.messages)
        with self._lock:
            usable = (s for s in self._sent if s.seed == seed and _extends(messages, s.messages))
            earlier = next(usable, None)
        return Outgoing(seed, messages, earlier)

    def remember(self, outgoing: Outgoing) -> None:
        if sent := outgoing.sent:
            with self._lock:
                others = [old for old in self._sent if old is not outgoing.earlier]
                self._sent = [sent, *others][:_CONVERSATIONS_KEPT]


def _extends(messages: list[Message], earlier: list[Message]) -> bool:
    """Providers join adjacent messages of one role, so a split must fall before an answer."""
    size = len(earlier)
    return (
        0 < size < len(messages)
        and not isinstance(earlier[-1], AssistantMessage)
        and isinstance(answer := messages[size], AssistantMessage)
        and bool(answer.text.strip() or answer.tool_calls)
        and messages[:size] == earlier
    )


def _with_breakpoint(items: list[Raw], mark: Raw) -> Sequence[object]:
    """Add a breakpoint for Anthropic's cache at the end of the request before this one.

    The other three are on the tools, the system prompt and the last block. Each looks back only 20
    blocks, so after a turn with many tool calls none of them would find that request's entry.
    """
    for index in range(len(items) - 1, 0, -1):
        if msgspec.json.decode(items[index])["role"] == "assistant":
            before = msgspec.json.decode(items[index - 1])
            if before["role"] == "user":
                before["content"][-1]["cache_control"] = mark
                return [*items[: index - 1], before, *items[index:]]
    return items


def _digest(*parts: object) -> str:
    return sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]
