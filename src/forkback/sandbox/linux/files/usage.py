"""How much disk a layer or an upper directory takes, and which of its files are large."""

import os
import stat
from contextlib import suppress

from msgspec import Struct

from forkback.sandbox.linux.kernel import OVERLAY_REDIRECT
from forkback.snapshot import files
from forkback.snapshot.tree import Entry, join

LARGE = 64 << 10
"""From this size on, an old version of a file is evicted by itself, and not only with its layer."""


class Usage(Struct, array_like=True):
    size: int = 0
    large: dict[bytes, int] = {}
    """The size of each large file that has only one name."""
    has_redirect: bool = False
    """Whether it holds a renamed directory, whose files lie in lower layers under other paths."""


def weigh(size: int) -> int:
    """Roughly what an entry costs to read or write, counted in small files."""
    return 1 + size // LARGE


def is_large(entry: Entry | None) -> bool:
    return entry is not None and entry.is_file and entry.size >= LARGE


def measure(path: str) -> Usage:
    usage = Usage()
    _add(usage, None, os.fsencode(path), b"")
    return usage


def _add(usage: Usage, parent: int | None, name: bytes, path: bytes) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):  # An upper directory may be changing.
        status = os.lstat(name, dir_fd=parent)
        is_file, size = stat.S_ISREG(status.st_mode), status.st_blocks * 512
        usage.size += size // max(status.st_nlink, 1) if is_file else size
        if stat.S_ISDIR(status.st_mode) and path.count(b"/") < files.MAX_DEPTH:
            with files.directory(name, parent) as directory:
                usage.has_redirect |= OVERLAY_REDIRECT in os.listxattr(directory)
                for child in files.names_in(directory):
                    _add(usage, directory, child, join(path, child))
        elif is_file and status.st_size >= LARGE and status.st_nlink == 1:
            usage.large[path] = size
