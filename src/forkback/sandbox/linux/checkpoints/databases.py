"""Keeps SQLite writing to a database that it had open at a checkpoint.

SQLite remembers each database's device and inode numbers, and refuses to write once its path has
other numbers. A restored sandbox has new files, and nothing can choose their numbers. So the pair
is found in the process's memory at the dump, and replaced after the restore. The pair takes 16
bytes that identify the file, so any match is a record of that file.
"""

import mmap
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from forkback.sandbox.linux.processes.table import ProcessTable

Records = dict[int, list[int]]
"""For each descriptor of a database, the addresses at which its process keeps the numbers."""

_HEADER = b"SQLite format 3\0"
_READ_AND_WRITE = stat.S_IRUSR | stat.S_IWUSR
_PRIVATE_MEMORY = re.compile(rb"^(\w+)-(\w+) rw.p ", re.MULTILINE)
# The top byte of an entry in /proc/PID/pagemap says whether its page is present or swapped.
_PAGES_IN_USE = re.compile(rb"[\x40-\xff]+")
_PAGES_AT_ONCE = 4096


def find_records(table: ProcessTable, pid: int, descriptors: Iterable[int]) -> Records:
    paths = {descriptor: table.path(pid, f"fd/{descriptor}") for descriptor in descriptors}
    pairs = {descriptor: _numbers(path) for descriptor, path in paths.items() if _is_database(path)}
    records: Records = {}
    for start, data in _private_memory(table, pid) if pairs else ():
        for descriptor, pair in pairs.items():
            offset = -1
            while (offset := data.find(pair, offset + 1)) >= 0:
                records.setdefault(descriptor, []).append(start + offset)
    return records


def update_records(table: ProcessTable, pid: int, records: Records) -> None:
    with open(table.path(pid, "mem"), "r+b", buffering=0) as memory:
        for descriptor, addresses in records.items():
            pair = _numbers(table.path(pid, f"fd/{descriptor}"))
            for address in addresses:
                os.pwrite(memory.fileno(), pair, address)


def _is_database(link: str) -> bool:
    """Whether a descriptor can write to a database. One that has no tables yet is an empty file."""
    with suppress(OSError):
        # The mode of a link in /proc/PID/fd shows how the file was opened.
        if os.lstat(link).st_mode & _READ_AND_WRITE == _READ_AND_WRITE and os.path.isfile(link):
            with open(os.open(link, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                return file.read(len(_HEADER)) in (_HEADER, b"")
    return False


def _numbers(path: str) -> bytes:
    status = os.stat(path)
    return struct.pack("QQ", status.st_dev, status.st_ino)


def _private_memory(table: ProcessTable, pid: int) -> Iterator[tuple[int, bytes]]:
    """The pages that a process has used, in pieces that overlap by a page, with their addresses."""
    size = mmap.PAGESIZE
    with (
        open(table.path(pid, "mem"), "rb", buffering=0) as memory,
        open(table.path(pid, "pagemap"), "rb", buffering=0) as pagemap,
    ):
        for span in _PRIVATE_MEMORY.findall(table.read(pid, "maps")):
            first, end = (int(address, 16) // size for address in span)
            for page in range(first, end, _PAGES_AT_ONCE):
                count = min(_PAGES_AT_ONCE + 1, end - page)
                entries = os.pread(pagemap.fileno(), 8 * count, 8 * page)
                for run in _PAGES_IN_USE.finditer(entries[7::8]):
                    start = (page + run.start()) * size
                    yield start, os.pread(memory.fileno(), len(run[0]) * size, start)
