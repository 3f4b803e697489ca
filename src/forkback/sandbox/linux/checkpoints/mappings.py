"""Finds the mapped files that CRIU cannot find by itself. This runs in init.

Only real root may open /proc/PID/map_files. Otherwise CRIU opens the path that /proc/PID/maps
shows, and gives up unless the device and inode numbers agree. They disagree for any file on an
overlay before Linux 6.8, and on later kernels for a file that was copied up. A deleted file has
no path at all. Shared memory is such a file too: CRIU would read it whole, and could deadlock
while restoring several pieces of it.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from forkback.sandbox.libc import checked, libc
from forkback.sandbox.linux.checkpoints import pages
from forkback.sandbox.linux.checkpoints.pages import Mapping
from forkback.sandbox.linux.kernel import IS_ROOT

_MAPPED_FILE = re.compile(rb"^(\w+)-(\w+) ...(.) (\w+) (\w+):(\w+) (\d+) +(/.*)", re.MULTILINE)
_DELETED = b" (deleted)"
_NOT_FILES = (b"/SYSV", b"/[aio] ", b"/anon_hugepage ")
_CLOSE_ON_EXEC = 1
_SHARED_MEMORY = (b"/memfd:", b"/dev/zero ")


class _File(NamedTuple):
    path: bytes
    device: int
    inode: int


def substitutes(pids: list[int], cleanup: ExitStack) -> dict[str, bytes]:
    """For each entry of map_files that CRIU needs help with, a path that opens the same file."""
    found = {}
    for file, mappings in _mapped_files(pids).items():
        with suppress(OSError):  # CRIU then reports the file that it cannot open.
            if path := _substitute(file, mappings, pids, cleanup):
                for pid, start, end, *_ in mappings:
                    found[f"/proc/{pid}/map_files/{start:x}-{end:x}"] = path
    return found


def _mapped_files(pids: Iterable[int]) -> dict[_File, list[Mapping]]:
    files: dict[_File, list[Mapping]] = {}
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb", buffering=0) as maps:
            for fields in _MAPPED_FILE.findall(maps.readall()):
                start, end, sharing, offset, major, minor, inode, path = fields
                file = _File(path, os.makedev(int(major, 16), int(minor, 16)), int(inode))
                span = (int(start, 16), int(end, 16), int(offset, 16))
                files.setdefault(file, []).append(Mapping(pid, *span, sharing == b"s"))
    return files


def _substitute(
    file: _File, mappings: list[Mapping], pids: list[int], cleanup: ExitStack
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
    name = file.path.removesuffix(_DELETED).removeprefix(b"/memfd:")[-200:]
    copy = checked(libc.memfd_create(name, _CLOSE_ON_EXEC), "copying a file")
    cleanup.callback(os.close, copy)
    pages.copy(mappings, copy, is_in_memory=file.path.startswith(_SHARED_MEMORY))
    return b"/proc/self/fd/%d" % copy


def _other_name(file: _File) -> bytes | None:
    """`sem_open` maps a temporary file, links it under its real name, and removes the first."""
    if file.path.startswith(_SHARED_MEMORY):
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
