"""What passes between the host and the guest: JSON, and then any bytes."""

from __future__ import annotations

import json
import struct
import zlib

HOME = "/.forkback"
PROGRAM = f"{HOME}.pyz"
MARK = "forkback:"
"""Opens the line that holds a reply, as a login shell may print others."""
INLINE_SIZE = 24_000
"""A larger message travels as a file."""
CHUNK_SIZE = 256 * 1024

FRAME = struct.Struct("!BI")
"""The kind and the length of a piece of a job's output."""
STDOUT, STDERR, END = range(3)

_LARGEST = 1 << 30


def pack(fields: object, data: bytes = b"") -> bytes:
    return zlib.compress(json.dumps(fields).encode() + b"\n" + data, 1)


def unpack(message: bytes) -> tuple[bytes, bytes]:
    fields, _, data = zlib.decompressobj().decompress(message, _LARGEST).partition(b"\n")
    return fields, data


def as_text(name: bytes) -> str:
    """Any bytes, in a form that JSON holds."""
    return name.decode("latin-1")


def as_bytes(text: str) -> bytes:
    return text.encode("latin-1")
