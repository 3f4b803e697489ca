"""Reads from, types into and stops one background process."""

import os
import signal
from abc import ABC, abstractmethod
from contextlib import suppress

from forkback.errors import ForkbackError, UsageError
from forkback.sandbox.child import KEPT_OUTPUT, TypedLines, is_canonical
from forkback.sandbox.daemon.tasks import BaseTable, descendants, wait_until
from forkback.sandbox.output import Output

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

    def write(self, text: bytes) -> bytes:
        """Type into its terminal, and return what it prints until it falls quiet."""
        keys, output = self._terminal()
        if keys is None:
            raise UsageError(f"Process {self._pid} takes no input. Start it on a terminal instead.")
        if len(text) > _LONGEST_INPUT:
            raise UsageError(f"Input is limited to {_LONGEST_INPUT} bytes at a time. Use a file.")
        holder, before = self._ancestry()[-1], output.total
        text = self._table.typed.setdefault(holder, TypedLines()).split(text, self._is_canonical)
        with suppress(BlockingIOError, BrokenPipeError):
            if os.write(keys, text) == len(text):
                self._table.wait_for_quiet(0.03, 5.0, root=holder)
                return output.since(before)
        raise ForkbackError(f"Process {self._pid} has stopped reading its input.")

    def stop(self) -> None:
        doomed = set(descendants(self._tasks, [self._pid]))
        for number in (signal.SIGTERM, signal.SIGCONT):
            self._table.send(doomed, number)
        wait_until(lambda: not doomed & self._table.tasks().keys(), _GRACE)
        self._table.kill(lambda tasks: descendants(tasks, doomed))

    def _is_canonical(self) -> bool:
        """The terminal is the input of the processes below the one that holds it."""
        for pid in descendants(self._tasks, self._ancestry()[-1:])[1:]:
            with suppress(OSError):
                if os.readlink(device := self._table.path(pid, "fd/0")).startswith("/dev/pts/"):
                    with open(os.open(device, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)) as file:
                        return is_canonical(file.fileno())
        raise UsageError(f"The terminal of process {self._pid} may cut so long a line. Use a file.")

    def _ancestry(self) -> list[int]:
        pids = [self._pid]
        while self._tasks[pids[-1]].parent in self._tasks:
            pids.append(self._tasks[pids[-1]].parent)
        return pids

    @abstractmethod
    def _terminal(self) -> tuple[int | None, Output]:
        """The descriptor that leads into its terminal, if it has one, and what it has printed."""


def end_of(log: int) -> bytes:
    return os.pread(log, KEPT_OUTPUT, max(0, os.stat(log).st_size - KEPT_OUTPUT))
