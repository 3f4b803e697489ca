"""How a plain user's snapshots hold the owners of the files in an image.

The user stands for the image's root. Any other owner is recorded in an extended attribute. With
one id, `one_id.c` keeps that attribute on the file itself. With subordinate ids the owner is real,
and the daemon translates between the two, so a snapshot does not depend on the machine's ranges.
"""

import os
import struct
from contextlib import suppress
from functools import cache

XATTR = b"user.forkback.owner"
OFFSET, COUNT = 2_000_000_000, 65_535
"""The daemon sees an image's ids from 1 to `COUNT` at this offset, clear of the user's own."""

_PAIR = struct.Struct("2I")


@cache
def are_real() -> bool:
    """Whether this is a daemon that has subordinate ids. Its inits inherit the answer."""
    with suppress(OSError), open("/proc/self/uid_map", "rb") as users:
        return b"%d" % (OFFSET + 1) in users.read().split()[::3]
    return False


def pack(uid: int, gid: int) -> bytes:
    return _PAIR.pack(uid, gid)


def in_image(seen: int) -> int:
    """The image's number for an id as the daemon sees it."""
    return seen - OFFSET if OFFSET < seen <= OFFSET + COUNT else 0


def recorded(status: os.stat_result) -> bytes | None:
    """The attribute's value for a file that has a subordinate owner or group."""
    owner = in_image(status.st_uid), in_image(status.st_gid)
    return pack(*owner) if any(owner) and are_real() else None


def to_give(value: bytes | None) -> tuple[int, int] | None:
    """The real owner for an attribute's value, if this process can give it to a file."""
    if not (value and len(value) == _PAIR.size and are_real()):
        return None
    uid, gid = _PAIR.unpack(value)
    if max(uid, gid) > COUNT:
        return None
    return OFFSET + uid if uid else os.geteuid(), OFFSET + gid if gid else os.getegid()
