"""Reaches a background process through the pipes of the job that it came from."""

import os
from contextlib import suppress

from forkback.sandbox.daemon.console import BaseConsole, end_of
from forkback.sandbox.output import Output
from forkback.sandbox.portable.running import Running
from forkback.sandbox.portable.shell import Leftover
from forkback.snapshot import files


class Console(BaseConsole):
    def __init__(self, running: Running, pid: int) -> None:
        super().__init__(running.table, pid)
        self._running = running
        self._outward = running.work_dir.paths.outward

    def read(self) -> bytes:
        return self._outward(self._log() or self._leftover().output.since(0))

    def write(self, text: bytes) -> bytes:
        return self._outward(super().write(self._running.work_dir.paths.inward(text)))

    def _terminal(self) -> tuple[int | None, Output]:
        leftover = self._leftover()
        return leftover.keys, leftover.output

    def _leftover(self) -> Leftover:
        """An empty one, if its job's pipes are all closed."""
        for pid in self._ancestry():
            mark = self._running.table.mark_of(pid)
            for leftover in self._running.shell.background:
                if leftover.session == self._tasks[pid].session or leftover.mark == mark:
                    return leftover
        return Leftover("", 0, Output(0, 0))

    def _log(self) -> bytes:
        """The end of the file that it writes to. The daemon is not confined, so no link counts."""
        root = os.fsencode(self._running.work_dir.root)
        if not (path := self._running.table.sight(self._pid).log).startswith(root + b"/"):
            return b""
        with (
            suppress(OSError),
            files.directory(root) as top,
            files.parent_of(top, path.removeprefix(root)) as (parent, name),
            files.opened(name, parent) as log,
        ):
            return end_of(log)
        return b""
