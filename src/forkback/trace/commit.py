"""A commit: an event, its parents and a snapshot id, named by the hash of these."""

from functools import reduce
from hashlib import sha256
from itertools import chain, repeat
from operator import or_
from types import ModuleType
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from forkback.errors import ForkbackError, UsageError
from forkback.notices import UNKNOWN, Notice, as_text
from forkback.trace import conversation, events, wrapped
from forkback.trace.events import Event


def _events_in(module: ModuleType) -> list[type[Event]]:
    """Those that state a tag. The others are only bases, whose tag is their class's name."""
    classes = (each for each in vars(module).values() if isinstance(each, type))
    kinds = (each for each in classes if issubclass(each, Event))
    return [each for each in kinds if each.__struct_config__.tag != each.__name__]


_AnyEvent: Any = reduce(or_, chain(*map(_events_in, (events, conversation, wrapped))))
_decoder = msgspec.msgpack.Decoder(tuple[_AnyEvent, tuple[bytes, ...], bytes, float])
_encoder = msgspec.msgpack.Encoder(enc_hook=as_text)


class Commit(Struct, frozen=True):
    id: str
    event: Event
    parents: tuple[str, ...]
    snapshot: bytes
    time: float

    @property
    def type(self) -> str:
        return self.event.type

    @property
    def short_id(self) -> str:
        return self.id[:10]

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Commit {self.short_id} {self.type}>"


def inputs_of(commit: Commit) -> list[tuple[bytes, int]]:
    """The content id and size of each command's standard input. No snapshot names these."""
    actions = commit.event.actions if isinstance(commit.event, events.Outcome) else ()
    return [(action.stdin, action.stdin_size) for action in actions if action.stdin]


def encode(
    event: Event, parents: tuple[str, ...], snapshot: bytes, time: float
) -> tuple[Commit, bytes]:
    """A new commit, and the bytes that its id is the hash of."""
    if isinstance(event, events.Noticed) and (event.notices or event.notice_codes):
        codes = tuple(getattr(notice, "code", UNKNOWN) for notice in event.notices)
        event = replace(event, notice_codes=codes)
    try:
        body = _encoder.encode((event, [*map(bytes.fromhex, parents)], snapshot, time))
        _decoder.decode(body)  # A field of the wrong type can be written, and then never read.
    except (TypeError, ValueError) as error:
        problem = str(error).replace("$[0]", "event")
        raise UsageError(f"A trace cannot hold this {type(event).__name__}: {problem}.") from None
    return Commit(sha256(body).hexdigest(), event, parents, snapshot, time), body


def decode(commit_id: bytes, body: bytes) -> Commit:
    if sha256(body).digest() != commit_id:
        raise ForkbackError(
            f"Commit {commit_id.hex()[:10]} is damaged. Run `forkback fsck` to see what it affects."
        )
    event, parents, snapshot, time = _decoder.decode(body)
    if isinstance(event, events.Noticed) and event.notices:
        codes = chain(event.notice_codes, repeat(UNKNOWN))
        event = replace(event, notices=tuple(map(Notice, codes, event.notices)))
    return Commit(commit_id.hex(), event, tuple(map(bytes.hex, parents)), snapshot, time)
