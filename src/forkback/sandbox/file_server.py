"""Answers one call on a sandbox's files, in a process that is confined as its commands are.

So the kernel itself decides what a file tool may read and write, exactly as it does for the shell.
A call and its reply are each a list of byte strings, and a failure is an exit with the errno.

This module also runs in a vendor's machine, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from forkback.sandbox import copying

LARGEST_FILE = 32 << 20
_LENGTH = struct.Struct("!I")
_SAFELY = os.O_NONBLOCK | os.O_NOCTTY
"""Opening a pipe or a terminal with these neither waits nor has any effect."""


def pack(fields: Iterable[bytes]) -> bytes:
    return b"".join(part for field in fields for part in (_LENGTH.pack(len(field)), field))


def unpack(data: bytes) -> list[bytes]:
    fields, position = [], 0
    while (start := position + _LENGTH.size) <= len(data):
        position = start + _LENGTH.unpack_from(data, position)[0]
        fields.append(data[start:position])
    return fields


def serve(source: int, sink: int) -> int:
    """Read a call from one descriptor, write the reply to another, and give the exit status."""
    try:
        with open(source, "rb", closefd=False) as call:
            verb, *arguments = unpack(call.read())
        reply = pack(VERBS[verb](*arguments))
        with open(sink, "wb", closefd=False) as file:
            file.write(reply)
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def read(path: bytes) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | _SAFELY)
    try:
        size = _regular_size(descriptor)
        # The files of /proc claim to be empty, so the size is only a first guess.
        data = os.read(descriptor, size + 1) if size <= LARGEST_FILE else b""
        while len(data) <= LARGEST_FILE >= size and (more := os.read(descriptor, 1 << 16)):
            data += more
    finally:
        os.close(descriptor)
    check_size(max(size, len(data)))
    return data


def check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise os_error(errno.EFBIG)


def os_error(code: int) -> OSError:
    """The error that a real filesystem would raise, such as FileNotFoundError for ENOENT."""
    too_large = f"Over the file tools' limit of {LARGEST_FILE >> 20} MB"
    return OSError(code, too_large if code == errno.EFBIG else os.strerror(code))


def walk(top: bytes, leads_to_file: Callable[[bytes], bool] = os.path.isfile) -> Iterator[bytes]:
    """The files below a directory, by relative paths. A file itself gives one empty path.

    It leaves out `.git`, the kernel's directories, and directories that are reached by a symlink.
    """
    if not stat.S_ISDIR(os.stat(top).st_mode):
        yield b""
        return
    pending = [b""]
    while pending:
        prefix = pending.pop()
        with suppress(OSError), os.scandir(os.path.join(top, prefix)) as children:
            for child in children:
                if child.is_dir(follow_symlinks=False):
                    if child.name != b".git" and child.path not in (b"/proc", b"/sys"):
                        pending.append(prefix + child.name + b"/")
                elif child.is_file(follow_symlinks=False) or leads_to_file(child.path):
                    yield prefix + child.name


def _read(path: bytes) -> list[bytes]:
    return [read(path)]


def _read_piece(path: bytes, start: bytes) -> list[bytes]:
    """The file's size, and then its content from `start`."""
    descriptor = os.open(path, os.O_RDONLY | _SAFELY)
    try:
        size = _regular_size(descriptor)
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(int(start))
            return [b"%d" % size, file.read(copying.PIECE)]
    finally:
        os.close(descriptor)


def _write(path: bytes, data: bytes) -> list[bytes]:
    """It writes in place, as a shell's `>` does, so the file keeps its links and attributes."""
    with suppress(FileExistsError):  # A file in the way shows below, as "Not a directory".
        os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | _SAFELY, 0o666)
    except OSError as error:
        raise os_error(errno.EINVAL) if error.errno == errno.ENXIO else error from None
    try:
        with open(descriptor, "wb") as file:
            _regular_size(descriptor)
            file.write(data)
            file.truncate()
    except OSError as error:  # The kernel says "too large" when the branch's disk limit is met.
        raise os_error(errno.EDQUOT) if error.errno == errno.EFBIG else error from None
    return []


def _delete(path: bytes) -> list[bytes]:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        raise os_error(errno.EISDIR)
    os.unlink(path)
    return []


def _entries(path: bytes) -> Iterator[bytes]:
    """Each name, and then its size, which is empty for a directory."""
    for name in os.listdir(path):
        size = b"0"
        with suppress(OSError):
            (size,) = _stat(os.path.join(path, name))
        yield from (name, size)


def _stat(path: bytes) -> list[bytes]:
    """Its size, which is empty for a directory."""
    status = os.stat(path)
    return [b"" if stat.S_ISDIR(status.st_mode) else b"%d" % status.st_size]


def _real_path(top: bytes, path: bytes) -> list[bytes]:
    """A path below `top` is given relative to it, as a driver may keep `top` somewhere else."""
    inside = os.path.join(os.path.realpath(top), b"")
    return [os.path.join(os.path.realpath(os.path.join(top, path)), b"").removeprefix(inside)]


def _search(top: bytes, hints: bytes, *names: bytes) -> Iterator[bytes]:
    """The name and content of each file with a hint in it, and last how many names it got through.

    It stops early once the reply is as large as the largest file.
    """
    wanted, total, seen = unpack(hints), 0, 0
    while seen < len(names) and total < LARGEST_FILE:
        name = names[seen]
        seen += 1
        with suppress(OSError):
            data = read(os.path.join(top, name) if name else top)
            if any(hint in data for hint in wanted):
                total += len(data)
                yield from (name, data)
    yield b"%d" % seen


def _regular_size(descriptor: int) -> int:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise os_error(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL)
    return status.st_size


VERBS: dict[bytes, Callable[..., Iterable[bytes]]] = {
    b"read": _read,
    b"read_piece": _read_piece,
    b"write": _write,
    b"delete": _delete,
    b"entries": _entries,
    b"stat": _stat,
    b"real_path": _real_path,
    b"walk": walk,
    b"search": _search,
    b"survey": copying.survey,
    b"fetch": copying.fetch,
    b"place": copying.place,
}
