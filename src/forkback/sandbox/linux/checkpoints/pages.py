"""Rebuilds a mapped file that cannot be opened, from a process's memory. This runs in init."""

import mmap
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from forkback.sandbox.linux.checkpoints import tracee

_MMAP, _MUNMAP, _MINCORE = 9, 11, 27
_PAGES_AT_ONCE = 1024
_WANTED = re.compile(b"\1{1,%d}" % _PAGES_AT_ONCE)
# Bits of the top byte of an entry in /proc/PID/pagemap.
_PRESENT_OR_SWAPPED, _FILE_OR_SHARED = 0xC0, 0x20
_IS_THE_FILES = bytes(
    not bits & _PRESENT_OR_SWAPPED or bool(bits & _FILE_OR_SHARED) for bits in range(256)
)


class Mapping(NamedTuple):
    pid: int
    start: int
    end: int
    offset: int
    is_shared: bool

    @property
    def page_count(self) -> int:
        return (self.end - self.start) // mmap.PAGESIZE


def copy(mappings: list[Mapping], target: int, *, is_in_memory: bool) -> None:
    """Write all that some mappings show of one file to the descriptor `target`."""
    os.ftruncate(target, max(m.offset + m.end - m.start for m in mappings))
    # Shared mappings of one range all show the same bytes.
    distinct = {(m.offset, m.page_count) if m.is_shared else m: m for m in reversed(mappings)}
    for mapping in distinct.values():
        wanted = _pages_in_use(mapping) if is_in_memory else None
        for offset, data in _read(mapping, wanted or _pages_of_the_file(mapping)):
            os.pwrite(target, data, mapping.offset + offset)


def _read(mapping: Mapping, wanted: bytes) -> Iterator[tuple[int, bytes]]:
    """`wanted` has a byte for each page, which is 1 if the page is to be read."""
    with open(f"/proc/{mapping.pid}/mem", "rb", buffering=0) as memory:
        for run in _WANTED.finditer(wanted):
            offset, size = run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE
            try:
                yield offset, os.pread(memory.fileno(), size, mapping.start + offset)
            except OSError:
                return  # The rest of the mapping lies beyond the end of the file.


def _pages_of_the_file(mapping: Mapping) -> bytes:
    """All but the pages of which the process has its own copy. CRIU dumps those itself."""
    with open(f"/proc/{mapping.pid}/pagemap", "rb", buffering=0) as pagemap:
        first = mapping.start // mmap.PAGESIZE
        entries = os.pread(pagemap.fileno(), 8 * mapping.page_count, 8 * first)
    return entries[7::8].translate(_IS_THE_FILES)


def _pages_in_use(mapping: Mapping) -> bytes | None:
    """The pages of a large shared memory that exist, if that can be known.

    Reading the others would allocate them, and a database leaves most of its buffers untouched.
    Only the process itself can ask, and the answer leaves out the pages that are in swap.
    """
    pid, count = mapping.pid, mapping.page_count
    if not (tracee.IS_SUPPORTED and mapping.is_shared and count > _PAGES_AT_ONCE):
        return None
    if b"State:\tT" not in _about(pid, "status"):
        return None
    with tracee.attached(pid) as process:
        anonymous = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        buffer = process.call(_MMAP, 0, count, mmap.PROT_READ | mmap.PROT_WRITE, anonymous, -1, 0)
        failed = process.call(_MINCORE, mapping.start, mapping.end - mapping.start, buffer)
        answer = None if failed else process.read(buffer, count)
        process.call(_MUNMAP, buffer, count)
    swapped = re.search(rb"(?ms)^%x-.*?^Swap: +(\d+)" % mapping.start, _about(pid, "smaps"))
    return answer if swapped and swapped[1] == b"0" else None


def _about(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.readall()
