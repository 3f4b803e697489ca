"""Asks the kernel whether any process has a file open for writing."""

import fcntl
import signal
import sys

from forkback.snapshot import files


def has_writer(name: bytes, parent: int | None = None) -> bool | None:
    """Linux refuses a read lease on such a file, and on no other. None if no lease can be had.

    Unlike /proc, that covers containers, mappings, io_uring and descriptors in transit.
    """
    if sys.platform != "linux":
        return None
    try:
        with files.opened(name, parent) as descriptor:
            # An open during the lease signals its holder, and the default SIGIO would be fatal.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
