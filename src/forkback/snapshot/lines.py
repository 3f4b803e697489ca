"""Comparing and merging texts by line, in time close to their length."""

import codecs
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import NamedTuple

Lines = list[bytes]
Settle = Callable[[Lines, Lines], Lines]
"""Takes our lines and theirs where they conflict, and gives the lines to put there."""
_Pairs = list[tuple[int, int]]

_EFFORT_PER_LINE = 50
_BOM = codecs.BOM_UTF8
_UTF16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class Edit(NamedTuple):
    """`old[start:stop]` became `new[new_start:new_stop]`."""

    start: int
    stop: int
    new_start: int
    new_stop: int


def split(text: bytes) -> Lines:
    """Only a line feed ends a line, as in Git, and it stays on the line."""
    return BytesIO(text).readlines()


def is_binary(data: bytes) -> bool:
    return b"\0" in data


def endings(text: bytes) -> str:
    """The kinds of line ending that a text has, such as "LF" or "CRLF and LF"."""
    pairs = text.count(b"\r\n")
    counts = {"CRLF": pairs, "LF": text.count(b"\n") - pairs, "CR": text.count(b"\r") - pairs}
    return " and ".join(name for name, number in counts.items() if number)


def invisible_changes(old: bytes, new: bytes) -> list[str]:
    """A sentence for each kind of change that makes lines differ although they look the same."""
    if old == new or is_binary(old) or is_binary(new):
        return []
    found = []
    before, after = endings(old), endings(new)
    if before and after and before != after:
        found.append(f"Its line endings went from {before} to {after}.")
    if old.startswith(_BOM) != new.startswith(_BOM):
        found.append(f"It {'gained' if new.startswith(_BOM) else 'lost'} a byte order mark.")
    old, new = old.removeprefix(_BOM), new.removeprefix(_BOM)
    if found and old.splitlines() == new.splitlines():
        found.append("The lines are otherwise the same.")
    elif old.split() == new.split():
        found.append("The rest is white space." if found else "Only white space changed.")
    return found


def edits(old: Lines, new: Lines) -> list[Edit]:
    """What turns `old` into `new`, in order, with unchanged lines between any two."""
    found = []
    pending = [Edit(0, len(old), 0, len(new))]
    effort = _EFFORT_PER_LINE * (len(old) + len(new))
    while pending:
        region = start, stop, new_start, new_stop = _trim(old, new, pending.pop())
        effort -= stop - start + new_stop - new_start
        pairs = _common(old[start:stop], new[new_start:new_stop]) if effort > 0 else []
        if not pairs and (start < stop or new_start < new_stop):
            found.append(region)
        elif pairs:
            i, j = start, new_start
            for x, y in [*((start + x, new_start + y) for x, y in pairs), (stop, new_stop)]:
                if i < x or j < y:
                    pending.append(Edit(i, x, j, y))
                i, j = x + 1, y + 1
    return _slide_down(old, new, sorted(found))


def merge(base: bytes, ours: bytes, theirs: bytes, settle: Settle | None = None) -> bytes | None:
    """Both sides' edits in one text, or None if one is binary or a conflict is not settled.

    Edits conflict if they touch the same or adjacent lines.
    """
    if encoding := _UTF16.get(base[:2]):
        return _merge_encoded(encoding, (base, ours, theirs), settle)
    if any(map(is_binary, (base, ours, theirs))):
        return None
    old, sides = split(base), (split(ours), split(theirs))
    merged: Lines = []
    done = 0
    for start, stop, touching in _clusters(edits(old, sides[0]), edits(old, sides[1])):
        versions = [
            side[own[0].new_start - (own[0].start - start) : own[-1].new_stop + stop - own[-1].stop]
            for side, own in zip(sides, touching, strict=True)
            if own
        ]
        if versions[0] != versions[-1]:
            if settle is None:
                return None
            versions = [settle(*versions)]
        merged += old[done:start] + versions[0]
        done = stop
    return b"".join(merged + old[done:])


def marked(our_name: bytes, their_name: bytes, ours: Lines, theirs: Lines) -> Lines:
    """Both versions between Git's conflict markers, with the lines that they share outside."""
    start, our_stop, _, their_stop = _trim(ours, theirs, Edit(0, len(ours), 0, len(theirs)))
    ending = b"\r\n" if any(line.endswith(b"\r\n") for line in ours + theirs) else b"\n"
    block = [
        *(b"<<<<<<< " + our_name, *ours[start:our_stop], b"======="),
        *(*theirs[start:their_stop], b">>>>>>> " + their_name),
    ]
    whole = [line if line.endswith(b"\n") else line + ending for line in block]
    return ours[:start] + whole + ours[our_stop:]


