"""Gives a restored process back the file locks that CRIU drops. This runs in init.

CRIU takes a POSIX lock, then closes the descriptor through which it mapped the same file, and that
releases the lock. SQLite in WAL mode depends on such locks. Only their owner can take them, so the
stopped process is made to call `fcntl`.
"""

import fcntl
import os
import struct

from forkback.sandbox.linux.checkpoints import tracee

Lock = tuple[int, bool, int, int]
"""A descriptor, whether the lock is for writing, its start, and its length or 0 for no end."""

_FCNTL = 72


def take_locks(pid: int, locks: list[Lock]) -> None:
    if not tracee.IS_SUPPORTED:
        return  # The caller finds the locks missing, and restarts the processes instead.
    with tracee.attached(pid) as process:
        for descriptor, writes, start, length in locks:
            kind = fcntl.F_WRLCK if writes else fcntl.F_RDLCK
            with process.on_stack(struct.pack("hhqqq", kind, os.SEEK_SET, start, length, 0)) as at:
                process.call(_FCNTL, descriptor, fcntl.F_SETLK, at)
