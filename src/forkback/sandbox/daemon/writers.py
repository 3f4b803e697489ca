"""The files that live processes hold for writing, whose timestamps may miss a write.

A write through a mapping moves the timestamps only if it is the first to its page. A long or an
asynchronous write moves them when it starts, and its data lands later.
"""

import ctypes
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from forkback.notices import Notice
from forkback.sandbox.libc import libc
from forkback.snapshot import files
from forkback.snapshot.lease import has_writer
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.tree import Entry, Trees

_LONGEST_WRITE_NS = 10**9
_WORTH_FLUSHING = 1 << 20
_EXT4, _XFS, _BTRFS, _TMPFS = 0xEF53, 0x58465342, 0x9123683E, 0x01021994
_DELETED = b" (deleted)"
_SHARED_MAPPING = re.compile(rb"\n(\w++)-(\w++) ...s \w+ \S+ (\d+) +(/.*)")
"""It begins with a newline, as searching for that is many times quicker than trying `^`."""
_REDIS = (b"redis-server", b"valkey-server", b"keydb-server")
_SHARED_MEMORY = (b"/dev/zero ", b"/memfd:", b"/SYSV", b"/[aio]", b"/anon_hugepage")


class _Held(NamedTuple):
    pid: int
    path: bytes
    """As the process sees it."""
    inode: int


class Writers:
    """What some processes held at one moment. Make it just before their files are read."""

    def __init__(self, pids: Iterable[int] = (), proc: str = "/proc") -> None:
        self.pids = list(pids)
        self._proc = proc
        self._seen_at = time.time_ns()
        self._mapped = [held for pid in self.pids for held in self._mappings(pid)]
        self._mapped_paths = {held.path for held in self._mapped}
        self._maps_a_lost_name = any(path.endswith(_DELETED) for path in self._mapped_paths)

    def paths(self) -> set[tuple[int, bytes]]:
        """Each process, with each path that it has mapped or open for writing."""
        return {(held.pid, held.path) for held in (*self._mapped, *self._opened)}

    def in_use(self) -> set[bytes]:
        """The files that they hold for writing, and those that a Redis among them saves to."""
        dumps = (path for pid in self.pids for path in self._redis_dumps(pid))
        return {*(path for _, path in self.paths()), *dumps}

    def may_map(self, path: bytes, status: os.stat_result) -> bool:
        """Whether a file may be mapped, under this name or under another that it has or had."""
        has_other_names = bool(self._mapped) and status.st_nlink > 1
        return path in self._mapped_paths or has_other_names or self._maps_a_lost_name

    def may_be_writing(self, status: os.stat_result) -> bool:
        """Whether the last write to a file that one of them holds may not have landed yet."""
        return self._seen_at - status.st_ctime_ns < _LONGEST_WRITE_NS

    def may_change_unseen(self, parent: int, name: bytes, status: os.stat_result) -> bool:
        """For a file outside any overlay, where the inode numbers in /proc are the true ones."""
        if not stamps_mapped_writes():
            return True
        if not self.pids:
            return False
        is_mapped = status.st_ino in self._mapped_inodes
        if self.may_be_writing(status):
            is_new = status.st_ctime_ns > self._seen_at
            return is_mapped or is_new or status.st_ino in self._opened_inodes
        return is_mapped and not write_protect(parent, name, status)

    @cached_property
    def _opened(self) -> list[_Held]:
        return [held for pid in self.pids for held in self._descriptors(pid)]

    @cached_property
    def _mapped_inodes(self) -> set[int]:
        return {held.inode for held in self._mapped}

    @cached_property
    def _opened_inodes(self) -> set[int]:
        return {held.inode for held in self._opened}

    def _redis_dumps(self, pid: int) -> Iterator[bytes]:
        """Redis works in the folder of its dump, which it holds only while it saves."""
        with suppress(OSError), open(f"{self._proc}/{pid}/comm", "rb") as name:
            if name.read().strip() in _REDIS:
                link = os.fsencode(f"{self._proc}/{pid}/cwd")
                dumps = {b"dump.rdb", *(n for n in os.listdir(link) if n.endswith(b".rdb"))}
                yield from (os.path.join(os.readlink(link), dump) for dump in dumps)

    def _mappings(self, pid: int) -> Iterator[_Held]:
        """A read-only mapping counts if its file was opened for writing, because of `mprotect`."""
        with suppress(OSError), open(f"{self._proc}/{pid}/maps", "rb") as maps:
            for start, end, inode, path in _SHARED_MAPPING.findall(b"\n" + maps.read()):
                link = f"{self._proc}/{pid}/map_files/{int(start, 16):x}-{int(end, 16):x}"
                if not path.startswith(_SHARED_MEMORY) and _is_writable(link):
                    yield _Held(pid, path.replace(b"\\012", b"\n"), int(inode))

    def _descriptors(self, pid: int) -> Iterator[_Held]:
        directory = f"{self._proc}/{pid}/fd"
        with suppress(OSError):
            for name in os.listdir(directory):
                with suppress(OSError):
                    status = os.stat(link := f"{directory}/{name}")
                    if stat.S_ISREG(status.st_mode) and _is_writable(link):
                        yield _Held(pid, os.readlink(os.fsencode(link)), status.st_ino)


