"""Reads from, types into and stops one background process."""

import os
import signal
from abc import ABC, abstractmethod
from contextlib import suppress

from forkback.errors import ForkbackError, UsageError
from forkback.sandbox.daemon.tasks import BaseTable, descendants, wait_until

_LONGEST_INPUT = 1 << 15
_GRACE = 2.0


class BaseConsole(ABC):
    def __init__(self, table: BaseTable, pid: int) -> None:
        self._table = table
        self._tasks = table.tasks()
        self._pid = pid
        if pid not in self._tasks:
            running = ", ".join(map(str, self._tasks)) or "none"
            raise UsageError(f"No background process has the id {pid}. Running now: {running}.")

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def write(self, text: bytes) -> bytes: ...

    def stop(self) -> None:
        doomed = set(descendants(self._tasks, [self._pid]))
        for number in (signal.SIGTERM, signal.SIGCONT):
            self._table.send(doomed, number)
        wait_until(lambda: not doomed & self._table.tasks().keys(), _GRACE)
        self._table.kill(lambda tasks: descendants(tasks, doomed))

    def _ancestry(self) -> list[int]:
        pids = [self._pid]
        while self._tasks[pids[-1]].parent in self._tasks:
            pids.append(self._tasks[pids[-1]].parent)
        return pids

    def _type(self, keys: int | None, text: bytes) -> None:
        """`keys` is the way into its terminal, if it has one."""
        if keys is None:
            raise UsageError(f"Process {self._pid} takes no input. Start it on a terminal instead.")
        if len(text) > _LONGEST_INPUT:
            raise UsageError(f"Input is limited to {_LONGEST_INPUT} bytes at a time. Use a file.")
        with suppress(BlockingIOError, BrokenPipeError):
            if os.write(keys, text) == len(text):
                return
        raise ForkbackError(f"Process {self._pid} has stopped reading its input.")
