"""The pipes and files in a sandbox's control directory.

The pipes have names so that CRIU can reopen them. The daemon reads those that background processes
still hold, so that such a process never blocks on its output.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from forkback.sandbox.child import KEPT_OUTPUT
from forkback.sandbox.linux.reactor import Reactor
from forkback.sandbox.output import Output
from forkback.snapshot.files import CREATE, write_all


class Pipes:
    def __init__(self, control: int, reactor: Reactor) -> None:
        self._control = control
        self._reactor = reactor
        self._open: dict[str, int] = {}
        self.background: dict[str, Output] = {}
        """The latest output on each pipe that outlived its command."""

    def make(self, name: str, mode: int = os.O_RDONLY) -> int:
        os.mkfifo(name, dir_fd=self._control)
        self._open[name] = descriptor = os.open(name, mode | os.O_NONBLOCK, dir_fd=self._control)
        os.chmod(descriptor, 0o666)  # A program may change its user and then open /dev/stderr.
        return descriptor

    def put_file(self, name: str, data: bytes, mode: int = 0o644) -> None:
        descriptor = os.open(name, CREATE, mode, dir_fd=self._control)
        try:
            write_all(descriptor, data)
        finally:
            os.close(descriptor)

    @contextmanager
    def file(self, name: str, data: bytes) -> Iterator[None]:
        """A file that lasts as long as the block."""
        try:
            self.put_file(name, data)
            yield
        finally:
            os.unlink(name, dir_fd=self._control)

    def get(self, name: str) -> int | None:
        return self._open.get(name)

    def names(self) -> list[str]:
        return list(self._open)

    def keep_reading(self, name: str, so_far: bytes = b"") -> None:
        self.background[name] = Output(0, KEPT_OUTPUT)
        self.background[name].add(so_far)
        self._reactor.watch(self._open[name], partial(self._read, name))

    def drain(self) -> dict[str, bytes]:
        """Empty the background pipes, and give the latest output on each."""
        with self._reactor.lock:
            for name in list(self.background):
                self._read(name)
            return {name: output.since(0) for name, output in self.background.items()}

    def remove(self, name: str) -> None:
        with self._reactor.lock:
            if (descriptor := self._open.pop(name, None)) is not None:
                self.background.pop(name, None)
                self._reactor.forget(descriptor)
                os.close(descriptor)
                os.unlink(name, dir_fd=self._control)

    def close(self) -> None:
        for name in self.names():
            self.remove(name)

    def _read(self, name: str) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._open[name], 1 << 20):
                self.background[name].add(data)
            else:
                self.remove(name)
                self.remove(name.removesuffix(".out") + ".keys")
