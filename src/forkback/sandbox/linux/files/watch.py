"""Learns from inotify which paths changed, for an overlay that live processes keep mounted."""

import os
import struct
from contextlib import suppress

from forkback.sandbox.linux.kernel import libc
from forkback.snapshot.tree import join

Dirty = dict[bytes, "Dirty | None"]
"""The names to look at in a directory, each with those below it, or None for all of them."""

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED = 0x4000, 0x8000
_ONLY_DIRECTORY, _DONT_FOLLOW = 0x1000000, 0x2000000
_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_HEADER = struct.Struct("iIII")


class Watcher:
    """Where inotify falls short, by a limit or an overflow, it asks for everything to be read."""

    def __init__(self) -> None:
        self._descriptor: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._paths: dict[int, bytes] = {}
        self._complete = self._descriptor >= 0

    def add(self, location: bytes, path: bytes) -> None:
        if self._complete:
            flags = _EVENTS | _ONLY_DIRECTORY | _DONT_FOLLOW
            watch = libc.inotify_add_watch(self._descriptor, location, flags)
            self._paths[watch] = path
            self._complete = watch >= 0

    def changes(self) -> Dirty | None:
        if not self._complete:
            return None
        dirty: Dirty = {}
        overflowed = not self._paths
        with suppress(BlockingIOError):
            while True:
                events, offset = os.read(self._descriptor, 1 << 16), 0
                while offset < len(events):
                    watch, mask, _, length = _HEADER.unpack_from(events, offset)
                    offset += _HEADER.size + length
                    if mask & _OVERFLOW:
                        overflowed = True
                    elif mask & _IGNORED:
                        self._paths.pop(watch, None)
                    elif name := events[offset - length : offset].rstrip(b"\0"):
                        self.mark(dirty, join(self._paths[watch], name))
        return None if overflowed else dirty

    @staticmethod
    def mark(dirty: Dirty, path: bytes) -> None:
        *directories, name = path.split(b"/")
        for directory in directories:
            below = dirty.setdefault(directory, {})
            if below is None:
                return
            dirty = below
        dirty[name] = None

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
