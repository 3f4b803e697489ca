"""Which lines a patch touches, and where two patches of one base touch the same."""

import os
import re
from collections.abc import Iterator
from itertools import groupby, product
from typing import NamedTuple

_SECTION = re.compile(rb"^diff --git (.*)\n", re.MULTILINE)
_HUNK = re.compile(rb"^@@ -(\d+),(\d+) .*\n", re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{3})")


class Place(NamedTuple):
    """The lines `start:stop` of a file, as it is in the base."""

    path: str
    start: int
    stop: int

    def __str__(self) -> str:
        last = f"-{self.stop}" if self.stop > self.start + 1 else ""
        return f"{os.fsencode(self.path).decode(errors='replace')}:{self.start + 1}{last}"


def edits(patch: bytes) -> dict[Place, bytes]:
    """Each place that a patch from `Repo.diff` changes, with how it does."""
    found: dict[Place, bytes] = {}
    _, *pieces = _SECTION.split(patch)
    for names, body in zip(pieces[::2], pieces[1::2], strict=True):
        quoted = names[: len(names) // 2].strip(b'"').removeprefix(b"a/")
        path = os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), quoted))
        header, *hunks = _HUNK.split(body)
        if b"\nGIT binary patch\n" in header:
            found[Place(path, 0, 0)] = header
        for first, count, lines in zip(hunks[::3], hunks[1::3], hunks[2::3], strict=True):
            found.update(_runs(path, int(first) - bool(int(count)), lines))
    return found


def _runs(path: str, at: int, hunk: bytes) -> Iterator[tuple[Place, bytes]]:
    marked = hunk.replace(b"\n\\ No newline", b"\\ No newline").split(b"\n")[:-1]
    for is_context, group in groupby(marked, lambda line: line[:1] == b" "):
        lines = list(group)
        stop = at + sum(line[:1] in b" -" for line in lines)
        if not is_context:
            yield Place(path, at, stop), b"\n".join(lines)
        at = stop


def overlaps(ours: bytes, theirs: bytes) -> set[Place]:
    """Where two patches differ on the same or adjacent lines, which is what a merge refuses."""
    files: dict[str, tuple[list[Place], list[Place]]] = {}
    sides = edits(ours), edits(theirs)
    for number, side in enumerate(sides):
        for place, change in side.items():
            if sides[1 - number].get(place) != change:
                files.setdefault(place.path, ([], []))[number].append(place)
    return {
        Place(path, min(one.start, other.start), max(one.stop, other.stop))
        for path, places in files.items()
        for one, other in product(*places)
        if one.start <= other.stop and other.start <= one.stop
    }
