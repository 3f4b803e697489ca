"""Pack files, which hold the objects of large writes end to end. The database says where."""

import errno
import os
from typing import BinaryIO

import msgspec

from forkback.store.database import Database
from forkback.store.disk import sync_directory

_BUFFER_SIZE = 256 << 10
_WRITEBACK_SIZE = 8 << 20


class Pack:
    """A pack file that is being written."""

    def __init__(self, database: Database, directory: str) -> None:
        self._database = database
        self._directory = directory
        self._name = os.urandom(12).hex()
        self._path = f"{directory}/{self._name}"
        self._file: BinaryIO = open(self._path, "xb", buffering=_BUFFER_SIZE)  # noqa: SIM115
        self._rows: dict[bytes, tuple[int, int, bytes, int | None]] = {}
        self._written_back = 0
        self.size = 0

    def __contains__(self, object_id: bytes) -> bool:
        return object_id in self._rows

    def add(self, object_id: bytes, codec: bytes, stored: bytes, size: int | None) -> None:
        self._file.write(stored)
        self._rows[object_id] = (self.size, len(stored), codec, size)
        self.size += len(stored)
        if self.size - self._written_back >= _WRITEBACK_SIZE and hasattr(os, "posix_fadvise"):
            # This starts the disk early, so that `publish` has little left to wait for.
            os.posix_fadvise(self._file.fileno(), self._written_back, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self.size

    def publish(self) -> None:
        """Make this the home of its objects. It reaches the disk before any row names it."""
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        os.utime(self._directory)  # The quota counts the packs again when this time changes.
        sync_directory(self._directory)
        self._database.write_many(
            "INSERT OR REPLACE INTO objects VALUES (?, NULL, ?, ?, ?, ?, ?)",
            ((object_id, self._name, *row) for object_id, row in sorted(self._rows.items())),
        )

    def abandon(self) -> None:
        """Remove a pack that was not finished. One that was is left for `gc` to judge."""
        if not self._file.closed:
            os.unlink(self._path)
            # Closing the buffer would flush it, which fails again on a full disk.
            self._file.raw.close()  # type: ignore[attr-defined]


def repack(database: Database, directory: str) -> None:
    """Remove the packs that no row names, and rewrite those that hold anything dead."""
    database.sync()  # A power cut must not bring back rows that name a removed pack.
    live = dict(database.rows("SELECT pack, SUM(length) FROM objects GROUP BY pack"))
    # The emptiest go first, so that on a full disk each makes room for the next.
    wasteful: dict[str, list[tuple[bytes, int, int, bytes, int | None]]] = {
        name: []
        for name in sorted(os.listdir(directory), key=lambda name: live.get(name, 0))
        if name not in live or live[name] < os.path.getsize(f"{directory}/{name}")
    }
    # One query serves all packs, as no index leads from a pack to its objects.
    for row in database.rows(
        "SELECT pack, id, start, length, codec, size FROM objects "
        "WHERE pack IN (SELECT value FROM json_each(?)) ORDER BY start",
        msgspec.json.encode([*wasteful.keys() & live.keys()]).decode(),
    ):
        wasteful[row[0]].append(row[1:])
    for name, rows in wasteful.items():
        if rows:
            pack = Pack(database, directory)
            try:
                with open(f"{directory}/{name}", "rb") as old:
                    for object_id, start, length, codec, size in rows:
                        pack.add(object_id, codec, os.pread(old.fileno(), length, start), size)
                pack.publish()
            finally:
                pack.abandon()
            database.sync()
        os.unlink(f"{directory}/{name}")


def read_range(pack: int, start: int, length: int) -> bytes:
    """A damaged row or a bad sector gives nothing, which the object's hash then refuses."""
    try:
        return os.pread(pack, length, start)
    except (MemoryError, OverflowError):
        return b""
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EIO):
            raise
        return b""
