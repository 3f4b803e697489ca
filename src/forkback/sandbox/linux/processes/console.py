"""Reaches a background process through the named pipes of its container."""

import os
import time

from forkback.sandbox.child import KEPT_OUTPUT
from forkback.sandbox.daemon.console import BaseConsole
from forkback.sandbox.daemon.sighting import log_of
from forkback.sandbox.daemon.tasks import descendants
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.mounts.rootfs import CONTROL
from forkback.sandbox.linux.processes.table import ProcessTable
from forkback.sandbox.output import Output


class Console(BaseConsole):
    _table: ProcessTable

    def __init__(self, container: Container, pid: int) -> None:
        super().__init__(container.table, pid)
        self._container = container

    def read(self) -> bytes:
        if log_of(self._table.path(self._pid, "")):
            with open(self._table.path(self._pid, "fd/1"), "rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - KEPT_OUTPUT))
                return log.read(KEPT_OUTPUT)
        output = self._container.pipes.drain()
        pipes = dict.fromkeys((self._pipe("fd/1"), self._pipe("fd/2")))
        return b"".join(output.get(pipe, b"") for pipe in pipes)

    def write(self, text: bytes) -> bytes:
        output = self._container.pipes.background.get(self._pipe("fd/1"), Output(0, 0))
        before = output.total
        self._type(self._container.pipes.get(self._pipe("fd/0")), text)
        family = descendants(self._tasks, [self._ancestry()[-1]])
        deadline, seen = time.monotonic() + 5, None
        while time.monotonic() < deadline:
            time.sleep(0.03)
            now = (output.total, self._table.activity(family))
            if now == seen and now[1] is not None:
                break
            seen = now
        return output.since(before)

    def _pipe(self, stream: str) -> str:
        """The daemon's pipe behind a stream, which for a terminal belongs to an ancestor."""
        targets = (os.fsdecode(self._table.link(pid, stream)) for pid in self._ancestry())
        return next((os.path.basename(each) for each in targets if each.startswith(CONTROL)), "")
