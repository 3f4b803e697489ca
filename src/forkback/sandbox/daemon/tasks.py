"""Live processes, as a daemon sees them."""

import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from forkback.sandbox.child import TypedLines

_LISTENING = b"0A"
_TICKS_TO_LAUNCH = 3
"""A fork that has used this much processor time is at work, and not on its way to a program."""
_MOST_LAUNCHES, _LAUNCH_PATIENCE = 16, 2.0


class Task(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int
    group: int
    ticks: int
    """The processor time that it and its ended children have used."""
    is_copy: bool
    """It was forked and has run no program since, so its arguments are its parent's."""


class BaseTable(ABC):
    """The processes of one sandbox."""

    def __init__(self) -> None:
        self.jobs: set[Callable[[dict[int, Task]], list[int]]] = set()
        """A function for each running job, which finds the job's processes among tasks."""
        self.typed: dict[int, TypedLines] = {}
        """What has been typed into each process that holds a terminal."""

    def foreground(self, tasks: dict[int, Task]) -> set[int]:
        """The processes of running jobs. They end with their job, so no snapshot holds them."""
        return {pid for find in list(self.jobs) for pid in find(tasks)}

    def background(self, tasks: dict[int, Task]) -> dict[int, Task]:
        foreground = self.foreground(tasks)
        return {pid: task for pid, task in tasks.items() if pid not in foreground}

    @abstractmethod
    def tasks(self) -> dict[int, Task]:
        """The live processes, parents before their children."""

    @abstractmethod
    def is_suspended(self, task: Task) -> bool:
        """Whether a process was stopped as by Ctrl-Z, and not just frozen for a capture."""

    @abstractmethod
    def path(self, pid: int, name: str) -> str:
        """Where the daemon finds one of a process's files of /proc, on a system that has that."""

    @abstractmethod
    def ports(self) -> set[int]:
        """The TCP ports on which they listen."""

    @abstractmethod
    def send(self, pids: Iterable[int], number: int) -> None: ...

    @abstractmethod
    def activity(self, pids: Iterable[int]) -> object:
        """A value that differs once any of these has run, or None if one is running now."""

    def listens(self, pid: int) -> bool:
        """Whether a process listens on a TCP port. Without /proc, none is found to."""
        if sys.platform != "linux":
            return False
        sockets = set()
        with suppress(OSError):
            for entry in os.scandir(self.path(pid, "fd")):
                # The kernel is slow to list its sockets, so that waits until one is of this kind.
                with suppress(OSError):
                    if os.getxattr(entry, "system.sockprotoname").startswith(b"TCP"):
                        sockets.add(entry.stat().st_ino)
            for name in ("net/tcp", "net/tcp6") if sockets else ():
                with open(self.path(pid, name), "rb") as listing:
                    rows = map(bytes.split, listing)
                    if any(row[3] == _LISTENING and int(row[9]) in sockets for row in rows):
                        return True
        return False

    def wait_for_quiet(self, span: float, patience: float, root: int = 0) -> object:
        """Wait until no process has run for a span of time, or none from `root` down.

        Return their activity, or None if they did not fall quiet in time.
        """
        deadline, before = time.monotonic() + patience, None
        while True:
            tasks = self.tasks()
            now = self.activity(descendants(tasks, [root]) if root else tasks)
            if now is not None and now == before:
                return now
            if time.monotonic() > deadline:
                return None
            before = now
            time.sleep(span)

    def wait_for_starved_forks(self) -> None:
        """Wait for the forks that a busy machine has given no time to become their programs.

        A restart could not run those. Only the first few count, as a build forks without end.
        """
        starved: set[int] = set()
        others: set[int] = set()

        def have_had_time() -> bool:
            tasks = self.tasks()
            young = (t.pid for t in tasks.values() if t.is_copy and t.ticks < _TICKS_TO_LAUNCH)
            now = {pid for pid in young if pid not in others and self.activity([pid]) is None}
            others.update(tasks.keys() - now)
            starved.update(now)
            return not now or len(starved) > _MOST_LAUNCHES

        wait_until(have_had_time, _LAUNCH_PATIENCE)

    def kill(self, choose: Callable[[dict[int, Task]], Collection[int]]) -> None:
        """Kill the chosen processes, and choose again until none is left, as they may fork."""

        def none_left() -> bool:
            self.send(chosen := choose(self.tasks()), signal.SIGKILL)
            return not chosen

        wait_until(none_left, 5.0)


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
