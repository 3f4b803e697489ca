"""Reaches a background process through the named pipes of its container."""

import os

from forkback.sandbox.daemon.console import BaseConsole, end_of
from forkback.sandbox.daemon.sighting import log_of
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
                return end_of(log.fileno())
        output = self._container.pipes.drain()
        pipes = dict.fromkeys((self._pipe("fd/1"), self._pipe("fd/2")))
        return b"".join(output.get(pipe, b"") for pipe in pipes)

    def _terminal(self) -> tuple[int | None, Output]:
        pipes = self._container.pipes
        return pipes.get(self._pipe("fd/0")), pipes.background.get(self._pipe("fd/1"), Output(0, 0))

    def _pipe(self, stream: str) -> str:
        """The daemon's pipe behind a stream, which for a terminal belongs to an ancestor."""
        targets = (os.fsdecode(self._table.link(pid, stream)) for pid in self._ancestry())
        return next((os.path.basename(each) for each in targets if each.startswith(CONTROL)), "")
