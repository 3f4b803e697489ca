"""How a job is waited for and reported, whichever way its shell was started."""

import os
import select
import sys
import time
from collections.abc import Callable, Iterable

from forkback.sandbox.daemon.request import Caller
from forkback.sandbox.output import Output
from forkback.sandbox.protocol import INTERRUPTED_STATUS, TIMEOUT_STATUS, Completed, Job

SHELL = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
INTERRUPTED, KILLED = INTERRUPTED_STATUS, 137
READ_SIZE = 1 << 16
KEPT_OUTPUT = 1 << 15
"""How much of a background process's latest output can be read."""

_ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
TERMINAL = tuple(map(os.fsencode, (os.path.realpath(sys.executable), "-ISc", _ON_A_TERMINAL)))
"""The start of the arguments of a process that holds a terminal for its child."""

_READS_TO_EMPTY = 17
"""A pipe can be made to hold 1 MB. One more read learns whether it still has a writer."""

Receive = Callable[[int], bool]
"""Reads a pipe once, and says whether anything still writes to it."""


def on_a_terminal(line: bytes) -> list[bytes]:
    """Its output is read as text and not drawn, so programs are asked not to move the cursor."""
    plain = b"stty rows 50 cols 200 2>/dev/null; export TERM=dumb PYTHON_BASIC_REPL=1"
    return [*TERMINAL, SHELL, b"-c", plain + b'; exec "$0" -c "$1"', SHELL, line]


def output_for(job: Job) -> Output:
    return Output(job.output_limit // 2, job.output_limit - job.output_limit // 2)


def read_until_end(
    job: Job, caller: Caller, readers: Iterable[int], receive: Receive, status_pipe: int
) -> int | None:
    """Give `status_pipe` or the caller's interrupt once it is readable, or None for a timeout."""
    poller = select.poll()
    for descriptor in (*readers, status_pipe, caller.interrupt):
        if descriptor is not None:
            poller.register(descriptor, select.POLLIN)
    deadline = None if job.timeout is None else time.monotonic() + job.timeout
    while deadline is None or (left := deadline - time.monotonic()) > 0:
        for descriptor, _ in poller.poll(None if deadline is None else min(left, 3600) * 1000):
            if descriptor in (status_pipe, caller.interrupt):
                return descriptor
            if not receive(descriptor):
                poller.unregister(descriptor)
    return None


def read_rest(reader: int, receive: Receive) -> bool:
    """Empty a pipe after its job, and say whether a background process still holds it."""
    return all(receive(reader) for _ in range(_READS_TO_EMPTY))


def completed(job: Job, status: int | None, output: Output) -> Completed:
    """No status means a timeout."""
    if status is None:
        notice = f"The command timed out after {job.timeout:g} s, and was ended."
        return Completed(TIMEOUT_STATUS, bytes(output), True, output.cut, (notice,))
    return Completed(status, bytes(output), cut=output.cut)
