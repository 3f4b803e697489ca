"""The part of a request that was sent before.

The SDKs convert and check the whole history on every request, which soon costs more than the rest
of a step. So they are given only the new messages behind a placeholder, and one of the tools. The
JSON that they made of the rest last time is put back on the way out.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from forkback.models._digest import digest
from forkback.models._schemas import Toolset
from forkback.models.ceilings import thinned
from forkback.models.delivery import opening_digest
from forkback.models.endpoint import PROVIDERS, Endpoint
from forkback.models.history import Repair, is_empty
from forkback.models.protocol import ModelRequest, ToolSchema
from forkback.models.repairs import Repairs
from forkback.trace.messages import AssistantMessage, Message, Text, UserMessage

_PLACEHOLDER = "forkback-5d1c0e7a-earlier-messages"
_HISTORY_FIELDS = ("messages", "input", "contents")
_CONVERSATIONS_KEPT = 32
_STAND_IN = ToolSchema("unused", "Never call this.", {"type": "object", "properties": {}})
"""Bedrock refuses a conversation that has calls unless the request has some tool."""
_BREAKPOINT = b'"cache_control"'


@dataclass(frozen=True, slots=True)
class _Sent:
    key: str
    messages: list[Message]
    digest: str
    call_ids: set[str]
    toolset: Toolset
    items: list[Raw]
    tools: Raw | None


class Outgoing:
    """One request as its provider takes it, split into what was sent before and what is new."""

    def __init__(
        self,
        request: ModelRequest,
        endpoint: Endpoint,
        repairs: Repairs,
        key: str,
        earlier: _Sent | None,
        crowded_out: int,
    ) -> None:
        self.request = request
        self.repairs = repairs
        self.left_out = repairs.left_out
        """The digests of what the server has refused."""
        self.crowded_out = crowded_out
        """How many attachments were taken out of `request`, to keep it under the ceilings."""
        self._endpoint = endpoint
        self._key = key
        self._messages = list(request.messages)
        self.earlier = earlier
        self.sent: _Sent | None = None
        self.new = self._messages[len(earlier.messages) if earlier else 0 :]
        self.toolset = earlier.toolset if earlier else Toolset(request.tools, repairs)
        self.tools = self.toolset.schemas[:1] if earlier else self.toolset.schemas
        """The tools that the SDK is to be given."""
        has_calls = (isinstance(each, AssistantMessage) and each.tool_calls for each in self.new)
        if endpoint.provider.endswith("bedrock") and not self.tools and any(has_calls):
            self.tools = (_STAND_IN,)
        self._call_ids = set(earlier.call_ids if earlier else ())
        self.digest = ""
        """A digest of the tools, the system prompt and all the messages, as they are sent."""
        self.shared = ""
        """The digest of the request before this one, which its forks have in common."""
        self.to_convert: list[Message] = []
        """The messages for the SDK."""
        self.unreadable: set[str] = set()

    def prepare(self) -> None:
        """Fill in `to_convert` and the digests."""
        repair = Repair(self.repairs, self._call_ids)
        if self.earlier:
            self.to_convert.append(UserMessage((Text(_PLACEHOLDER),)))
            self.digest = self.earlier.digest
        else:
            self.digest = opening_digest(self.repairs, self.request.system, self.toolset)
        self.shared, self.unreadable = self.digest, repair.unreadable
        for message, through in repair.after(self.digest, self.new, follows=bool(self.earlier)):
            if isinstance(message, AssistantMessage) and message.model:
                self.shared = self.digest
            self.to_convert.append(message)
            self.digest = through

    def complete(self, body: bytes) -> bytes:
        """Turn the SDK's JSON for `to_convert` into that for the whole request."""
        fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, Raw])
        fields = {name: value for name, value in fields.items() if name not in self.left_out}
        if self._endpoint.provider in PROVIDERS:  # The others' formats may not bear splitting.
            self._splice(fields)
        return msgspec.json.encode(fields)

    def _splice(self, fields: dict[str, Any]) -> None:
        history = next(name for name in _HISTORY_FIELDS if name in fields)
        items = [item.copy() for item in msgspec.json.decode(fields[history], type=list[Raw])]
        # A breakpoint among the messages has to move with each request, so those cannot be kept.
        is_marked = any(_BREAKPOINT in bytes(item) for item in items)
        if self.earlier:
            held = next(n for n, item in enumerate(items) if _PLACEHOLDER.encode() in bytes(item))
            items = self.earlier.items + items[held + 1 :]
            if self.earlier.tools:
                fields["tools"] = self.earlier.tools
        fields[history] = items
        if is_marked:
            return
        tools = fields["tools"].copy() if "tools" in fields else None
        self.sent = _Sent(
            self._key, self._messages, self.digest, self._call_ids, self.toolset, items, tools
        )
        if mark := fields.get("cache_control"):
            fields[history] = _with_breakpoint(items, mark)


class Prefixes:
    """The latest request of each recent conversation with one model."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sent: list[_Sent] = []
        self._lock = threading.Lock()

    def split(self, request: ModelRequest, repairs: Repairs) -> Outgoing:
        request, crowded_out = thinned(request, repairs.ceilings, repairs.left_out)
        key = digest(request.system, tuple(request.tools), sorted(repairs.left_out))
        messages = list(request.messages)
        with self._lock:
            usable = (s for s in self._sent if s.key == key and _extends(messages, s.messages))
            earlier = next(usable, None)
        return Outgoing(request, self._endpoint, repairs, key, earlier, crowded_out)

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
        and not is_empty(answer)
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
