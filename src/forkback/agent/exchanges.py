"""What a model was really sent and really answered, which middleware and repairs may change.

A turn stores only how that differs from its conversation, so a trace grows in step with it.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from forkback.agent.replies import follow_up
from forkback.agent.state import State
from forkback.agent.transcript import storable
from forkback.models.delivery import Delivery, as_delivered, as_spelled
from forkback.models.protocol import ModelRequest, ToolSchema
from forkback.trace.conversation import ModelSaid, Sent
from forkback.trace.messages import AssistantMessage, Message, Tokens, Usage


class Recorder:
    """Makes the event for each model turn of one run."""

    def __init__(self, tools: Sequence[ToolSchema]) -> None:
        self._tools = tools
        self._heard: list[tuple[ModelRequest, AssistantMessage]] = []
        self._last_ids: tuple[int, ...] = ()
        self._last_schemas: str | None = None

    def hear(self, request: ModelRequest, answer: AssistantMessage) -> None:
        self._heard.append((request, answer))

    def event(self, state: State, reply: AssistantMessage) -> ModelSaid:
        """`reply` is what middleware made of the answers that were heard since the last turn."""
        heard, self._heard = self._heard, []
        if not heard:
            return ModelSaid(message=_bare(reply), sent=Sent(asked=False))
        request, answer = next((each for each in heard[::-1] if each[1] == reply), heard[-1])
        tools = request.tools
        sent = Sent(
            system=None if request.system == state.system else storable(request.system),
            messages=_differences(state.messages, request.messages),
            tools=None if tuple(tools) == self._tools else as_json(tools),
            answer=None if answer == reply else _bare(answer),
        )
        event = ModelSaid(
            message=_bare(reply),
            sent=None if sent == Sent() else sent,
            delivery=answer.delivery and self._shortened(answer.delivery),
            follow_up=follow_up(reply),
        )
        if not (tokens := answer.tokens):
            return event
        last, self._last_ids = self._last_ids, tokens.prompt_ids
        pairs = enumerate(zip(last, tokens.prompt_ids, strict=False))
        shared = next((n for n, (a, b) in pairs if a != b), min(len(last), len(tokens.prompt_ids)))
        return replace(
            event,
            tokens=replace(tokens, prompt_ids=tokens.prompt_ids[shared:]),
            shared_ids=(shared, _checksum(last[:shared])) if shared else None,
        )

    def _shortened(self, packed: bytes) -> bytes:
        delivery = Delivery.unpack(packed)
        last, self._last_schemas = self._last_schemas, delivery.schemas
        return replace(delivery, schemas=None).pack() if delivery.schemas == last else packed


class Exchange(NamedTuple):
    system: str
    messages: Sequence[Message]
    tools: list[dict[str, Any]] | None
    """None in a trace that is older than this record."""
    answer: AssistantMessage
    tokens: Tokens
    is_exact: bool | None = None
    """Whether it matches the digest that was taken of the request, if one was."""
    is_altered: bool = False
    """Whether it differs from the conversation."""


class Reader:
    """Gives back the exchange of each model turn of a conversation. It must see them in order."""

    def __init__(self) -> None:
        self._last_ids: tuple[int, ...] = ()
        self._last_schemas: str | None = None

    def exchange(self, state: State, event: ModelSaid) -> Exchange | None:
        """`state` is that before the turn. None means that no model was asked."""
        sent, tokens = event.sent or Sent(), event.tokens or Tokens()
        if not sent.asked:
            return None
        if event.shared_ids:
            count, checksum = event.shared_ids
            start = self._last_ids[:count]
            # A turn that was picked into another conversation has lost the start of its prompt.
            is_whole = _checksum(start) == checksum
            tokens = replace(tokens, prompt_ids=start + tokens.prompt_ids if is_whole else ())
        if event.tokens:
            self._last_ids = tokens.prompt_ids
        messages: list[Message] = []
        for each in sent.messages or ():
            messages += state.messages[each[0] : each[1]] if isinstance(each, tuple) else [each]
        tools = sent.tools or (state.configured and state.configured.schemas)
        exchange = Exchange(
            state.system if sent.system is None else sent.system,
            state.messages if sent.messages is None else messages,
            msgspec.json.decode(tools) if tools else None,
            sent.answer or event.message,
            tokens,
            is_altered=event.sent is not None,
        )
        if not event.delivery:
            return exchange
        delivery = Delivery.unpack(event.delivery)
        self._last_schemas = delivery.schemas or self._last_schemas
        return _as_delivered(exchange, replace(delivery, schemas=self._last_schemas))


def as_json(tools: Sequence[ToolSchema]) -> str:
    return msgspec.json.encode(tuple(tools)).decode()


def _as_delivered(exchange: Exchange, delivery: Delivery) -> Exchange:
    tools = msgspec.convert(exchange.tools or (), tuple[ToolSchema, ...])
    given = ModelRequest(exchange.system, exchange.messages, tools)
    request, is_exact = as_delivered(given, delivery)
    answer = as_spelled(exchange.answer, delivery)
    is_repaired = (
        request.tools != tools
        or answer != exchange.answer
        or list(request.messages) != list(given.messages)
    )
    return exchange._replace(
        system=request.system,
        messages=request.messages,
        tools=msgspec.to_builtins(list(request.tools)),
        answer=answer,
        is_exact=is_exact,
        is_altered=exchange.is_altered or is_repaired or not is_exact,
    )


def _bare(reply: AssistantMessage) -> AssistantMessage:
    """The conversation holds only what was said. The rest goes to the turn's event."""
    return replace(reply, tokens=None, discarded=Usage(), notices=(), delivery=b"")


def _checksum(ids: tuple[int, ...]) -> int:
    return zlib.crc32(msgspec.msgpack.encode(ids))


def _differences(
    held: Sequence[Message], sent: Sequence[Message]
) -> tuple[tuple[int, int] | Message, ...] | None:
    if sent is held:
        return None
    places = {id(message): place for place, message in enumerate(held)}
    pieces: list[tuple[int, int] | Message] = []
    for place, message in enumerate(sent):
        found = place if place < len(held) and held[place] == message else places.get(id(message))
        if found is None:
            pieces.append(message)
        elif pieces and isinstance(last := pieces[-1], tuple) and last[1] == found:
            pieces[-1] = (last[0], found + 1)
        else:
            pieces.append((found, found + 1))
    return None if pieces == [(0, len(held))] else tuple(pieces)
