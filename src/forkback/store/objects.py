"""Bytes under their SHA-256: small writes in the database, large ones in pack files."""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from typing import BinaryIO

from forkback.errors import ForkbackError
from forkback.store.database import Database

ID_SIZE = 32
BLOCK_SIZE = 256 * 1024
"""Longer content is stored in pieces, so that versions of a large file share what is equal."""

_INLINE_BUDGET = 1 << 20
_PACK_SIZE = 256 << 20
_WRITEBACK_SIZE = 8 << 20


class DamagedError(ForkbackError):
    """Raised with an object's id and what is wrong with it."""

    def __str__(self) -> str:
        object_id, problem = self.args
        return (
            f"Stored object {object_id.hex()[:16]} is {problem}. "
            "Run `forkback fsck` to see what is affected."
        )


class Objects:
    """Reads objects, and checks every one against its name."""

    def __init__(self, database: Database, pack_directory: str) -> None:
        self.database = database
        self.pack_directory = pack_directory

    def __contains__(self, object_id: bytes) -> bool:
        return bool(self.database.rows("SELECT 1 FROM objects WHERE id = ?", object_id))

    def size(self, object_id: bytes) -> int | None:
        query = "SELECT coalesce(length, length(data)) FROM objects WHERE id = ?"
        size: int | None = self.database.value(query, object_id)
        return size

    def get(self, object_id: bytes) -> bytes:
        try:
            try:
                data = self._fetch(object_id)
            except FileNotFoundError:  # gc may have just moved it to another pack.
                data = self._fetch(object_id)
        except FileNotFoundError as error:
            raise DamagedError(object_id, "unreadable") from error
        except TypeError as error:  # Its row is damaged.
            raise DamagedError(object_id, "damaged") from error
        if not isinstance(data, bytes) or sha256(data).digest() != object_id:
            raise DamagedError(object_id, "damaged")
        return data

    def get_many(self, object_ids: Collection[bytes]) -> dict[bytes, bytes]:
        """A few hundred at a fraction of the cost. It leaves out those that `get` must explain."""
        marks = ",".join("?" * len(object_ids))
        query = f"SELECT id, data, pack, start, length FROM objects WHERE id IN ({marks})"
        found, packs = {}, {}
        with ExitStack() as stack, suppress(FileNotFoundError):
            for object_id, data, pack, start, length in self.database.rows(query, *object_ids):
                if pack is not None:
                    if pack not in packs:
                        packs[pack] = os.open(f"{self.pack_directory}/{pack}", os.O_RDONLY)
                        stack.callback(os.close, packs[pack])
                    data = _read_range(packs[pack], start, length)
                if sha256(data).digest() == object_id:
                    found[object_id] = data
        return found

    def block_ids(self, content_id: bytes, size: int) -> list[bytes]:
        """The objects that make up some content, in order."""
        if size <= BLOCK_SIZE:
            return [content_id]
        listing = self.get(content_id)
        return [listing[start : start + ID_SIZE] for start in range(0, len(listing), ID_SIZE)]

    def blocks(self, content_id: bytes, size: int) -> Iterator[bytes]:
        return map(self.get, self.block_ids(content_id, size))

    def content(self, content_id: bytes, size: int) -> bytes:
        return b"".join(self.blocks(content_id, size))

    @contextmanager
    def batch(self) -> Iterator["Batch"]:
        """Collect new objects, and store them when the block ends without an error."""
        batch = Batch(self)
        try:
            yield batch
            batch.flush()
        finally:
            batch.abandon()

    def _fetch(self, object_id: bytes) -> bytes:
        rows = self.database.rows(
            "SELECT data, pack, start, length FROM objects WHERE id = ?", object_id
        )
        if not rows:
            raise DamagedError(object_id, "missing")
        data: bytes
        data, pack, start, length = rows[0]
        if pack is not None:
            descriptor = os.open(f"{self.pack_directory}/{pack}", os.O_RDONLY)
            try:
                data = _read_range(descriptor, start, length)
            finally:
                os.close(descriptor)
        return data


