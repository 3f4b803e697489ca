"""Reads from, types into and stops one background process."""

import os
import signal
import time
from contextlib import suppress

from forkback.errors import ForkbackError, UsageError
from forkback.sandbox.keeper.tasks import descendants, wait_until
from forkback.sandbox.portable.running import Running
from forkback.sandbox.portable.shell import KEPT_OUTPUT, Streams
from forkback.snapshot import files

_LONGEST_INPUT = 1 << 15
_GRACE = 2.0


class Console:
    def __init__(self, running: Running, pid: int) -> None:
        self._running = running
        self._table = running.table
        self._outward = running.place.paths.outward
        self._tasks = running.table.tasks()
        self._pid = pid
        if pid not in self._tasks:
            listed = ", ".join(map(str, self._tasks)) or "none"
            raise UsageError(f"No background process has the id {pid}. Running now: {listed}.")

    def read(self) -> bytes:
        streams = self._streams()
        return self._outward(self._log() or (streams.output.since(0) if streams else b""))

    def write(self, text: bytes) -> bytes:
        if not (streams := self._streams()) or streams.keys is None:
            raise UsageError(f"Process {self._pid} takes no input. Start it on a terminal instead.")
        if len(text) > _LONGEST_INPUT:
            raise UsageError(f"Input is limited to {_LONGEST_INPUT} bytes at a time. Use a file.")
        before, written = streams.output.total, 0
        with suppress(BlockingIOError, BrokenPipeError):
            written = os.write(streams.keys, self._running.place.paths.inward(text))
        if text and not written:
            raise ForkbackError(f"Process {self._pid} has stopped reading its input.")
        self._running.wait_for_quiet(0.03, 5.0)
        time.sleep(0.005)  # For the thread that reads its output.
        return self._outward(streams.output.since(before))

    def stop(self) -> None:
        doomed = set(descendants(self._tasks, [self._pid]))
        for number in (signal.SIGTERM, signal.SIGCONT):
            self._table.send(doomed, number)
        wait_until(lambda: not doomed & self._table.tasks().keys(), _GRACE)
        self._table.kill(lambda tasks: descendants(tasks, doomed))

    def _streams(self) -> Streams | None:
        pid = self._pid
        while task := self._tasks.get(pid):
            mark = self._table.mark_of(pid)
            for streams in self._running.shell.background:
                if streams.session == task.session or streams.mark == mark:
                    return streams
            pid = task.parent
        return None

    def _log(self) -> bytes:
        """The end of the file that it writes to. The keeper is not confined, so no link counts."""
        root = os.fsencode(self._running.place.root)
        if not (path := self._table.sight(self._pid).log).startswith(root + b"/"):
            return b""
        folder, name = os.path.split(path.removeprefix(root))
        with (
            suppress(OSError),
            files.directory(root) as top,
            files.directory_below(top, folder) as parent,
            files.opened(name, parent) as log,
        ):
            return os.pread(log, KEPT_OUTPUT, max(0, os.stat(log).st_size - KEPT_OUTPUT))
        return b""
