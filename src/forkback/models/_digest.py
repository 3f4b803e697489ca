"""A short, stable name for any part of a request."""

from hashlib import sha256

import msgspec


def digest(*parts: object) -> str:
    return sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]