def _merge_encoded(
    encoding: str, versions: tuple[bytes, ...], settle: Settle | None
) -> bytes | None:
    try:
        base, ours, theirs = (version.decode(encoding).encode() for version in versions)
    except UnicodeDecodeError:
        return None
    merged = merge(base, ours, theirs, settle)
    return None if merged is None else merged.decode().encode(encoding)


def _clusters(*sides: list[Edit]) -> Iterator[tuple[int, int, list[list[Edit]]]]:
    """Each run of base lines that edits touch without a break, with each side's edits in it."""
    pending = sorted(((edit, n) for n, side in enumerate(sides) for edit in side), reverse=True)
    while pending:
        start = stop = pending[-1][0].start
        touching: list[list[Edit]] = [[] for _ in sides]
        while pending and pending[-1][0].start <= stop:
            edit, side = pending.pop()
            touching[side].append(edit)
            stop = max(stop, edit.stop)
        yield start, stop, touching


def _trim(old: Lines, new: Lines, region: Edit) -> Edit:
    start, stop, new_start, new_stop = region
    while start < stop and new_start < new_stop and old[start] == new[new_start]:
        start, new_start = start + 1, new_start + 1
    while start < stop and new_start < new_stop and old[stop - 1] == new[new_stop - 1]:
        stop, new_stop = stop - 1, new_stop - 1
    return Edit(start, stop, new_start, new_stop)


def _common(old: Lines, new: Lines) -> _Pairs:
    """Some places, in order, where the two have the same line."""
    in_old, in_new = Counter(old), Counter(new)
    if in_old.keys().isdisjoint(in_new):
        return []
    unique = {line: j for j, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    if unique:
        return _longest_rise([(i, unique[line]) for i, line in enumerate(old) if line in unique])
    return _myers(old, new)


def _longest_rise(pairs: _Pairs) -> _Pairs:
    """The most pairs that are in order on both sides, by patience sorting."""
    piles: list[int] = []
    before: dict[int, int] = {}
    for _, j in pairs:
        pile = bisect_left(piles, j)
        piles[pile : pile + 1] = [j]
        before[j] = piles[pile - 1] if pile else -1
    kept, j = set(), piles[-1]
    while j >= 0:
        kept.add(j)
        j = before[j]
    return [pair for pair in pairs if pair[1] in kept]


def _myers(old: Lines, new: Lines) -> _Pairs:
    """A longest common subsequence, or none if that takes too long to find."""
    effort = 10_000 + _EFFORT_PER_LINE * (len(old) + len(new))
    reach = {1: 0}  # How far into `old` the best path on each diagonal has come.
    moves: list[dict[int, tuple[int, int, int]]] = []
    while effort > 0:
        distance = len(moves)
        moves.append({})
        for k in range(-distance, distance + 1, 2):
            inserts = k == -distance or (k != distance and reach[k - 1] < reach[k + 1])
            start = x = reach[k + 1] if inserts else reach[k - 1] + 1
            while x < len(old) and x - k < len(new) and old[x] == new[x - k]:
                x += 1
            reach[k] = x
            moves[-1][k] = (start, x, k + 1 if inserts else k - 1)
            effort -= 1 + x - start
            if x >= len(old) and x - k >= len(new):
                return _retrace(moves, k)
    return []


def _retrace(moves: list[dict[int, tuple[int, int, int]]], diagonal: int) -> _Pairs:
    pairs: _Pairs = []
    for move in reversed(moves):
        start, stop, came_from = move[diagonal]
        pairs += ((x, x - diagonal) for x in reversed(range(start, stop)))
        diagonal = came_from
    return pairs[::-1]


def _slide_down(old: Lines, new: Lines, found: list[Edit]) -> list[Edit]:
    """Put each insertion or deletion as late as it can go, so that equal ones are seen as equal."""
    slid: list[Edit] = []
    for start, stop, new_start, new_stop in reversed(found):
        limit = slid[-1].start if slid else len(old)
        while stop < limit and (
            (start == stop and new[new_start] == new[new_stop])
            or (new_start == new_stop and old[start] == old[stop])
        ):
            start, stop, new_start, new_stop = start + 1, stop + 1, new_start + 1, new_stop + 1
        if slid and stop == limit:
            _, stop, _, new_stop = slid.pop()
        slid.append(Edit(start, stop, new_start, new_stop))
    return slid[::-1]
