"""Makes a process hold its terminal by the terminal's own name. This runs in init.

CRIU refuses a descriptor for /dev/tty unless the same process holds the terminal's other end.
Interactive shells, pagers and ssh open /dev/tty. A descriptor for /dev/pts/N behaves the same.
"""

import fcntl
import os

from forkback.sandbox.linux.checkpoints import tracee

_OPEN, _CLOSE, _FCNTL, _DUP3 = 2, 3, 72, 292


def reopen(pid: int, descriptors: list[int]) -> None:
    """Where this fails, the descriptors stay as they are, and CRIU says why it cannot dump them."""
    with open(f"/proc/{pid}/stat", "rb") as status:
        terminal = int(status.read().rpartition(b")")[2].split()[4])
    if not terminal or not tracee.IS_SUPPORTED:
        return
    name = b"/dev/pts/%d\0" % os.minor(terminal)
    with tracee.attached(pid) as process, process.on_stack(name) as path:
        for descriptor in descriptors:
            flags = process.call(_FCNTL, descriptor, fcntl.F_GETFL)
            closes_on_exec = process.call(_FCNTL, descriptor, fcntl.F_GETFD) & fcntl.FD_CLOEXEC
            if (opened := process.call(_OPEN, path, flags | os.O_NOCTTY)) >= 0:
                process.call(_DUP3, opened, descriptor, os.O_CLOEXEC if closes_on_exec else 0)
                process.call(_CLOSE, opened)
