"""Waiting until what was written is safe from a power cut."""

import fcntl
import os
from contextlib import suppress

FULL_SYNC: int | None = getattr(fcntl, "F_FULLFSYNC", None)
"""On macOS, `fsync` leaves the data in the drive's own cache, and only this call empties that."""


def sync_file(descriptor: int) -> None:
    if FULL_SYNC:
        with suppress(OSError):  # Network filesystems refuse it.
            fcntl.fcntl(descriptor, FULL_SYNC)
            return
    os.fsync(descriptor)


def sync_directory(path: str | bytes) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)
