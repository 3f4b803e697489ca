"""Finds the mapped files that CRIU cannot find by itself. This runs in init.

Only real root may open /proc/PID/map_files. Otherwise CRIU opens the path that /proc/PID/maps
shows, and gives up unless the device and inode numbers agree. They disagree for any file on an
overlay before Linux 6.8, and on later kernels for a file that was copied up. A deleted file has
no path at all.
"""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from typing import NamedTuple

from forkback.sandbox.linux.kernel import IS_ROOT, checked, libc

_MAPPED_FILE = re.compile(rb"^(\w+)-(\w+) ...(.) (\w+) (\w+):(\w+) (\d+) +(/.*)", re.MULTILINE)
_DELETED = b" (deleted)"
_NOT_FILES = (b"/dev/zero ", b"/SYSV", b"/[aio] ", b"/anon_hugepage ")
# Bits of an entry in /proc/PID/pagemap.
_PRESENT_OR_SWAPPED, _FILE_OR_SHARED = 3 << 62, 1 << 61
_COPY_PAGES = 1024


class _File(NamedTuple):
    path: bytes
    device: int
    inode: int


class _Mapping(NamedTuple):
    pid: int
    start: int
    end: int
    offset: int
    is_shared: bool


def substitutes(pids: list[int], cleanup: ExitStack) -> dict[str, bytes]:
    """For each entry of map_files that CRIU needs help with, a path that opens the same file."""
    found = {}
    for file, mappings in _mapped_files(pids).items():
        with suppress(OSError):  # CRIU then reports the file that it cannot open.
            if path := _substitute(file, mappings, pids, cleanup):
                for pid, start, end, *_ in mappings:
                    found[f"/proc/{pid}/map_files/{start:x}-{end:x}"] = path
    return found


def _mapped_files(pids: Iterable[int]) -> dict[_File, list[_Mapping]]:
    files: dict[_File, list[_Mapping]] = {}
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb", buffering=0) as maps:
            for fields in _MAPPED_FILE.findall(maps.readall()):
                start, end, sharing, offset, major, minor, inode, path = fields
                file = _File(path, os.makedev(int(major, 16), int(minor, 16)), int(inode))
                span = (int(start, 16), int(end, 16), int(offset, 16))
                files.setdefault(file, []).append(_Mapping(pid, *span, sharing == b"s"))
    return files


def _substitute(
    file: _File, mappings: list[_Mapping], pids: list[int], cleanup: ExitStack
) -> bytes | None:
    if not file.path.endswith(_DELETED):
        if IS_ROOT:
            return None
        status = os.stat(file.path)
        return None if (status.st_dev, status.st_ino) == (file.device, file.inode) else file.path
    if file.path.startswith(_NOT_FILES):
        return None
    if (other_name := _other_name(file)) or IS_ROOT:
        return other_name
    if descriptor := next(_descriptors_of(file, pids), None):
        return descriptor
    if file.path.startswith(b"/memfd:") and all(mapping.is_shared for mapping in mappings):
        return None  # CRIU takes it for anonymous shared memory, which behaves the same.
    copy = checked(libc.memfd_create(os.path.basename(file.path)[:200], 1), "copying a file")
    cleanup.callback(os.close, copy)
    for mapping in mappings:
        _copy_pages(mapping, copy)
    return b"/proc/self/fd/%d" % copy


def _other_name(file: _File) -> bytes | None:
    """`sem_open` maps a temporary file, links it under its real name, and removes the first."""
    if file.path.startswith(b"/memfd:"):
        return None
    with suppress(FileNotFoundError), os.scandir(os.path.dirname(file.path)) as entries:
        for entry in entries:
            if entry.inode() == file.inode and entry.is_file(follow_symlinks=False):
                return entry.path
    return None


def _descriptors_of(file: _File, pids: Iterable[int]) -> Iterator[bytes]:
    for pid in pids:
        with suppress(OSError):
            for entry in list(os.scandir(b"/proc/%d/fd" % pid)):
                if os.readlink(entry.path) == file.path and entry.stat().st_ino == file.inode:
                    yield entry.path


def _copy_pages(mapping: _Mapping, copy: int) -> None:
    """Rebuild the mapped part of a file that can no longer be opened, from a process's memory."""
    with (
        open(f"/proc/{mapping.pid}/mem", "rb", buffering=0) as memory,
        open(f"/proc/{mapping.pid}/pagemap", "rb", buffering=0) as pagemap,
    ):
        first, count = (
            mapping.start // mmap.PAGESIZE,
            (mapping.end - mapping.start) // mmap.PAGESIZE,
        )
        entries = memoryview(os.pread(pagemap.fileno(), 8 * count, 8 * first)).cast("Q")
        runs = groupby(range(count), lambda page: (page // _COPY_PAGES, _is_own(entries[page])))
        for (_, is_own), run in runs:
            pages = list(run)
            start, size = pages[0] * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE
            if is_own:  # CRIU dumps these pages itself, but the file must reach past them.
                os.ftruncate(copy, max(os.fstat(copy).st_size, mapping.offset + start + size))
                continue
            try:
                data = os.pread(memory.fileno(), size, mapping.start + start)
            except OSError:
                return  # The rest of the mapping lies beyond the end of the file.
            os.pwrite(copy, data, mapping.offset + start)


def _is_own(entry: int) -> bool:
    """Whether the process has written to its private copy of a page."""
    return bool(entry & _PRESENT_OR_SWAPPED) and not entry & _FILE_OR_SHARED
