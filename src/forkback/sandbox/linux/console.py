"""Reads from, types into and stops one background process."""

import os
import signal
import time

from forkback.errors import ForkbackError, UsageError
from forkback.sandbox.keeper.tasks import descendants, wait_until
from forkback.sandbox.linux.cell import Cell
from forkback.sandbox.linux.rootfs import CONTROL
from forkback.sandbox.output import Output

_TAIL = 1 << 15
_LONGEST_INPUT = 1 << 15
_GRACE = 2.0


class Console:
    def __init__(self, cell: Cell, pid: int) -> None:
        self._cell = cell
        self._table = cell.table
        self._tasks = cell.table.tasks()
        self._pid = pid
        if pid not in self._tasks:
            running = ", ".join(map(str, self._tasks)) or "none"
            raise UsageError(f"No background process has the id {pid}. Running now: {running}.")

    def read(self) -> bytes:
        if self._table.writes_to_file(self._pid):
            with open(self._table.path(self._pid, "fd/1"), "rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL))
                return log.read(_TAIL)
        output = self._cell.pipes.drain()
        pipes = dict.fromkeys((self._pipe("fd/1"), self._pipe("fd/2")))
        return b"".join(output.get(pipe, b"") for pipe in pipes)

    def write(self, text: bytes) -> bytes:
        keys = self._cell.pipes.get(self._pipe("fd/0"))
        if keys is None:
            raise UsageError(f"Process {self._pid} takes no input. Start it on a terminal instead.")
        if len(text) > _LONGEST_INPUT:
            raise UsageError(f"Input is limited to {_LONGEST_INPUT} bytes at a time. Use a file.")
        output = self._cell.pipes.background.get(self._pipe("fd/1"), Output(0, 0))
        before = output.total
        try:
            is_whole = os.write(keys, text) == len(text)
        except BlockingIOError:
            is_whole = False
        if not is_whole:
            raise ForkbackError(f"Process {self._pid} has stopped reading its input.")
        family = descendants(self._tasks, [self._ancestry()[-1]])
        deadline, seen = time.monotonic() + 5, None
        while time.monotonic() < deadline:
            time.sleep(0.03)
            now = (output.total, self._table.activity(family))
            if now == seen and now[1] is not None:
                break
            seen = now
        return output.since(before)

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

    def _pipe(self, stream: str) -> str:
        """The keeper's pipe behind a stream, which for a terminal belongs to an ancestor."""
        targets = (os.fsdecode(self._table.link(pid, stream)) for pid in self._ancestry())
        return next((os.path.basename(each) for each in targets if each.startswith(CONTROL)), "")
