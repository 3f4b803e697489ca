"""The codecs in which objects, checkpoints and remotes keep their bytes."""

import os
import threading
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zstandard import ZstdCompressor, ZstdDecompressor

RAW, ZSTD = b"r", b"s"
_ZLIB = b"z"
"""Only format 1 wrote this."""
_SMALLEST = 1024
"""Anything shorter would save too few bytes to be worth the time."""
_SMALLEST_IN_STORE = 4096
"""Most files are shorter, yet hold few of a project's bytes. They are quicker left as they are."""
_GROUP_SIZE, _GROUP_COUNT = 2 << 20, 500
_THREADS = min(os.cpu_count() or 1, 4)


class _Zstd(threading.local):
    """Each thread has contexts of its own, made on first use, as most commands need none."""

    contexts: tuple["ZstdCompressor", "ZstdDecompressor"] | None = None

    def get(self) -> tuple["ZstdCompressor", "ZstdDecompressor"]:
        if self.contexts is None:
            import zstandard

            self.contexts = zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor()
        return self.contexts


_zstd = _Zstd()


def compress(data: bytes | memoryview) -> tuple[bytes, bytes]:
    """Give a codec and the bytes to store, which are never longer than the data."""
    if len(data) >= _SMALLEST:
        compressor, _ = _zstd.get()
        if len(compressed := compressor.compress(data)) < len(data):
            return ZSTD, compressed
    return RAW, bytes(data)


def expand(codec: bytes, stored: bytes, limit: int) -> bytes:
    """Give back at most `limit` bytes. Damage gives wrong bytes or none, so check their hash."""
    if codec == RAW:
        return stored
    if codec == ZSTD:
        from zstandard import ZstdError, frame_content_size

        _, decompressor = _zstd.get()
        with suppress(ZstdError):
            # The library allocates whatever size the frame declares, so that is checked first.
            if frame_content_size(stored) <= limit:
                return decompressor.decompress(stored)
    elif codec == _ZLIB:
        import zlib

        with suppress(zlib.error):
            return zlib.decompressobj().decompress(stored, limit)
    return b""


Compressed = tuple[bytes, bytes, bytes, int]
"""An object's id, codec, stored bytes and original size."""


class Compressor:
    """Compresses a large write on other threads, while its caller reads and hashes what is next."""

    def __init__(self, find_stored: Callable[[Collection[bytes]], list[bytes]]) -> None:
        """The objects that `find_stored` names are dropped. It is asked once for each group."""
        self._find_stored = find_stored
        self.waiting: dict[bytes, bytes | memoryview] = {}
        """The objects that were added and have not been given back yet."""
        self._groups = deque([_Group()])

    def add(self, object_id: bytes, data: bytes | memoryview) -> list[Compressed]:
        """Take an object, and give back any earlier ones whose turn has come."""
        group = self._groups[-1]
        group.objects[object_id] = self.waiting[object_id] = data
        group.size += len(data)
        if group.size < _GROUP_SIZE and len(group.objects) < _GROUP_COUNT:
            return []
        self._drop_stored(group)
        group.start()
        self._groups.append(_Group())
        return self._collect() if len(self._groups) > _THREADS + 1 else []

    def finish(self) -> list[Compressed]:
        """Give back all the rest. A small write never started a thread, and is compressed here."""
        if not self.waiting:
            return []
        self._drop_stored(self._groups[-1])
        done = [each for _ in range(len(self._groups)) for each in self._collect()]
        self._groups.append(_Group())
        return done

    def _drop_stored(self, group: "_Group") -> None:
        for object_id in self._find_stored(group.objects):
            del group.objects[object_id], self.waiting[object_id]

    def _collect(self) -> list[Compressed]:
        group = self._groups.popleft()
        for object_id in group.objects:
            del self.waiting[object_id]
        return group.result()


class _Group:
    def __init__(self) -> None:
        self.objects: dict[bytes, bytes | memoryview] = {}
        self.size = 0
        self._done: list[Compressed] = []
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if any(len(data) >= _SMALLEST_IN_STORE for data in self.objects.values()):
            self._thread = threading.Thread(target=self._compress_the_rest, daemon=True)
            self._thread.start()

    def result(self) -> list[Compressed]:
        if self._thread:
            self._thread.join()
        self._compress_the_rest()  # If the thread failed, its error is raised again here.
        return self._done

    def _compress_the_rest(self) -> None:
        for object_id, data in islice(self.objects.items(), len(self._done), None):
            codec, stored = (RAW, bytes(data)) if len(data) < _SMALLEST_IN_STORE else compress(data)
            self._done.append((object_id, codec, stored, len(data)))
