"""Writing over a file in place, where a new file under its name would not be the same file.

A rename is atomic and this is not, so whoever rolls it back must recognise a torn file.
"""

import os
import stat
from itertools import zip_longest

from forkback.snapshot import files, xattrs
from forkback.snapshot.tree import Entry
from forkback.store.disk import sync_file
from forkback.store.objects import Objects

_WRITE = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_PACKAGE_FOLDERS = {b"node_modules", b"site-packages"}
"""pnpm and uv link the files in these to a cache that all of the user's projects share."""


def is_needed(path: bytes, status: os.stat_result) -> bool:
    """Whether a new file would lose this one's other names or its owner."""
    if status.st_nlink > 1:
        return bool(status.st_mode & stat.S_IWUSR) and _PACKAGE_FOLDERS.isdisjoint(path.split(b"/"))
    user, groups = os.geteuid(), (os.getegid(), *os.getgroups())
    return user != 0 and not (status.st_uid == user and status.st_gid in groups)


def is_possible(name: bytes, directory: int, status: os.stat_result, new: Entry) -> bool:
    """It is not for a program that is running, and only an owner may change a mode."""
    try:
        os.close(os.open(name, _WRITE, dir_fd=directory))
    except OSError:
        return False
    return new.mode == status.st_mode or os.geteuid() in (0, status.st_uid)


def overwrite(objects: Objects, name: bytes, directory: int, old: Entry, new: Entry) -> None:
    with files.opened(name, directory, _WRITE) as descriptor:
        if new.content != old.content:
            os.ftruncate(descriptor, new.size)  # It comes first, as `is_torn` relies on the size.
            for block in objects.blocks(new.content, new.size):
                files.write_all(descriptor, block)
        if new.xattrs != old.xattrs:
            xattrs.write(descriptor, new.xattrs)
        if new.mode != os.fstat(descriptor).st_mode:
            os.fchmod(descriptor, stat.S_IMODE(new.mode))
        sync_file(descriptor)


def is_torn(objects: Objects, found: Entry, old: Entry, new: Entry) -> bool:
    """Whether a file is what an interrupted `overwrite` leaves: bytes of each version, or zeros."""
    versions = (found, old, new)
    if not all(entry.is_file for entry in versions) or found.size not in (old.size, new.size):
        return False
    if found.content in (old.content, new.content):
        return False
    blocks = (objects.blocks(entry.content, entry.size) for entry in versions)
    return all(
        block in (was, now)
        or all(
            byte in (0, *sources) for byte, *sources in zip_longest(block, was, now, fillvalue=0)
        )
        for block, was, now in zip_longest(*blocks, fillvalue=b"")
    )
