"""What operations tell their caller, when they work and when they fail."""

import errno
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from forkback.errors import ConflictError, ForkbackError
from forkback.notices import Notice, Notices
from forkback.snapshot.merge import Merge
from forkback.snapshot.resolution import Resolution
from forkback.snapshot.tree import Entry

_LISTED = 5
_NO_ROOM = "Nothing recorded is lost. Free some space, or run `forkback gc`, and try again."
_REMEDIES = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: "Raise the limit on file size (`ulimit -f`), and try again.",
    errno.EMFILE: "Raise the limit on open files (`ulimit -n`), and try again.",
    errno.EACCES: "Check its owner and permissions, and try again.",
    errno.EROFS: "Make that filesystem writable, and try again.",
}


class Checkup(Struct, frozen=True):
    summary: str
    problems: tuple[str, ...]
    """Empty when the store is sound."""


class Report(Struct, frozen=True):
    """What an operation did."""

    summary: str
    paths: tuple[str, ...] = ()
    """The workspace files that it changed, in a branch or on the host."""
    notices: Notices = ()
    """What it skipped, set aside or could not take back."""


class Proposal(Struct, frozen=True):
    """What an operation is about to write: two trees, or as much of them as differs."""

    before: Entry
    after: Entry
    notices: Notices = ()


Review = Callable[[Proposal], None]
"""An operation calls it under its locks, just before it writes. It may raise, to stop that."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def decoded(paths: Sequence[bytes]) -> tuple[str, ...]:
    return tuple(map(os.fsdecode, paths))


def readable(path: str | bytes) -> str:
    """A path as text that can be stored and printed, whatever bytes it holds."""
    return os.fsencode(path).decode(errors="backslashreplace")


def listed(paths: Sequence[str | bytes]) -> str:
    more = f" and {len(paths) - _LISTED:,} more" if len(paths) > _LISTED else ""
    return ", ".join(map(readable, paths[:_LISTED])) + more


def overruled(winner: str, paths: Sequence[bytes]) -> Notices:
    if not paths:
        return ()
    text = f"Both sides changed the mode or an attribute of these, and {winner} keeps its own: "
    return (Notice("attributes-not-merged", f"{text}{listed(sorted(set(paths)))}."),)


def settled(resolution: Resolution | None, merge: Merge) -> Iterator[Notice]:
    if resolution is None:
        return
    if resolution.choice == "markers":
        if merge.settled_lines:
            text = f"Edit these to resolve their conflict markers: {listed(merge.settled_lines)}."
            yield Notice("conflicts-marked", text)
        if merge.settled_whole:
            yield Notice(
                "conflicts-not-marked",
                f"These conflict and cannot hold markers: {listed(merge.settled_whole)}. Each is "
                f"as {resolution.ours} had it, or if that had none, as {resolution.theirs} has it.",
            )
    elif paths := sorted(merge.settled_lines + merge.settled_whole):
        winner = resolution.ours if resolution.choice == "ours" else resolution.theirs
        yield Notice("conflicts-settled", f"Settled in favour of {winner}: {listed(paths)}.")


def choices(ours: str, theirs: str, tried: Resolution | None) -> str:
    """The remedy for a conflict between two sides' files."""
    if tried:
        return (
            f"--{tried.choice} cannot settle these, as a database takes no markers and a directory "
            "is never replaced with its files in it. Move one side's away, or use --ours."
        )
    return (
        "Make the two sides agree on those lines, or try again with one of these:\n"
        "  --markers  writes both versions between conflict markers, for you to edit\n"
        f"  --ours     settles each conflict in favour of {ours}\n"
        f"  --theirs   settles each conflict in favour of {theirs}"
    )


def conflict(
    sides: str, paths: Sequence[bytes], remedy: str, *, databases: Collection[bytes] = ()
) -> ConflictError:
    if whole := [path for path in paths if path in databases]:
        advice = (
            f"A database ({listed(whole)}) moves whole, with its side files, so only one side may "
            "change it: put the other side's back as it was, or choose with --ours or --theirs."
        )
        remedy = advice if len(whole) == len(paths) else f"{remedy}\n{advice}"
    rows = "".join(f"\n  {readable(path)}" for path in sorted(paths))
    message = f"Nothing was changed, because {sides} conflict in:{rows}\n{remedy}"
    return ConflictError(message, decoded(sorted(paths)))


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure of the system into an error with a remedy. It serves as a decorator too."""
    try:
        yield
    except OSError as error:
        named = isinstance(error.filename, str | bytes)
        where = f": {readable(error.filename)}" if named else ""
        remedy = _REMEDIES.get(error.errno or 0, "`forkback doctor` may show why.")
        raise ForkbackError(f"{error.strerror or error}{where}. {remedy}") from error