class Batch:
    """New objects on their way in. An ordinary step fits in the database and waits for no disk."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._inline: dict[bytes, bytes] = {}
        self._inline_size = 0
        self._pack: Pack | None = None

    def put(self, data: bytes, *, inline: bool = False) -> bytes:
        """Add one object. With `inline`, `get` can read it back before the batch ends."""
        object_id = sha256(data).digest()
        if object_id in self._inline or (self._pack and object_id in self._pack):
            return object_id
        if inline or self._inline_size + len(data) <= _INLINE_BUDGET:
            self._inline[object_id] = data
            self._inline_size += len(data)
        elif object_id not in self._objects:
            self._pack = self._pack or Pack(self._objects)
            self._pack.add(object_id, data)
            if self._pack.size >= _PACK_SIZE:
                self._publish_pack()
        return object_id

    def get(self, object_id: bytes) -> bytes:
        data = self._inline.get(object_id)
        return self._objects.get(object_id) if data is None else data

    def put_content(self, data: bytes) -> bytes:
        """Add content of any size, and give its content id."""
        starts = range(0, len(data) or 1, BLOCK_SIZE)
        return self._join([self.put(data[start : start + BLOCK_SIZE]) for start in starts])

    def put_file(self, descriptor: int) -> tuple[bytes, int]:
        """Add what is left to read from a file, and give its content id and size."""
        chunk_ids: list[bytes] = []
        size = 0
        while True:
            chunk = os.read(descriptor, BLOCK_SIZE)
            while 0 < len(chunk) < BLOCK_SIZE and (
                more := os.read(descriptor, BLOCK_SIZE - len(chunk))
            ):
                chunk += more
            if chunk or not chunk_ids:
                chunk_ids.append(self.put(chunk))
            size += len(chunk)
            if len(chunk) < BLOCK_SIZE:
                return self._join(chunk_ids), size

    def flush(self) -> None:
        self._publish_pack()
        if self._inline:
            self._objects.database.write_many(
                "INSERT OR IGNORE INTO objects (id, data) VALUES (?, ?)", self._inline.items()
            )
            self._inline, self._inline_size = {}, 0

    def abandon(self) -> None:
        if self._pack:
            self._pack.abandon()

    def _join(self, chunk_ids: list[bytes]) -> bytes:
        return chunk_ids[0] if len(chunk_ids) == 1 else self.put(b"".join(chunk_ids))

    def _publish_pack(self) -> None:
        if self._pack:
            self._pack.publish()
            self._pack = None


class Pack:
    """A pack file being written: objects end to end, found through the database."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._name = os.urandom(12).hex()
        self._path = f"{objects.pack_directory}/{self._name}"
        self._file: BinaryIO = open(self._path, "xb", buffering=BLOCK_SIZE)  # noqa: SIM115
        self._places: dict[bytes, tuple[int, int]] = {}
        self._written_back = 0
        self.size = 0

    def __contains__(self, object_id: bytes) -> bool:
        return object_id in self._places

    def add(self, object_id: bytes, data: bytes) -> None:
        self._file.write(data)
        self._places[object_id] = (self.size, len(data))
        self.size += len(data)
        if self.size - self._written_back >= _WRITEBACK_SIZE and hasattr(os, "posix_fadvise"):
            # This starts the disk early, so that `publish` has little left to wait for.
            os.posix_fadvise(self._file.fileno(), self._written_back, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self.size

    def publish(self) -> None:
        """Make this the home of its objects. It reaches the disk before any row names it."""
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        os.utime(self._objects.pack_directory)  # So that the quota counts it at its full size.
        sync_directory(self._objects.pack_directory)
        self._objects.database.write_many(
            "INSERT OR REPLACE INTO objects VALUES (?, NULL, ?, ?, ?)",
            ((object_id, self._name, *place) for object_id, place in sorted(self._places.items())),
        )

    def abandon(self) -> None:
        """Remove a pack that was not finished. One that was is left for `gc` to judge."""
        if not self._file.closed:
            os.unlink(self._path)
            self._file.raw.close()  # type: ignore[attr-defined]  # Skips a flush that may fail.


def _read_range(pack: int, start: int, length: int) -> bytes:
    """A damaged row or a bad sector gives nothing, which the object's hash then refuses."""
    try:
        return os.pread(pack, length, start)
    except (MemoryError, OverflowError):
        return b""
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EIO):
            raise
        return b""


def sync_directory(path: str | bytes) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
