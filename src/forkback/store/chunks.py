"""Cutting blocks into chunks by their content, so that bytes which only moved are not stored again.

A file is named by its fixed blocks, and an insertion gives every later block a new id. The cuts
between chunks move along with the bytes, so nearly all of those blocks are made of chunks that
the store already has. No id depends on where the cuts fall, so they may change in any release.
"""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

LEAST_CHUNK, _AVERAGE_CHUNK, LARGEST_CHUNK = 16 << 10, 64 << 10, 256 << 10
_CUT_AT_ONCE = 2 << 20
_MOST_EXTENTS = 32

_Offset = Annotated[int, Meta(ge=0, le=LARGEST_CHUNK)]


class Extent(Struct, frozen=True, array_like=True, gc=False):
    """A range of a chunk. The chunks at the two ends of a block are shared with its neighbours."""

    chunk_id: Annotated[bytes, Meta(min_length=32, max_length=32)]
    start: _Offset
    length: _Offset


ChunkList = list[Extent]
"""The extents that make up one block, in order."""

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Annotated[ChunkList, Meta(max_length=_MOST_EXTENTS)]).decode


class Cutter:
    """Cuts a run of new blocks as one stream, since a chunk may span the end of a block."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, int] = {}
        """The ids of the run's blocks so far, with their sizes."""
        self._chunks: list[tuple[bytes, int]] = []
        self._uncut = bytearray()

    def add(self, block_id: bytes, block: bytes, put: Callable[[memoryview], bytes]) -> None:
        """`put` stores a chunk and gives its id."""
        self.blocks[block_id] = len(block)
        self._uncut += block
        if len(self._uncut) >= _CUT_AT_ONCE:
            self._cut(put, is_last=False)

    def finish(self, put: Callable[[memoryview], bytes]) -> dict[bytes, ChunkList]:
        """Store the last chunks, and give the chunk list of each block."""
        self._cut(put, is_last=True)
        lists: dict[bytes, ChunkList] = {}
        chunks, chunk_id, start, end = iter(self._chunks), b"", 0, 0
        for block_id, lacking in self.blocks.items():
            extents = lists[block_id] = []
            while lacking:
                if start == end:
                    (chunk_id, end), start = next(chunks), 0
                length = min(lacking, end - start)
                extents.append(Extent(chunk_id, start, length))
                start, lacking = start + length, lacking - length
        return lists

    def _cut(self, put: Callable[[memoryview], bytes], *, is_last: bool) -> None:
        from pyfastcdc import FastCDC  # It is slow to import, and only large files need it.

        cdc = FastCDC(_AVERAGE_CHUNK, min_size=LEAST_CHUNK, max_size=LARGEST_CHUNK)
        chunks = list(cdc.cut_buf(self._uncut))
        # The last chunk ends where the bytes ran out, not where the content says, so it waits.
        self._uncut = bytearray(b"" if is_last else chunks.pop().data)
        self._chunks += ((put(chunk.data), chunk.length) for chunk in chunks)
