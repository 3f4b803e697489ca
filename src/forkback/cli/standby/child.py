"""The fork of a standby that runs one caller's command."""

import fcntl
import io
import marshal
import os
import signal
import socket
import sys
import time
from typing import TextIO

from forkback.cli.standby.caller import MOST_DESCRIPTORS, peer_of, signal_on_input
from forkback.cli.standby.likeness import KEY, inheritance, terminal_session
from forkback.cli.standby.loaded import Loaded


class Child:
    def __init__(self, connection: socket.socket, inherited: list[object], loaded: Loaded) -> None:
        self._connection = connection
        self._inherited = inherited
        self._loaded = loaded
        self._descriptors: list[int] = []

    def take_callers_place(self) -> None:
        """Or exit, if the caller must run the command itself."""
        header, received, _, _ = socket.recv_fds(self._connection, 4, MOST_DESCRIPTORS)
        with self._connection.makefile("rb") as stream:
            request = stream.read(int.from_bytes(header))
        if inheritance(caller := peer_of(self._connection)) != self._inherited:
            os._exit(0)
        key, sys.argv, variables, self._descriptors = marshal.loads(request)
        if key != os.environb[KEY]:
            os._exit(0)
        if not self._loaded.suits(variables):
            self._connection.sendall(bytes(4))
            os._exit(0)
        os.environ.clear()
        os.environ.update(variables)
        time.tzset()
        os.fchdir(received[0])
        os.close(received[0])
        self._take_descriptors(received[1:])
        sys.stdin = sys.__stdin__ = _reopened(sys.stdin, "r")  # type: ignore[misc]
        sys.stdout = sys.__stdout__ = _reopened(sys.stdout, "w")  # type: ignore[misc]
        sys.stderr = sys.__stderr__ = _reopened(sys.stderr, "w")  # type: ignore[misc]
        # In the caller's job, the terminal's keys and job control reach this process directly.
        os.setpgid(0, os.getpgid(caller) if terminal_session("self") else 0)
        signal_on_input(self._connection, signal.SIGKILL)  # So it never outlives the caller.
        self._connection.sendall(os.getpid().to_bytes(4))

    def report(self, status: int) -> None:
        """Nobody waits while this process's memory is freed, not even a reader of its output."""
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in self._descriptors:
            os.dup2(nothing, number)
        self._connection.sendall(bytes([status]))

    def _take_descriptors(self, received: list[int]) -> None:
        """Give each the number that it has in the caller."""
        above = max(self._descriptors) + 1
        ours, *theirs = (_moved(each, above) for each in (self._connection.detach(), *received))
        self._connection = socket.socket(fileno=ours)
        for descriptor, number in zip(theirs, self._descriptors, strict=True):
            os.dup2(descriptor, number)
            os.close(descriptor)


def _moved(descriptor: int, lowest: int) -> int:
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
    os.close(descriptor)
    return moved


def _reopened(old: TextIO, mode: str) -> io.TextIOWrapper:
    """A stream finds out once, as it is opened, whether it is a terminal and whether it seeks."""
    assert isinstance(old, io.TextIOWrapper)
    number, is_unbuffered = old.fileno(), old.write_through
    buffering = 0 if is_unbuffered and mode == "w" else -1
    return io.TextIOWrapper(
        open(number, f"{mode}b", buffering, closefd=False),
        old.encoding,
        old.errors,
        newline="\n",
        line_buffering=not is_unbuffered and (number == 2 or os.isatty(number)),
        write_through=is_unbuffered,
    )
