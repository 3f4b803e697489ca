"""Live processes, as a keeper sees them."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Task(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int
    ticks: int
    """The processor time that it and its ended children have used."""
    is_copy: bool
    """It was forked and has run no program since, so its arguments are its parent's."""


def wait_until(condition: Callable[[], object], patience: float) -> bool:
    deadline, pause = time.monotonic() + patience, 0.0001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.01)
    return True


def descendants(tasks: dict[int, Task], roots: Iterable[int]) -> list[int]:
    """The roots and all below them, parents first."""
    children: dict[int, list[int]] = {}
    for task in tasks.values():
        children.setdefault(task.parent, []).append(task.pid)
    found = dict.fromkeys(pid for pid in roots if pid in tasks)
    pending = list(found)
    for pid in pending:
        pending += (child for child in children.get(pid, ()) if child not in found)
    return pending
