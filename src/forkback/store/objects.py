"""Bytes under their SHA-256, which is checked on every read.

An object is stored whole, in the database or in a pack file, or as a list of chunks that are.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from msgspec import DecodeError

from forkback.errors import ForkbackError
from forkback.store import chunks
from forkback.store.blocks import BLOCK_SIZE, read_blocks, with_ids
from forkback.store.chunks import ChunkList, Cutter
from forkback.store.compression import RAW, Compressor, expand
from forkback.store.database import Database
from forkback.store.packs import Pack, read_range

ID_SIZE = 32

_INLINE_BUDGET = 1 << 20
_PACK_SIZE = 256 << 20


class DamagedError(ForkbackError):
    """A stored object is missing, or does not match its hash."""


def _damaged(object_id: bytes, problem: str = "damaged") -> DamagedError:
    return DamagedError(
        f"Stored object {object_id.hex()[:16]} is {problem}. "
        "Run `forkback fsck` to see what is affected."
    )


class Objects:
    """Reads objects, and checks every one against its name."""

    def __init__(self, database: Database, pack_directory: str) -> None:
        self.database = database
        self.pack_directory = pack_directory

    def __contains__(self, object_id: bytes) -> bool:
        return self.is_whole(object_id) or self.is_cut(object_id)

    def is_whole(self, object_id: bytes) -> bool:
        """Whether it is stored in one piece. A chunk must be, so that chunk lists never nest."""
        return bool(self.database.rows("SELECT 1 FROM objects WHERE id = ?", object_id))

    def whole_among(self, object_ids: Collection[bytes]) -> list[bytes]:
        """Those of a few hundred objects that are stored in one piece."""
        marks = ",".join("?" * len(object_ids))
        return self.database.column(f"SELECT id FROM objects WHERE id IN ({marks})", *object_ids)

    def is_cut(self, object_id: bytes) -> bool:
        return bool(self.database.rows("SELECT 1 FROM chunk_lists WHERE id = ?", object_id))

    def ids(self) -> list[bytes]:
        """Every object, in the order that is quickest to read."""
        whole = self.database.column("SELECT id FROM objects ORDER BY pack, start")
        return [*dict.fromkeys(whole + self.database.column("SELECT id FROM chunk_lists"))]

    def size(self, object_id: bytes) -> int | None:
        query = "SELECT coalesce(size, length, length(data)) FROM objects WHERE id = ?"
        size: int | None = self.database.value(query, object_id)
        if size is None and (extents := self.chunk_list(object_id)):
            return sum(extent.length for extent in extents)
        return size

    def get(self, object_id: bytes) -> bytes:
        try:
            try:
                data = self._fetch(object_id)
            except FileNotFoundError:  # `gc` may have just moved it to another pack.
                data = self._fetch(object_id)
        except FileNotFoundError as error:
            raise _damaged(object_id, "unreadable") from error
        except TypeError as error:  # A value in its row has the wrong type.
            raise _damaged(object_id) from error
        if not isinstance(data, bytes) or sha256(data).digest() != object_id:
            raise _damaged(object_id)
        return data

    def get_many(self, object_ids: Collection[bytes]) -> dict[bytes, bytes]:
        """Read a few hundred small objects at once. For any that it leaves out, call `get`."""
        with suppress(FileNotFoundError):
            found = self._read_whole(object_ids)
            return {key: data for key, data in found.items() if sha256(data).digest() == key}
        return {}

    def chunk_list(self, object_id: bytes) -> ChunkList:
        """The extents that an object is made of, or none if it was not cut."""
        stored = self.database.value("SELECT extents FROM chunk_lists WHERE id = ?", object_id)
        try:
            return [] if stored is None else chunks.decode(stored)
        except (DecodeError, TypeError) as error:
            raise _damaged(object_id) from error

    def assemble(self, extents: ChunkList) -> bytes:
        """The bytes of a chunk list. They are not checked, so compare their hash with its id."""
        found = self._read_whole({extent.chunk_id for extent in extents})
        return b"".join(
            memoryview(found.get(extent.chunk_id, b""))[extent.start :][: extent.length]
            for extent in extents
        )

    def block_ids(self, content_id: bytes, size: int) -> list[bytes]:
        """The objects that make up some content, in order."""
        return [content_id] if size <= BLOCK_SIZE else split_listing(self.get(content_id))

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

    def retain(self, object_ids: set[bytes]) -> None:
        """Delete the rows of all objects but these and their chunks. `repack` frees the packs."""
        cut = set(self.database.column("SELECT id FROM chunk_lists"))
        used = {extent.chunk_id for each in cut & object_ids for extent in self.chunk_list(each)}
        dead = set(self.database.column("SELECT id FROM objects")) - object_ids - used
        with self.database.transaction() as connection:
            connection.executemany("DELETE FROM chunk_lists WHERE id = ?", zip(cut - object_ids))
            connection.executemany("DELETE FROM objects WHERE id = ?", zip(dead))

    def _fetch(self, object_id: bytes) -> bytes:
        if whole := self._read_whole((object_id,)):
            return whole.get(object_id, b"")
        if extents := self.chunk_list(object_id):
            return self.assemble(extents)
        raise _damaged(object_id, "missing")

    def _read_whole(self, object_ids: Collection[bytes]) -> dict[bytes, bytes]:
        marks = ",".join("?" * len(object_ids))
        rows = self.database.rows(
            f"SELECT id, data, pack, start, length, codec, size FROM objects WHERE id IN ({marks})",
            *object_ids,
        )
        found, packs = {}, {}
        try:
            for object_id, stored, pack, start, length, codec, size in rows:
                if pack is not None:
                    if pack not in packs:
                        packs[pack] = os.open(f"{self.pack_directory}/{pack}", os.O_RDONLY)
                    stored = read_range(packs[pack], start, length)
                found[object_id] = expand(codec, stored, size)
        finally:
            for descriptor in packs.values():
                os.close(descriptor)
        return found


def split_listing(listing: bytes) -> list[bytes]:
    return [listing[start : start + ID_SIZE] for start in range(0, len(listing), ID_SIZE)]


class Batch:
    """New objects on their way in. An ordinary step fits in the database and waits for no disk."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self._inline: dict[bytes, tuple[bytes, bytes, int]] = {}
        """The codec, stored bytes and size of each object that goes into the database."""
        self._inline_size = 0
        self._pack: Pack | None = None
        self._compressor = Compressor(objects.whole_among)
        self._cutter = Cutter()
        self._chunk_lists: dict[bytes, ChunkList] = {}

    def put(self, data: bytes | memoryview, *, inline: bool = False) -> bytes:
        """Add one object, whole.

        Pass `inline` for trees and records. They stay uncompressed, as every command reads some,
        and `get` can read them back before the batch ends.
        """
        object_id = sha256(data).digest()
        if inline:
            self._inline[object_id] = (RAW, bytes(data), len(data))
        elif not self._holds(object_id):
            for compressed in self._compressor.add(object_id, data):
                self._add(*compressed)
        return object_id

    def get(self, object_id: bytes) -> bytes:
        if object_id in self._compressor.waiting:
            return bytes(self._compressor.waiting[object_id])
        row = self._inline.get(object_id)
        return expand(*row) if row else self.objects.get(object_id)

    def put_content(self, data: bytes) -> bytes:
        """Add content of any size, and give its content id."""
        if len(data) < BLOCK_SIZE:
            return self.put(data)
        starts = range(0, len(data), BLOCK_SIZE)
        return self._put_blocks(data[start : start + BLOCK_SIZE] for start in starts)[0]

    def put_file(self, descriptor: int) -> tuple[bytes, int]:
        """Add what is left to read from a file, and give its content id and size."""
        return self._put_blocks(read_blocks(descriptor))

    def put_block(self, block: bytes, block_id: bytes = b"") -> bytes:
        """Add one block of a file. New blocks that are put one after another are cut as one run."""
        if len(block) <= chunks.LEAST_CHUNK and not self._cutter.blocks:
            return self.put(block)
        block_id = block_id or sha256(block).digest()
        is_pending = block_id in self._cutter.blocks or block_id in self._chunk_lists
        if is_pending or self._is_whole(block_id) or self.objects.is_cut(block_id):
            self._end_run()
        else:
            self._cutter.add(block_id, block, self.put)
        return block_id

    def put_chunk_list(self, block_id: bytes, extents: ChunkList) -> None:
        """Add a block whose chunks are in the store or in this batch."""
        if not self._is_whole(block_id):  # A block may be a single chunk.
            self._chunk_lists[block_id] = extents

    def flush(self) -> None:
        self._end_run()
        for compressed in self._compressor.finish():
            self._add(*compressed)
        self._publish_pack()
        if not (self._inline or self._chunk_lists):
            return
        with self.objects.database.transaction() as connection:
            connection.executemany(
                "INSERT OR IGNORE INTO objects (id, codec, data, size) VALUES (?, ?, ?, ?)",
                ((object_id, *row) for object_id, row in self._inline.items()),
            )
            connection.executemany(
                "INSERT OR IGNORE INTO chunk_lists VALUES (?, ?)",
                ((key, chunks.encode(extents)) for key, extents in self._chunk_lists.items()),
            )
        self._inline, self._inline_size, self._chunk_lists = {}, 0, {}

    def abandon(self) -> None:
        if self._pack:
            self._pack.abandon()

    def _holds(self, object_id: bytes) -> bool:
        return (
            object_id in self._inline
            or object_id in self._compressor.waiting
            or object_id in (self._pack or ())
        )

    def _is_whole(self, object_id: bytes) -> bool:
        return self._holds(object_id) or self.objects.is_whole(object_id)

    def _add(self, object_id: bytes, codec: bytes, stored: bytes, size: int) -> None:
        if self._inline_size + size <= _INLINE_BUDGET:
            self._inline[object_id] = (codec, stored, size)
            self._inline_size += size
            return
        self._pack = self._pack or Pack(self.objects.database, self.objects.pack_directory)
        self._pack.add(object_id, codec, stored, size)
        if self._pack.size >= _PACK_SIZE:
            self._publish_pack()

    def _put_blocks(self, blocks: Iterator[bytes]) -> tuple[bytes, int]:
        block_ids, size = [], 0
        for block, block_id in with_ids(blocks):
            block_ids.append(self.put_block(block, block_id))
            size += len(block)
        self._end_run()
        return (block_ids[0] if len(block_ids) == 1 else self.put(b"".join(block_ids))), size

    def _end_run(self) -> None:
        if self._cutter.blocks:
            cutter, self._cutter = self._cutter, Cutter()
            for block_id, extents in cutter.finish(self.put).items():
                self.put_chunk_list(block_id, extents)

    def _publish_pack(self) -> None:
        if self._pack:
            self._pack.publish()
            self._pack = None
