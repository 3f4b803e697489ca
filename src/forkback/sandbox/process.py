"""A command that has been started, and the one way in which it is run to its end.

This module also runs in a vendor's machine, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Literal, NamedTuple, Protocol

from forkback.notices import Notice, Notices
from forkback.sandbox.output import Output

OUTPUT_LIMIT = 1 << 20
TIMEOUT_STATUS = 124
NOT_STARTED_STATUS = 125
INTERRUPTED_STATUS = 130
KILLED_STATUS = 137

Stream = Literal["stdout", "stderr"]
OnOutput = Callable[[Stream, bytes], None]


class Size(NamedTuple):
    """The size of a terminal."""

    rows: int
    columns: int


class Chunk(NamedTuple):
    """A piece of a command's output."""

    stream: Stream
    data: bytes


class Exit(NamedTuple):
    """The last thing that is read from a command."""

    status: int
    notices: Notices = ()
    skipped: int = 0
    """How many bytes in the middle of its output the driver did not pass on."""


class Process(Protocol):
    """One thread reads from it and closes it. Any thread may call its other methods."""

    def read(self, timeout: float | None = None) -> Chunk | Exit | None:
        """Wait for its next output or its exit. None means that the time ran out first."""

    def write(self, data: bytes) -> None:
        """Send input to an interactive command. Empty data ends its input."""

    def resize(self, size: Size) -> None:
        """Change the size of its terminal, if it has one."""

    def signal(self, number: int) -> None:
        """Send a signal to its process group."""

    def kill(self) -> None:
        """End it and all that it started. Its exit can then be read."""

    def close(self) -> None:
        """Let go of it, and kill it if it has not exited. What it left running lives on."""


class Completed(NamedTuple):
    exit_code: int
    output: bytes
    """Both streams, in the order they were read."""
    timed_out: bool = False
    cut: int = 0
    """How many bytes of output were left out."""
    notices: Notices = ()
    streams: tuple[bytes, bytes] | None = None
    """Its standard output and its standard error, if they were kept apart."""

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


class Supervisor:
    """Runs commands to their end, with a timeout and a bound on their output.

    Every driver and the host's shell use it, so a timeout or an interrupt reads the same on all.
    """

    def __init__(self) -> None:
        self._runs: set[_Run] = set()

    def run(
        self,
        spawn: Callable[[], Process],
        timeout: float | None = None,
        output_limit: int = OUTPUT_LIMIT,
        on_output: OnOutput | None = None,
    ) -> Completed:
        """The timeout counts from when the command starts, not while its sandbox comes up."""
        run, output = _Run(), Output.within(output_limit)
        self._runs.add(run)
        try:
            with closing(spawn()) as process:
                run.attach(process)
                ended, timed_out = _read_to_end(process, timeout, output, on_output)
        finally:
            self._runs.discard(run)
        output.total += ended.skipped
        status, notices = ended.status, ended.notices
        if timed_out:
            status = TIMEOUT_STATUS
            text = f"The command timed out after {timeout:g} s, and was ended."
            notices = (Notice("timed-out", text), *notices)
        elif run.is_interrupted and status == KILLED_STATUS:
            status = INTERRUPTED_STATUS
        return Completed(status, bytes(output), timed_out, output.cut, notices)

    def interrupt(self) -> None:
        """From any thread, end the commands that are running or about to start."""
        for run in list(self._runs):
            run.interrupt()


class _Run:
    """Remembers an interrupt that arrives while the command is still being started."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Process | None = None
        self.is_interrupted = False

    def attach(self, process: Process) -> None:
        with self._lock:
            self._process = process
            if self.is_interrupted:
                process.kill()

    def interrupt(self) -> None:
        with self._lock:
            self.is_interrupted = True
            if self._process:
                self._process.kill()


def _read_to_end(
    process: Process, timeout: float | None, output: Output, on_output: OnOutput | None
) -> tuple[Exit, bool]:
    """Return the command's exit, and whether it was killed for running out of time."""
    deadline = None if timeout is None else time.monotonic() + timeout
    timed_out = False
    while True:
        left = None if deadline is None else deadline - time.monotonic()
        if left is not None and left <= 0:
            process.kill()
            deadline, left, timed_out = None, None, True
        event = process.read(left)
        if isinstance(event, Exit):
            return event, timed_out
        if event:
            output.add(event.data)
            if on_output:
                on_output(*event)
