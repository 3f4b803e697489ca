"""The messages that a model is sent, and how many tokens they take."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import overload

from forkback.errors import ForkbackError
from forkback.sandbox.screen import without_escapes
from forkback.trace.messages import (
    Attachment,
    Document,
    Image,
    Message,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)

_BYTES_PER_TOKEN = 4
_IMAGE_TOKENS = 1600
_DOCUMENT_BYTES_PER_TOKEN = 50
_MAX_DOCUMENT_TOKENS = 50_000


class Transcript(Sequence[Message]):
    """An immutable sequence that grows in constant time.

    It is a view of the start of a list, which it shares with the transcripts that extend it.
    """

    __slots__ = ("_items", "_length")

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._items = list(messages)
        self._length = len(self._items)

    def plus(self, message: Message) -> "Transcript":
        items, length = self._items, self._length
        if len(items) == length:
            items.append(message)
        if items[length] is not message:  # A fork has extended the shared list in another way.
            items = [*items[:length], message]
        longer = Transcript()
        longer._items, longer._length = items, length + 1
        return longer

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self._items, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        if isinstance(index, slice):
            return [self._items[each] for each in range(self._length)[index]]
        return self._items[range(self._length)[index]]

    def __repr__(self) -> str:
        return repr(list(self))


def text_tokens(text: str) -> int:
    """An estimate, as the real count is known only once a provider reports it."""
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return size // _BYTES_PER_TOKEN


def message_tokens(message: Message) -> int:
    total = 4
    for part in message.parts:
        if isinstance(part, Text):
            total += text_tokens(part.text)
        elif isinstance(part, ToolCall):
            total += text_tokens(f"{part.name} {part.args}")
        elif isinstance(part, Image):
            total += _IMAGE_TOKENS
        elif isinstance(part, Document):
            total += min(len(part.data) // _DOCUMENT_BYTES_PER_TOKEN, _MAX_DOCUMENT_TOKENS)
    return total


def storable(text: str) -> str:
    """The text without lone surrogates, which undecodable file names and arguments bring."""
    return str(text) if text.isascii() else text.encode(errors="replace").decode()


def describe_error(error: BaseException) -> str:
    """Forkback's own errors speak for themselves. Any other needs its type to make sense."""
    kind = "" if isinstance(error, ForkbackError) else f"{type(error).__name__}: "
    return storable(f"{kind}{error}")


def user_message(text: str) -> UserMessage:
    return UserMessage((Text(storable(text)),))


def aside(text: str) -> UserMessage:
    """A message to the model from the harness, marked so that it is not taken for the user's."""
    return user_message(f"<note>\n{without_escapes(text)}\n</note>")


def without_colours(result: ToolMessage) -> ToolMessage:
    """The trace keeps a terminal's codes for people to see. To a model they are only noise.

    A file's own text stays exact, or an edit could not quote it.
    """
    if result.name in ("read_file", "grep") or "\x1b" not in result.text:
        return result
    return with_text(result, without_escapes(result.text))


def with_text(message: ToolMessage, text: str) -> ToolMessage:
    """The result with other text, and the same attachments."""
    attached = (part for part in message.parts if isinstance(part, Attachment))
    return ToolMessage(message.call_id, message.name, (Text(text), *attached), message.is_error)
