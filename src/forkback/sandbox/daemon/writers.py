"""The files that live processes hold for writing, whose timestamps may miss a write.

A write through a mapping moves the timestamps only if it is the first to its page. A long or an
asynchronous write moves them when it starts, and its data lands later.
"""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

_LONGEST_WRITE_NS = 10**9
_DELETED = b" (deleted)"
_SHARED_MAPPING = re.compile(rb"^0*(\w+)-0*(\w+) ...s \w+ \S+ (\d+) +(/.*)$", re.MULTILINE)
_SHARED_MEMORY = (b"/dev/zero ", b"/memfd:", b"/SYSV", b"/[aio]", b"/anon_hugepage")


class Held(NamedTuple):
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
        self.mapped = [held for pid in self.pids for held in self._mappings(pid)]
        self._mapped_paths = {held.path for held in self.mapped}
        self._maps_a_lost_name = any(path.endswith(_DELETED) for path in self._mapped_paths)

    @cached_property
    def opened(self) -> list[Held]:
        return [held for pid in self.pids for held in self._descriptors(pid)]

    def may_map(self, path: bytes, status: os.stat_result) -> bool:
        """Whether a file may be mapped, under this name or under another that it has or had."""
        has_other_names = bool(self.mapped) and status.st_nlink > 1
        return path in self._mapped_paths or has_other_names or self._maps_a_lost_name

    def may_be_writing(self, status: os.stat_result) -> bool:
        """Whether the last write to a file that one of them holds may not have landed yet."""
        return self._seen_at - status.st_ctime_ns < _LONGEST_WRITE_NS

    def may_change_unseen(self, status: os.stat_result) -> bool:
        """For a file outside any overlay, where the inode numbers in /proc are the true ones."""
        if not self.pids:
            return False
        is_held = status.st_ino in self._opened_inodes or status.st_ctime_ns > self._seen_at
        return status.st_ino in self._mapped_inodes or (is_held and self.may_be_writing(status))

    @cached_property
    def _mapped_inodes(self) -> set[int]:
        return {held.inode for held in self.mapped}

    @cached_property
    def _opened_inodes(self) -> set[int]:
        return {held.inode for held in self.opened}

    def _mappings(self, pid: int) -> Iterator[Held]:
        """A read-only mapping counts if its file was opened for writing, because of `mprotect`."""
        with suppress(OSError), open(f"{self._proc}/{pid}/maps", "rb") as maps:
            for start, end, inode, path in _SHARED_MAPPING.findall(maps.read()):
                link = f"{self._proc}/{pid}/map_files/{start.decode()}-{end.decode()}"
                if not path.startswith(_SHARED_MEMORY) and _is_writable(link):
                    yield Held(pid, path.replace(b"\\012", b"\n"), int(inode))

    def _descriptors(self, pid: int) -> Iterator[Held]:
        directory = f"{self._proc}/{pid}/fd"
        with suppress(OSError):
            for name in os.listdir(directory):
                with suppress(OSError):
                    status = os.stat(link := f"{directory}/{name}")
                    if stat.S_ISREG(status.st_mode) and _is_writable(link):
                        yield Held(pid, os.readlink(os.fsencode(link)), status.st_ino)


def _is_writable(link: str) -> bool:
    """The mode of a link in /proc says how its file was opened. If in doubt, it is writable."""
    with suppress(OSError):
        return bool(os.lstat(link).st_mode & stat.S_IWUSR)
    return True
