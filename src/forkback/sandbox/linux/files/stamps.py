"""Marks on the linked files of a layer, by which a capture recognises their copy-ups.

A copy must be told from a new file under the same name, and overlayfs records no origin for a file
with several names. So such a file gets the `noatime` inode flag, which a copy-up keeps and `cp -a`
does not, and an access time that says which file it is. Snapshots keep neither.
"""

import fcntl
import os
import struct
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256

from forkback.snapshot import files
from forkback.snapshot.tree import Entry

LATEST = 10**18
"""A stamp's time is below this many nanoseconds, so it lies before September 2001."""

_FLAGS = struct.Struct("i")
_GET_FLAGS, _SET_FLAGS, _NO_ATIME = 0x80086601, 0x40086602, 0x80


def time_of(entry: Entry) -> int:
    identity = entry.hard_link + entry.content + b"%d" % entry.mtime
    return int.from_bytes(sha256(identity).digest()) % LATEST


def put(parent: int, name: bytes, entry: Entry) -> None:
    if entry.is_file and are_supported():
        with files.opened(name, parent) as file:
            _set_flags(file, _flags(file) | _NO_ATIME)
            os.utime(file, ns=(time_of(entry), entry.mtime))


def read(root: int, path: bytes) -> int | None:
    """The access time of a stamped file, which a program may have set since."""
    with suppress(OSError), files.opened(path, root) as file:
        if _flags(file) & _NO_ATIME:
            return os.stat(file).st_atime_ns
    return None


def remove(parent: int, name: bytes) -> None:
    if are_supported():
        with files.opened(name, parent) as file:
            if (flags := _flags(file)) & _NO_ATIME:
                _set_flags(file, flags & ~_NO_ATIME)


@cache
def are_supported() -> bool:
    """The cache's filesystem may lack the flag, or give it to every new file."""
    with suppress(OSError), tempfile.TemporaryFile(dir=".") as probe:
        flags = _flags(probe.fileno())
        _set_flags(probe.fileno(), flags | _NO_ATIME)
        return not flags & _NO_ATIME
    return False


def _flags(descriptor: int) -> int:
    return int(_FLAGS.unpack(fcntl.ioctl(descriptor, _GET_FLAGS, bytes(_FLAGS.size)))[0])


def _set_flags(descriptor: int, flags: int) -> None:
    fcntl.ioctl(descriptor, _SET_FLAGS, _FLAGS.pack(flags))
