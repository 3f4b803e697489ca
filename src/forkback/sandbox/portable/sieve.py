"""Finds the directories in which nothing has changed, so that a scan can pass over them.

`sieve.c` lists each one and takes a `stat` of every file, as the scan would, on several threads.
"""

import ctypes
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from forkback.sandbox.preload import load_library
from forkback.snapshot.files import Fingerprint
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry

_SOURCE = Path(__file__).with_suffix(".c")
_THREADS = min(os.cpu_count() or 1, 4)
_WORTH_SIFTING = 20_000
"""In bytes of records, which is about 500 files. For fewer, the library is not even compiled."""


class Folder(NamedTuple):
    """A directory itself, as a scan found it."""

    mark: Fingerprint
    entry: Entry


def sift(
    store: Store, root: int, records: Mapping[bytes, bytes], folders: Mapping[bytes, Folder]
) -> dict[bytes, int]:
    """The folders that are as recorded with all below them, each with the size of its own files."""
    is_worth_it = sum(map(len, records.values())) > _WORTH_SIFTING
    if not (is_worth_it and (library := load_library(store, _SOURCE))):
        return {}

    def check(paths: list[bytes]) -> dict[bytes, int]:
        cases = (
            each for path in paths for each in (path + b"\0", folders[path].mark, records[path])
        )
        message, sizes = msgspec.msgpack.encode([*cases]), (ctypes.c_int64 * len(paths))()
        library.sift(root, message, ctypes.c_size_t(len(message)), sizes, len(paths))
        return {path: size for path, size in zip(paths, sizes[:], strict=True) if size >= 0}

    paths = list(folders)
    unchanged: dict[bytes, int] = {}
    with ThreadPoolExecutor(_THREADS) as threads:
        for found in threads.map(check, (paths[start::_THREADS] for start in range(_THREADS))):
            unchanged |= found
    for path in records.keys() - unchanged.keys():
        while (path := path.rpartition(b"/")[0]) in unchanged:
            del unchanged[path]
    return unchanged
