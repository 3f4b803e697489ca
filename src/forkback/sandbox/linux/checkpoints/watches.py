"""Finds the paths of the files that inotify watches, since the kernel gives only their inodes.

CRIU cannot open an inode by its number on an overlay, or without root. It would search a few
directories at every dump, and give up on a watch elsewhere. It gets the paths in the cache file
that it keeps for such searches.
"""

import os
import re
import struct
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.mounts.table import MountTable

_WATCH = re.compile(rb"^inotify wd:\w+ ino:(\w+) sdev:(\w+)", re.MULTILINE)
_MINOR_BITS = 20
_MOST_SEARCHED = 500_000
_CACHE, _CACHE_MAGIC = "irmap-cache", struct.pack("II", 0x55105940, 0x57004059)


def locate(container: Container, instances: dict[int, list[int]]) -> None:
    """Tell CRIU the watched paths of the inotify descriptors that each process has."""
    table, root = container.table, f"/proc/self/fd/{container.root}"
    missing: dict[int, set[int]] = {}
    directories = set()
    for pid, descriptors in instances.items():
        directories.add(os.fsdecode(table.link(pid, "cwd")))
        details = b"".join(table.read(pid, f"fdinfo/{number}") for number in descriptors)
        for inode, device in _WATCH.findall(details):
            missing.setdefault(int(device, 16), set()).add(int(inode, 16))
    if not missing:
        return
    mounts = MountTable(os.fsdecode(table.read(1, "mountinfo")))
    found: list[tuple[int, int, str]] = []
    for device, inodes in missing.items():
        name = f"{device >> _MINOR_BITS}:{device % (1 << _MINOR_BITS)}"
        known, tops = (
            [path for path in paths if mounts.holder(path).device == name]
            for paths in (container.watched_paths, (*directories, *mounts))
        )
        for path in islice(chain(known, _breadth_first(root, tops, mounts)), _MOST_SEARCHED):
            with suppress(OSError, KeyError):
                inodes.remove(inode := os.lstat(root + path).st_ino)
                found.append((device, inode, path))
            if not inodes:
                break
    container.watched_paths = [path for _, _, path in found]
    entries = b"".join(_cache_entry(*watch) for watch in found)
    Path(container.directory, _CACHE).write_bytes(_CACHE_MAGIC + entries)


def _breadth_first(root: str, tops: list[str], mount_points: Collection[str]) -> Iterator[str]:
    """Watched files are mostly near the top, and deep trees such as node_modules are unwatched."""
    yield from tops
    pending = deque(tops)
    while pending:
        directory = pending.popleft()
        with suppress(OSError):
            for entry in list(os.scandir(root + directory)):
                path = os.path.join(directory, entry.name)
                if path not in mount_points and path not in tops:
                    yield path
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(path)


def _cache_entry(device: int, inode: int, path: str) -> bytes:
    """CRIU's `irmap_cache_entry`, a Protocol Buffers message of three fields, after its size."""
    name = os.fsencode("/." if path == "/" else path)  # CRIU drops the first slash.
    message = b"\x08%b\x10%b\x1a%b%b" % (_varint(device), _varint(inode), _varint(len(name)), name)
    return struct.pack("I", len(message)) + message


def _varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])
