"""Restores memory protection keys, which V8 and other compilers use to guard generated code.

CRIU restores each thread's rights to the keys, but neither which keys a process has allocated nor
which memory carries them. A restored process would fail at its next `pkey_mprotect`.

The kernel does not show which keys are allocated. But a child inherits them, and every restored
process is a child of CRIU that executes no program. So CRIU is made to allocate them all. If a
restored process asks for one more, it gets the answer that a processor without keys gives.
"""

import mmap
import re
from collections.abc import Iterator
from functools import cache

from forkback.sandbox.linux.checkpoints import tracee

KeyedRange = tuple[int, int, int, int]
"""The arguments of `pkey_mprotect`: a start, a length, a protection and a key."""

_PKEY_MPROTECT, _PKEY_ALLOC = 329, 330
_DISABLE_ACCESS = 1
_PROTECTIONS = {ord("r"): mmap.PROT_READ, ord("w"): mmap.PROT_WRITE, ord("x"): mmap.PROT_EXEC}
_RANGE_OR_KEY = re.compile(rb"\n(?:(\w++)-(\w+) (...)|ProtectionKey: +([1-9]\d*))")


@cache
def are_available() -> bool:
    with open("/proc/self/smaps", "rb") as smaps:
        return b"\nProtectionKey:" in smaps.read(4096)


def keyed_ranges(smaps: bytes) -> Iterator[KeyedRange]:
    """The mappings in a process's smaps file that carry another key than the default one."""
    start = end = protection = 0
    for first, last, permissions, key in _RANGE_OR_KEY.findall(b"\n" + smaps):
        if key:
            yield start, end - start, protection, int(key)
        else:
            start, end = int(first, 16), int(last, 16)
            protection = sum(_PROTECTIONS.get(letter, 0) for letter in permissions)


def allocate_all(pid: int) -> None:
    """Give every key to a child that called `tracee.stop_after_exec`, and let it run."""
    with tracee.once_stopped(pid) as process:
        while process.call(_PKEY_ALLOC, 0, _DISABLE_ACCESS) >= 0:
            pass


def assign(pid: int, ranges: list[KeyedRange]) -> bool:
    """Put the keys back on a stopped process's memory, and return whether that worked."""
    if not tracee.IS_SUPPORTED:
        return False
    with tracee.attached(pid) as process:
        return all(process.call(_PKEY_MPROTECT, *keyed) == 0 for keyed in ranges)
