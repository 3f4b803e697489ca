"""Collects what a filesystem refused to hold while a tree was written to it, for a notice."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from forkback.notices import Notice

_collected: ContextVar[set[str]] = ContextVar("refusals")


@contextmanager
def collecting(refused: set[str]) -> Iterator[None]:
    token = _collected.set(refused)
    try:
        yield
    finally:
        _collected.reset(token)


def record(what: str) -> None:
    """`what` is the name of an attribute, or a kind of file in the plural."""
    _collected.get(set()).add(what)


def take_notices(refused: set[str]) -> tuple[Notice, ...]:
    """Describe what was collected, and empty the set so that the user is told once."""
    if not refused:
        return ()
    shown = ", ".join(sorted(refused)[:5]) + (" and more" if len(refused) > 5 else "")
    refused.clear()
    text = (
        f"Some files in this sandbox lack what its filesystem or its user cannot set: {shown}. "
        "Earlier steps still hold that, but a file that is changed here is recorded without it."
    )
    return (Notice("metadata-not-restored", text),)
