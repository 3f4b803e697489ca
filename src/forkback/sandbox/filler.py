"""Writes the files of a tree, one directory at a time. A large tree is written on several threads.

Python's threads would only wait for each other over small files. So `filler.c` writes those in
batches, and without it they are written on the caller's thread.
"""

import os
import stat
import struct
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from forkback.sandbox.preload import load_library
from forkback.snapshot import files, xattrs
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, Listing

_THREADS = min(os.cpu_count() or 1, 4)
_WORTH_THREADS = 500
"""Until this many entries have been written, no thread is started and nothing is compiled."""
_MOST_QUEUED = 24
_BATCH, _SMALL = 64, 64 << 10
_HEADER = struct.Struct("=2q5I")
_OWN = (0xFFFFFFFF, 0xFFFFFFFF)


class _File(NamedTuple):
    name: bytes
    entry: Entry
    data: bytes | None
    """The content of a small file, as those are read in batches."""


class Filler:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._count = 0
        self._threads = ThreadPoolExecutor(_THREADS)
        self._queue: deque[Callable[[], object]] = deque()
        """The work to wait for and the directories to finish, in order."""
        self._open: set[int] = set()

    def fill(self, directory: int, entries: Listing, finish: Callable[[int], None]) -> None:
        """Create all but directories, each in the place of whatever has its name, then `finish`.

        The caller may close the directory at once, though some of that happens later.
        """
        self._count += len(entries)
        if self._count < _WORTH_THREADS:
            for batch in self._read(entries):
                self._write(directory, batch)
            finish(directory)
            return
        self._open.add(directory := os.dup(directory))
        # What new files would inherit from their directory has to be taken away again.
        can_batch = not (os.stat(directory).st_mode & stat.S_ISGID or xattrs.read(directory))
        for batch in self._read(entries):
            plain = []
            for file in batch:
                if file.entry.size >= _SMALL:
                    self._start(self._write, directory, [file])
                elif file.data is not None and can_batch and self._create and not file.entry.xattrs:
                    plain.append(file)
                else:
                    self._write(directory, [file])
            if plain:
                self._start(self._write_at_once, directory, plain)
        self._queue += (partial(finish, directory), partial(self._close, directory))
        self.wait(_MOST_QUEUED)

    def wait(self, most_left: int = 0) -> None:
        while len(self._queue) > most_left:
            self._queue.popleft()()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for directory in list(self._open):
            self._close(directory)

    @cached_property
    def _create(self) -> Callable[[int, bytes, int], int] | None:
        library = load_library(self._store, Path(__file__).with_suffix(".c"))
        return library.create_files if library else None

    def _read(self, entries: Listing) -> Iterator[list[_File]]:
        unread = iter(entries.items())
        while batch := list(islice(unread, _BATCH)):
            small = {name: e.content for name, e in batch if e.size < _SMALL and e.is_file}
            contents = self._store.objects.get_many(small.values()) if small else {}
            yield [_File(name, entry, contents.get(small.get(name, b""))) for name, entry in batch]

    def _start(
        self, write: Callable[[int, list[_File]], None], directory: int, batch: list[_File]
    ) -> None:
        self.wait(_MOST_QUEUED)
        self._queue.append(self._threads.submit(copy_context().run, write, directory, batch).result)

    def _write(self, directory: int, batch: list[_File]) -> None:
        for name, entry, data in batch:
            try:
                files.write_entry(self._store.objects, directory, name, entry, data)
            except FileExistsError:
                files.remove(name, directory)
                files.write_entry(self._store.objects, directory, name, entry, data)

    def _write_at_once(self, directory: int, batch: list[_File]) -> None:
        """From the first file that fails, Python takes over, and mends or reports the fault."""
        assert self._create
        done = self._create(directory, b"".join(map(_pack, batch)), len(batch))
        self._write(directory, batch[done:])

    def _close(self, directory: int) -> None:
        self._open.remove(directory)
        os.close(directory)


@contextmanager
def filling(store: Store) -> Iterator[Filler]:
    """Nothing is written after the block has ended, even if it ends with an error."""
    filler = Filler(store)
    try:
        yield filler
        filler.wait()
    finally:
        filler.close()


def _pack(file: _File) -> bytes:
    name, entry, data = file
    assert data is not None
    time, owner = divmod(entry.mtime, 10**9), files.owner_to_give(entry) or _OWN
    header = _HEADER.pack(*time, stat.S_IMODE(entry.mode), *owner, len(name), len(data))
    return b"".join((header, name, b"\0", data))
