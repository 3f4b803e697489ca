"""Reading the paths in a Git index, where there may be no repository for Git itself to open."""

import struct
from collections.abc import Iterator
from contextlib import suppress

_HEADER = struct.Struct("!4sII")
_STATUS_SIZE = 40
_EXTENDED = 0x4000


def indexed_paths(index: bytes, hash_size: int = 20) -> Iterator[bytes]:
    """It reads versions 2 to 4, and stops where the index is damaged."""
    with suppress(struct.error, ValueError, IndexError):
        signature, version, count = _HEADER.unpack_from(index)
        start, path = _HEADER.size, b""
        for _ in range(count if signature == b"DIRC" else 0):
            position = start + _STATUS_SIZE + hash_size
            (flags,) = struct.unpack_from("!H", index, position)
            position += 4 if flags & _EXTENDED else 2
            if version < 4:
                end = index.index(b"\0", position)
                path = index[position:end]
                start += (end - start + 8) & ~7  # Zeros pad an entry to a multiple of 8 bytes.
            else:  # A path is given as how much to drop from the last one, and what to add.
                dropped, position = _varint(index, position)
                end = index.index(b"\0", position)
                path, start = path[: len(path) - dropped] + index[position:end], end + 1
            yield path


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """A number in Git's own encoding, and the position after it."""
    value = -1
    for end in range(position + 1, position + 5):
        value = (value + 1) << 7 | data[end - 1] & 0x7F
        if data[end - 1] < 0x80:
            return value, end
    raise ValueError("No path is that long.")
