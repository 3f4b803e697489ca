"""Notices: what the user is told was skipped, restarted or could not be taken back.

This module also runs in a vendor's machine, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Self

UNKNOWN = "unknown"
"""The code of a notice that was recorded before notices had codes."""


class Notice(str):
    """A sentence for people, with a `code` for programs. The words may change, the code will not.

    It is equal to its text. msgspec does not take subclasses of `str`, so pass it `as_text` to
    write only the text, or `pack` and `unpack` to keep the code as well.
    """

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


if TYPE_CHECKING:
    Notices = tuple[Notice, ...]
    """With this as its type, the type checker refuses a notice that has no code."""
else:
    Notices = tuple[str, ...]  # msgspec reads annotations, and must see plain text there.


def shortened(text: str, width: int) -> str:
    """Cut text in the middle and mark the cut, as the end of a command matters like its start."""
    tail = width // 3
    return text if len(text) <= width else f"{text[: width - tail - 1]}…{text[-tail:]}"


def as_text(value: object) -> str:
    if not isinstance(value, Notice):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return str(value)


def pack(notice: Notice) -> tuple[str, str]:
    text = as_text(notice)
    return notice.code, text


def unpack(_: type, stored: str | list[str]) -> Notice:
    return Notice(UNKNOWN, stored) if isinstance(stored, str) else Notice(*stored)