def relative_to(workspace: str, paths: Iterable[bytes]) -> tuple[bytes, ...]:
    """A path outside the workspace stays absolute."""
    prefix = os.fsencode(workspace.rstrip("/") + "/")
    return tuple(path.removeprefix(prefix) for path in paths)


def replaced_notices(
    held: Iterable[tuple[int, bytes]], trees: Trees, workspace: str, old: Snapshot, new: Snapshot
) -> list[Notice]:
    """Name each file that a change of snapshot takes from under a process that writes to it."""
    prefix = os.fsencode(workspace.rstrip("/") + "/")

    def entry(snapshot: Snapshot, path: bytes) -> Entry | None:
        if path.startswith(prefix):
            return trees.find(snapshot.workspace, path.removeprefix(prefix))
        return trees.find(snapshot.system, path[1:])

    return [
        Notice(
            "open-file-replaced",
            f"{path.removeprefix(prefix).decode(errors='replace')} was replaced or removed while "
            f"process {pid} had it open for writing. What the process writes to it from now on is "
            "lost, so restart that process.",
        )
        for path, pid in {path: pid for pid, path in sorted(held, reverse=True)}.items()
        if entry(old, path) != entry(new, path)
    ]


def is_open_for_writing(parent: int, name: bytes) -> bool:
    """If in doubt, it is."""
    return has_writer(name, parent) is not False


def write_protect(parent: int, name: bytes, status: os.stat_result) -> bool:
    """Try to make the next write through any mapping of a file move its timestamps.

    These filesystems protect a page once it is on the disk. A small file is cheaper to read again.
    """
    if status.st_size >= _WORTH_FLUSHING:
        with suppress(OSError), files.opened(name, parent) as descriptor:
            if _filesystem_type(descriptor) in (_EXT4, _XFS, _BTRFS):
                os.fsync(descriptor)
                return True
    return False


@cache
def stamps_mapped_writes() -> bool:
    """Whether a mapping's first write moves a timestamp in the store. On tmpfs, it may not."""
    with files.directory(".") as directory:
        return sys.platform != "linux" or _filesystem_type(directory) != _TMPFS


def _filesystem_type(descriptor: int) -> int:
    """Its magic number on Linux, which `os.statvfs` leaves out. It is zero if the call fails."""
    statfs = (ctypes.c_ulong * 32)()
    libc.fstatfs(descriptor, statfs)
    return int(statfs[0])


def _is_writable(link: str) -> bool:
    """The mode of a link in /proc says how its file was opened. If in doubt, it is writable."""
    with suppress(OSError):
        return bool(os.lstat(link).st_mode & stat.S_IWUSR)
    return True
