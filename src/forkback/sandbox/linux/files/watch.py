"""Narrows down which paths of an upper directory to look at, while its overlay stays mounted.

inotify does not report every write, so the watcher relies on it only for what must come first:

- Making, moving or removing a name, copying a file up, and changing attributes all happen in the
  upper directory, so each of its directories is watched.
- Writing needs an open file, so the same directories of the overlay are watched for opens. The
  reader asks to `revisit` a file for as long as anything holds it open for writing.
- A file can be opened through a new link in a directory that has no watch yet, so each file is
  watched too, for a change in its link count.

Whatever has no watch, because of the user's limit on them, is polled with `lstat`.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import ClassVar

from forkback.sandbox.libc import libc
from forkback.snapshot import files
from forkback.snapshot.tree import join

Dirty = dict[bytes, "Dirty | None"]
"""The names to look at in a directory, each with those below it, or None for all of them."""

_MODIFY, _ATTRIB, _CLOSE_WRITE, _OPEN = 0x2, 0x4, 0x8, 0x20
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _DONT_FOLLOW, _IS_DIRECTORY = 0x4000, 0x8000, 0x2000000, 0x40000000
_NAME_EVENTS = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_UPPER_EVENTS = _NAME_EVENTS | _ATTRIB
# Before Linux 6.5, only the overlay reports these, and its upper directory does not.
_OVERLAY_EVENTS = _OPEN | _MODIFY | _CLOSE_WRITE
_HEADER = struct.Struct("iIII")


class Watcher:
    """Paths are relative to the upper directory. Watch each one before looking at it."""

    _all: ClassVar[set["Watcher"]] = set()

    def __init__(self, upper: bytes, merged: bytes) -> None:
        self._upper = upper
        self._merged = merged
        self._descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._paths: dict[int, bytes] = {}
        self._polled: dict[bytes, files.Fingerprint | None] = {b"": None}
        """Each path is dirty unless it still has this fingerprint. The root is, at first."""
        self._allowance = 0
        """How many watches it may have before it stops adding them for files."""
        self._all.add(self)

    def watch_directory(self, path: bytes) -> None:
        places = ((self._upper, _UPPER_EVENTS), (self._merged, _OVERLAY_EVENTS))
        if not all(self._add(root, path, events) for root, events in places):
            self.revisit(path)

    def watch_file(self, path: bytes, status: os.stat_result) -> None:
        """A file with several names is polled, since events name only one of them."""
        may_watch = status.st_nlink == 1 and len(self._paths) < self._allowance
        is_watched = may_watch and self._add(self._upper, path, _ATTRIB)
        if not (is_watched and self._fingerprint(path) == files.fingerprint(status)):
            self._polled[path] = files.fingerprint(status) if files.is_settled(status) else None

    @property
    def count(self) -> int:
        """How many of the user's inotify watches it takes up."""
        return len(self._paths)

    def revisit(self, path: bytes) -> None:
        """Have the next `changes` name a path, whatever happens to it."""
        self._polled[path] = None

    def changes(self) -> Dirty | None:
        """What may have changed since the last call, or None if anything may have."""
        others = sum(watcher.count for watcher in list(self._all) if watcher is not self)
        self._allowance = _watch_budget() - others
        dirty: Dirty = {}
        is_complete = b"" not in self._polled
        for watch, mask, name in self._events():
            if mask & _OVERFLOW:
                is_complete = False
            elif mask & _IGNORED:
                self._paths.pop(watch, None)
            elif watch in self._paths and mask != _OPEN | _IS_DIRECTORY:
                path = join(self._paths[watch], name) if name else self._paths[watch]
                _mark(dirty, path, with_contents=bool(mask & _NAME_EVENTS))
        for path, known in list(self._polled.items()):
            if not (is_complete and known and known == self._fingerprint(path)):
                del self._polled[path]
                _mark(dirty, path, with_contents=True)
        return dirty if is_complete else None

    def close(self) -> None:
        self._all.discard(self)
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _add(self, root: bytes, path: bytes, events: int) -> bool:
        watch = libc.inotify_add_watch(self._descriptor, root + b"/" + path, events | _DONT_FOLLOW)
        if watch >= 0:
            self._paths[watch] = path
        return bool(watch >= 0)

    def _fingerprint(self, path: bytes) -> files.Fingerprint | None:
        try:
            return files.fingerprint(os.lstat(self._upper + b"/" + path))
        except OSError:
            return None

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        with suppress(BlockingIOError):
            while self._descriptor >= 0:
                events, offset = os.read(self._descriptor, 1 << 16), 0
                while offset < len(events):
                    watch, mask, _, length = _HEADER.unpack_from(events, offset)
                    offset += _HEADER.size + length
                    yield watch, mask, events[offset - length : offset].rstrip(b"\0")


def _mark(dirty: Dirty, path: bytes, *, with_contents: bool) -> None:
    if not path:
        return
    *directories, name = path.split(b"/")
    for directory in directories:
        below = dirty.setdefault(directory, {})
        if below is None:
            return
        dirty = below
    dirty[name] = None if with_contents else dirty.get(name, {})


@cache
def _watch_budget() -> int:
    """The user's editor and the branches' dev servers share the limit, so most of it is left."""
    with suppress(OSError), open("/proc/sys/fs/inotify/max_user_watches") as limit:
        return int(limit.read()) // 4
    return 0
