"""A short, stable name for any part of a request."""

from hashlib import sha256

import msgspec

from forkback.notices import as_text


def digest(*parts: object) -> str:
    return sha256(msgspec.msgpack.encode(parts, enc_hook=as_text)).hexdigest()[:32]
