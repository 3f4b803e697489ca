"""Questions to the kernel about whether a file can change without its timestamps moving."""

import ctypes
import fcntl
import signal
from functools import cache

from forkback.sandbox.linux.kernel import checked, libc
from forkback.snapshot import files

_TMPFS = 0x01021994


def is_open_for_writing(parent: int, name: bytes) -> bool:
    """The kernel refuses a read lease on such a file, and on no other.

    Unlike /proc, that covers a mapping, an io_uring and a descriptor in transit, under any name.
    """
    try:
        with files.opened(name, parent) as descriptor:
            # An open during the lease signals its holder, and the default SIGIO would be fatal.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return True
    return False


@cache
def stamps_mapped_writes() -> bool:
    """Whether the cache's filesystem moves an mtime at a mapping's first write. tmpfs may not."""
    statfs = (ctypes.c_long * 32)()
    checked(libc.statfs(b".", statfs), "looking at the cache's filesystem")
    return bool(statfs[0] != _TMPFS)
