"""Reads single entries from a real directory and writes them to one, never following a symlink."""

import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from hashlib import sha256
from operator import attrgetter

from forkback.snapshot import owners, refusals, xattrs
from forkback.snapshot.tree import Entry
from forkback.store.blocks import BLOCK_SIZE
from forkback.store.objects import Batch, Objects

MAX_DEPTH = 200
"""Directories nested deeper than this are left out, with a notice."""

Fingerprint = tuple[int, int, int, int]
fingerprint: Callable[[os.stat_result], Fingerprint] = attrgetter(
    "st_ino", "st_ctime_ns", "st_mtime_ns", "st_size"
)

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_HOLE = sha256(bytes(BLOCK_SIZE)).digest()
_CAN_CHOWN = os.geteuid() == 0
_OWNER = (os.geteuid(), os.getegid())


def directory(name: bytes | str, parent: int | None = None) -> AbstractContextManager[int]:
    return opened(name, parent, _DIRECTORY)


@contextmanager
def opened(name: bytes | str, parent: int | None = None, flags: int = _READ) -> Iterator[int]:
    descriptor = os.open(name, flags, 0o600, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def created(name: bytes, parent: int, entry: Entry) -> Iterator[int]:
    """A new file, which gets the entry's attributes once the block has filled it."""
    with opened(name, parent, CREATE) as descriptor:
        yield descriptor
        set_attributes(descriptor, entry)


@contextmanager
def directory_below(root: int, path: bytes) -> Iterator[int]:
    first, *rest = [*filter(None, path.split(b"/"))] or [b"."]
    descriptor = os.open(first, _DIRECTORY, dir_fd=root)
    try:
        for name in rest:
            parent, descriptor = descriptor, os.open(name, _DIRECTORY, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def parent_of(root: int, path: bytes) -> Iterator[tuple[int, bytes]]:
    """Open the directory that holds a path below `root`, and yield it with the last name."""
    with directory_below(root, os.path.dirname(path)) as parent:
        yield parent, os.path.basename(path)


def names_in(descriptor: int) -> list[bytes]:
    names = os.listdir(descriptor)  # Encoding them together is quicker, and none holds a slash.
    return os.fsencode("/".join(names)).split(b"/") if names else []


def is_settled(status: os.stat_result) -> bool:
    """Whether another write would change the fingerprint.

    A write in the same clock tick as the last one might not, and some filesystems tick in seconds.
    """
    whole_seconds = status.st_ctime_ns % 10**9 == 0
    return time.time_ns() - status.st_ctime_ns > (2 * 10**9 if whole_seconds else 20 * 10**6)


def entry_from(
    status: os.stat_result, content: bytes = b"", size: int = 0, *, descriptor: int | None = None
) -> Entry:
    """Given the open file or directory, the entry has its extended attributes too."""
    owner = (status.st_uid, status.st_gid)
    found = () if descriptor is None else xattrs.read(descriptor)
    if max(owner) > owners.OFFSET and (value := owners.recorded(status)):
        owner, found = _OWNER, tuple(sorted((dict(found) | {owners.XATTR: value}).items()))
    return Entry(status.st_mode, content, size, status.st_mtime_ns, *owner, xattrs=found)


def directory_entry(descriptor: int, node_id: bytes, status: os.stat_result | None = None) -> Entry:
    """The entry of an open directory, whose children are in that node."""
    return entry_from(status or os.stat(descriptor), node_id, descriptor=descriptor)


def read_entry(batch: Batch, parent: int, name: bytes, status: os.stat_result) -> Entry:
    """Store a file, symlink or special file, and return its entry."""
    if stat.S_ISLNK(status.st_mode):
        return entry_from(status, os.readlink(name, dir_fd=parent))
    if not stat.S_ISREG(status.st_mode):
        return entry_from(status)
    descriptor = os.open(name, _READ, dir_fd=parent)
    try:
        if status.st_size < BLOCK_SIZE:
            data = os.read(descriptor, status.st_size + 1)
            if len(data) == status.st_size:
                return entry_from(status, batch.put(data), len(data), descriptor=descriptor)
            os.lseek(descriptor, 0, os.SEEK_SET)
        return entry_from(status, *batch.put_file(descriptor), descriptor=descriptor)
    finally:
        os.close(descriptor)


def write_entry(
    objects: Objects, parent: int, name: bytes, entry: Entry, data: bytes | None = None
) -> None:
    """Create a file, symlink or special file. The name must not exist yet.

    A file gets `data`, if that is given, in place of its stored content.
    """
    if entry.is_file:
        descriptor = os.open(name, CREATE, 0o600, dir_fd=parent)
        try:
            if data is None:
                write_content(objects, descriptor, entry.content, entry.size)
            else:
                write_all(descriptor, data)
            set_attributes(descriptor, entry)
        finally:
            os.close(descriptor)
        return
    if entry.is_link:
        os.symlink(entry.content, name, dir_fd=parent)
    else:
        if sys.platform == "linux":
            os.mknod(name, entry.mode, dir_fd=parent)
        elif stat.S_ISFIFO(entry.mode):
            os.mkfifo(name, dir_fd=parent)
        else:
            refusals.record("sockets")  # Outside Linux, only `bind` can make a socket's file.
            return
        os.chmod(name, stat.S_IMODE(entry.mode), dir_fd=parent)
    if owner := _subordinate_owner(entry):
        os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)
    elif _CAN_CHOWN:
        with suppress(OSError):
            os.chown(name, entry.uid, entry.gid, dir_fd=parent, follow_symlinks=False)
    os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=parent, follow_symlinks=False)


