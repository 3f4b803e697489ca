"""Finds the changed names of a directory with `sieve.c`, which is quicker than Python."""

import ctypes
from pathlib import Path

from forkback.sandbox.preload import load_library
from forkback.snapshot.store import Store

_SOURCE = Path(__file__).with_suffix(".c")


def sift(store: Store, directory: int, record: bytes) -> tuple[list[bytes], int] | None:
    """The names that may differ from a directory's record, and the size of its other files.

    It gives None if a name has come or gone, a file has other names, or there is no library.
    """
    if not (library := load_library(store, _SOURCE)):
        return None
    names, size = ctypes.create_string_buffer(len(record)), ctypes.c_int64()
    if not library.sift(directory, record, len(record), names, ctypes.byref(size)):
        return None
    return names.value.split(b"/")[:-1], size.value
