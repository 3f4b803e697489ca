"""The C library, and the Linux calls in it with which both local drivers drop privileges."""

import ctypes
import os
import struct
from collections.abc import Collection

_SET_SUBREAPER, _NO_NEW_PRIVILEGES = 36, 38
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, what: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
    return result


def prctl(option: int, first: int, second: int = 0) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))), "prctl")


def adopt_orphans() -> None:
    prctl(_SET_SUBREAPER, 1)


def forbid_new_privileges() -> None:
    """Have the kernel ignore setuid bits and file capabilities, here and in every descendant."""
    prctl(_NO_NEW_PRIVILEGES, 1)


def limit_capabilities(kept: Collection[int], *, inheritable: bool = False) -> None:
    """Give up all other capabilities. Only `inheritable` ones can pass to another program."""
    # The kernel lists the low halves of the effective, permitted and inheritable sets first.
    header, sets = ctypes.create_string_buffer(_CAPABILITY_HEADER), (ctypes.c_uint32 * 6)()
    high, low = divmod(sum(1 << capability for capability in kept), 1 << 32)
    checked(libc.capget(header, sets), "reading capabilities")
    sets[:] = [*(half & low for half in sets[:3]), *(half & high for half in sets[3:])]
    if inheritable:
        sets[2], sets[5] = low, high
    checked(libc.capset(header, sets), "setting capabilities")