def write_content(objects: Objects, descriptor: int, content_id: bytes, size: int) -> None:
    for chunk_id in objects.block_ids(content_id, size):
        if chunk_id == _HOLE:
            os.ftruncate(descriptor, os.lseek(descriptor, BLOCK_SIZE, os.SEEK_CUR))
        else:
            write_all(descriptor, objects.get(chunk_id))


def write_all(descriptor: int, data: bytes) -> None:
    while (written := os.write(descriptor, data)) < len(data):
        data = data[written:]


def set_attributes(descriptor: int, entry: Entry) -> None:
    attributes = entry.xattrs
    if owner := _subordinate_owner(entry):
        os.chown(descriptor, *owner)
        attributes = tuple(each for each in attributes if each[0] != owners.XATTR)
    elif owners.are_real() and owners.recorded(os.stat(descriptor)):
        os.chown(descriptor, *_OWNER)
    elif owner := owner_to_give(entry):
        with suppress(OSError):  # The root of a user namespace may not know that owner.
            os.chown(descriptor, *owner)
    for name in xattrs.write(descriptor, attributes):
        refusals.record(repr(name.decode(errors="replace")))
    os.chmod(descriptor, stat.S_IMODE(entry.mode))
    os.utime(descriptor, ns=(entry.mtime, entry.mtime))


def owner_to_give(entry: Entry) -> tuple[int, int] | None:
    """An entry's owner, if a new file would not have it and this process may give it."""
    return (entry.uid, entry.gid) if _CAN_CHOWN and (entry.uid, entry.gid) != _OWNER else None


def _subordinate_owner(entry: Entry) -> tuple[int, int] | None:
    return owners.to_give(dict(entry.xattrs).get(owners.XATTR)) if entry.xattrs else None


def remove(name: bytes | str, parent: int | None = None) -> None:
    """Remove a file or a whole directory, if it is there, whatever its modes."""
    with suppress(FileNotFoundError):
        mode = os.lstat(name, dir_fd=parent).st_mode
        if not stat.S_ISDIR(mode):
            os.unlink(name, dir_fd=parent)
            return
        if ~mode & stat.S_IRWXU:
            os.chmod(name, stat.S_IRWXU, dir_fd=parent, follow_symlinks=False)
        with directory(name, parent) as descriptor:
            for child in os.listdir(descriptor):
                remove(child, descriptor)
        os.rmdir(name, dir_fd=parent)
