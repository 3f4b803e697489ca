"""Drawing steps as a graph, with one lane for each line of work."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_Lanes = list[str | None]
"""The id of the step that each lane leads down to, or None where it is free."""


def draw(nodes: Iterable[tuple[str, Sequence[str], _Item]]) -> Iterator[tuple[str, _Item | None]]:
    """Takes each id with its parents, newest first. Gives rows, with an item where one stands."""
    lanes: _Lanes = []
    for node, parents, item in nodes:
        arriving = [lane for lane, awaited in enumerate(lanes) if awaited == node]
        own = arriving[0] if arriving else _free(lanes, 0)
        if len(arriving) > 1:
            yield _junction(lanes, own, arriving[1:], "┴╯"), None
        for lane in arriving[1:]:
            lanes[lane] = None
        while lanes[-1] is None and len(lanes) > own + 1:
            lanes.pop()
        marks = ("●" if lane == own else "│" if to else " " for lane, to in enumerate(lanes))
        yield " ".join(marks), item
        lanes[own] = parents[0] if parents else None
        for parent in parents[1:]:
            lane = _free(lanes, own + 1)
            lanes[lane] = parent
            yield _junction(lanes, own, [lane], "┬╮"), None


def _free(lanes: _Lanes, first: int) -> int:
    if None not in lanes[first:]:
        lanes.append(None)
    return lanes.index(None, first)


def _junction(lanes: _Lanes, own: int, joined: list[int], shapes: str) -> str:
    cells = []
    for lane, awaited in enumerate(lanes):
        if lane == own:
            cells.append("├─")
        elif lane == joined[-1]:
            cells.append(shapes[1] + " ")
        elif lane in joined:
            cells.append(shapes[0] + "─")
        elif own < lane < joined[-1]:
            cells.append("│─" if awaited else "──")
        else:
            cells.append("│ " if awaited else "  ")
    return "".join(cells).rstrip()
