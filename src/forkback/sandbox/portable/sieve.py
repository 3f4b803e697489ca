"""Finds the directories in which nothing has changed, so that a scan can pass over them.

Each one is listed and every file gets a `stat`, as in a scan, but nothing else is done. For a large
tree `sieve.c` does that on several threads.
"""

import ctypes
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from forkback.sandbox.preload import load_library
from forkback.snapshot import files
from forkback.snapshot.files import Fingerprint
from forkback.snapshot.scan import decode_record
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, join

_SOURCE = Path(__file__).with_suffix(".c")
_THREADS = min(os.cpu_count() or 1, 4)
_CHANGED = -1
_WORTH_COMPILING = 20_000
"""In bytes of records, which is about 500 files."""


class Folder(NamedTuple):
    """A directory itself, as a scan found it."""

    mark: Fingerprint
    entry: Entry


def sift(
    store: Store, root: int, records: Mapping[bytes, bytes], folders: Mapping[bytes, Folder]
) -> dict[bytes, int]:
    """The folders that are as recorded with all below them, each with the size of its own files."""
    is_large = sum(map(len, records.values())) > _WORTH_COMPILING
    if is_large and (library := load_library(store, _SOURCE)):
        paths = list(folders)
        shares = (paths[start::_THREADS] for start in range(_THREADS))
        with ThreadPoolExecutor(_THREADS) as threads:
            found = threads.map(partial(_check_in_c, library, root, records, folders), shares)
            sizes = [pair for share in found for pair in share]
    else:
        sizes = [(path, _check(root, path, each.mark, records)) for path, each in folders.items()]
    unchanged = {path: size for path, size in sizes if size != _CHANGED}
    for path in records.keys() - unchanged.keys():
        while (path := path.rpartition(b"/")[0]) in unchanged:
            del unchanged[path]
    return unchanged


def _check(root: int, path: bytes, own: Fingerprint, records: Mapping[bytes, bytes]) -> int:
    """The size of a folder's files. One with other names counts as changed, as in `sieve.c`."""
    (_, marks), size = decode_record(records[path]), 0
    with suppress(OSError), files.directory(path, root) as folder:
        if files.fingerprint(os.stat(folder)) != own or files.names_in(folder) != list(marks):
            return _CHANGED
        for name, mark in marks.items():
            if mark:
                status = os.lstat(name, dir_fd=folder)
                if files.fingerprint(status) != mark or status.st_nlink > 1:
                    return _CHANGED
                size += status.st_size
            elif join(path, name) not in records:
                return _CHANGED
        return size
    return _CHANGED


def _check_in_c(
    library: ctypes.CDLL,
    root: int,
    records: Mapping[bytes, bytes],
    folders: Mapping[bytes, Folder],
    paths: list[bytes],
) -> Iterable[tuple[bytes, int]]:
    cases = [each for path in paths for each in (path + b"\0", folders[path].mark, records[path])]
    message, sizes = msgspec.msgpack.encode(cases), (ctypes.c_int64 * len(paths))()
    library.sift(root, message, ctypes.c_size_t(len(message)), sizes, len(paths))
    return zip(paths, sizes[:], strict=True)
