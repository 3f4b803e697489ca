"""Copies a file or a tree in pieces, between two ends that each answer three verbs.

One end is the host and the other is a sandbox's file server, so the sandbox needs no `tar`.

This module also runs in a vendor's machine, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

PIECE = 16 << 20
_MOST_PIECES = 2048
_DIRECTORY = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY

End = Callable[..., Sequence[bytes]]
"""Takes a verb and its arguments. The end itself knows the path at the top of its tree."""


class _Piece(NamedTuple):
    """A directory, a link, or a stretch of a regular file."""

    name: bytes
    """The path below the top, which itself has an empty name."""
    mode: int
    mtime: int
    size: int
    start: int = 0

    @classmethod
    def parse(cls, text: bytes) -> _Piece:
        mode, mtime, size, start, name = text.split(b" ", 4)
        if name and not {b"", b".", b".."}.isdisjoint(name.split(b"/")):
            raise OSError(errno.EINVAL, "A name leads out of the tree", name)
        return cls(name, int(mode), int(mtime), int(size), int(start))

    def __bytes__(self) -> bytes:
        return b"%d %d %d %d %s" % (self.mode, self.mtime, self.size, self.start, self.name)

    @property
    def length(self) -> int:
        return min(self.size - self.start, PIECE)


def copy(source: End, target: End, *, follow: bool) -> list[bytes]:
    """Return the names of what was left out, as it is no directory, link or regular file.

    Without `follow`, nothing is written through a link below the target's top.
    """
    draft, pieces, left_out = b".forkback-" + os.urandom(6).hex().encode(), [], []
    for entry in map(_Piece.parse, source(b"survey")):
        if stat.S_IFMT(entry.mode) in (stat.S_IFDIR, stat.S_IFLNK, stat.S_IFREG):
            pieces += [entry._replace(start=at) for at in range(0, entry.size or 1, PIECE)]
        elif entry.name:
            left_out.append(entry.name)
        else:
            raise OSError(errno.EINVAL, "Only a file or a directory can be copied")
    for batch in _batches(pieces):
        target(b"place", b"1" * follow, draft, *batch, *source(b"fetch", *batch))
    return left_out


def _batches(pieces: list[_Piece]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for piece in pieces:
        if size + piece.length > PIECE or len(batch) == _MOST_PIECES:
            yield batch
            batch, size = [], 0
        batch.append(bytes(piece))
        size += piece.length
    yield batch


def survey(top: bytes) -> Iterator[bytes]:
    """All that is at and below `top`, each directory before its contents."""
    pending = [b""]
    while pending:
        name = pending.pop()
        status = os.lstat(_below(top, name)) if name else os.stat(top)
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        yield bytes(_Piece(name, status.st_mode, status.st_mtime_ns, size))
        if stat.S_ISDIR(status.st_mode):
            pending += (os.path.join(name, child) for child in os.listdir(_below(top, name)))


def fetch(top: bytes, *pieces: bytes) -> Iterator[bytes]:
    """The content of each piece, which for a link is its target."""
    for piece in map(_Piece.parse, pieces):
        path = _below(top, piece.name)
        if stat.S_ISREG(piece.mode):
            # Should it have been swapped for a pipe meanwhile, opening it must not wait.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                file.seek(piece.start)
                yield file.read(piece.length)
        else:
            yield os.readlink(path) if stat.S_ISLNK(piece.mode) else b""


def place(top: bytes, follow: bytes, draft: bytes, *fields: bytes) -> list[bytes]:
    """Write pieces, which are followed in `fields` by their contents.

    A file grows under the name `draft`, so that it replaces another only once it is whole.
    """
    count, flags = len(fields) // 2, _DIRECTORY | (0 if follow else os.O_NOFOLLOW)
    for number in range(count):
        piece = _Piece.parse(fields[number])
        if stat.S_ISDIR(piece.mode) and not piece.name:
            os.makedirs(top, exist_ok=True)
            continue
        root, name = (top, piece.name) if piece.name else os.path.split(top)
        if not piece.name:
            os.makedirs(root, exist_ok=True)
        *folders, name = name.split(b"/")
        with ExitStack() as stack:
            parent = os.open(root, _DIRECTORY)
            stack.callback(os.close, parent)
            for folder in folders:
                parent = os.open(folder, flags, dir_fd=parent)
                stack.callback(os.close, parent)
            if stat.S_ISDIR(piece.mode):
                with suppress(FileExistsError):
                    os.mkdir(name, piece.mode & 0o777 | 0o700, dir_fd=parent)
                os.close(os.open(name, flags, dir_fd=parent))  # This refuses a file in its way.
            else:
                _write(parent, name, draft, piece, fields[count + number])
    return []


def _write(parent: int, name: bytes, draft: bytes, piece: _Piece, data: bytes) -> None:
    is_last = piece.start + PIECE >= piece.size
    try:
        if stat.S_ISLNK(piece.mode):
            os.symlink(data, draft, dir_fd=parent)
        else:
            opening = os.O_APPEND if piece.start else os.O_CREAT | os.O_EXCL
            descriptor = os.open(draft, os.O_WRONLY | os.O_NOFOLLOW | opening, 0o600, dir_fd=parent)
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                if is_last:
                    os.fchmod(descriptor, piece.mode & 0o777)
                    os.utime(descriptor, ns=(piece.mtime, piece.mtime))
        if is_last:
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=parent)
        raise


def _below(top: bytes, name: bytes) -> bytes:
    return os.path.join(top, name) if name else top
