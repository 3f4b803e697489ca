"""Bytes behind a mark that says whether they are deflated, as checkpoints and remotes keep them."""

import zlib

_RAW, _DEFLATED = b"r", b"z"
_SAMPLE = 2048


def compress(data: bytes | memoryview) -> bytes:
    """It is at most one byte longer. A sample spares the work for what would hardly shrink."""
    sample = data[:_SAMPLE]
    if len(zlib.compress(sample, 1)) <= 0.9 * len(sample):
        deflated = zlib.compress(data, 1)
        if len(deflated) <= len(data):
            return _DEFLATED + deflated
    return _RAW + data


def expand(mark: bytes, stored: bytes, limit: int = 0) -> bytes:
    """Damage gives wrong bytes or `zlib.error`, so check a hash. A `limit` of 0 is none."""
    return zlib.decompressobj().decompress(stored, limit) if mark == _DEFLATED else stored
