"""Keeping the images and documents of a conversation within what one request may hold."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace as replace_fields
from itertools import count
from typing import TypeGuard

from msgspec.structs import replace

from forkback.models._digest import digest
from forkback.models.images import MAX_BYTES
from forkback.models.protocol import ModelRequest
from forkback.trace.events import Record
from forkback.trace.messages import Attachment, Image, Message, Text

_CROWDED_OUT = Text("[An attachment was left out here, to make room for later ones.]")


class Ceiling(Record, frozen=True):
    """A limit on the number or the bytes of a request's attachments."""

    most: int = 0
    images: bool = True
    documents: bool = True
    in_bytes: bool = False

    def weight(self, part: Attachment) -> int:
        is_image = isinstance(part, Image)
        if not (self.images if is_image else self.documents):
            return 0
        if not self.in_bytes:
            return 1
        return min(len(part.data), MAX_BYTES) if is_image else len(part.data)


def attachments(messages: Iterable[Message], left_out: frozenset[str]) -> list[Attachment]:
    return [part for each in messages for part in each.parts if _is_sent(part, left_out)]


def thinned(
    request: ModelRequest, ceilings: Sequence[Ceiling], left_out: frozenset[str]
) -> tuple[ModelRequest, int]:
    """Return the request without its oldest attachments, and how many of them had to go."""
    total = 0
    for ceiling in ceilings:
        weights = map(ceiling.weight, attachments(request.messages, left_out))
        if places := set(_to_drop(weights, ceiling.most)):
            messages = list(_without(request.messages, places, left_out))
            request, total = replace_fields(request, messages=messages), total + len(places)
    return request, total


def _to_drop(weights: Iterable[int], most: int) -> Iterator[int]:
    """Half goes at a time, since each change to an earlier message loses the prompt cache."""
    kept: deque[tuple[int, int]] = deque()
    total = 0
    for place, weight in enumerate(weights):
        if weight:
            kept.append((place, weight))
            total += weight
        if total > most:
            while len(kept) > 1 and total > (most + 1) // 2:
                oldest, freed = kept.popleft()
                total -= freed
                yield oldest


def _without(
    messages: Iterable[Message], places: set[int], left_out: frozenset[str]
) -> Iterator[Message]:
    numbers = count()
    for message in messages:
        parts = (
            _CROWDED_OUT if _is_sent(part, left_out) and next(numbers) in places else part
            for part in message.parts
        )
        yield replace(message, parts=tuple(parts))


def _is_sent(part: object, left_out: frozenset[str]) -> TypeGuard[Attachment]:
    return isinstance(part, Attachment) and not (left_out and digest(part) in left_out)
