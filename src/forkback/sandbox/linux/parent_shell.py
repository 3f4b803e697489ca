"""How init starts the parent of all commands, which keeps only the capabilities that they may."""

import ctypes
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import NoReturn

from forkback.sandbox.libc import adopt_orphans, checked
from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.children import Program, execute, until_exec
from forkback.sandbox.linux.mounts.rootfs import CONTROL

_STREAMS = (f"{CONTROL}/jobs", f"{CONTROL}/results", "/dev/null")
_Strings = ctypes.c_char_p * 16


@cache
def load(path: str) -> ctypes.CDLL | None:
    """Load `parent_shell.c` in the parent of inits, since no init can reach the host's files."""
    with suppress(OSError):  # It may be on a mount with `noexec`.
        library = ctypes.CDLL(path, use_errno=True)
        library.start.restype = ctypes.c_int
        return library
    return None


def start(
    library: ctypes.CDLL | None,
    program: Program,
    capabilities: Collection[int],
    last_pid: int,
    first_pids: tuple[int, int],
) -> int:
    """Give its id. Its children's start at the second of `first_pids`, or else at the first.

    `last_pid` is the open file in which the kernel keeps the id that it last gave out.
    """
    usual, wanted = (b"%d" % (pid - 1) for pid in first_pids)
    if library:
        argv, variables = program
        pid = library.start(
            _strings(argv),
            _strings(f"{name}={value}" for name, value in variables.items()),
            _strings(_STREAMS),
            last_pid,
            _strings((usual, wanted)),
            ctypes.c_ulong(sum(1 << number for number in capabilities)),
            _clears_groups(capabilities),
        )
        return checked(pid, "starting a shell")
    if not (pid := os.fork()):
        with until_exec():
            adopt_orphans()
            os.pwrite(last_pid, usual, 0)
            with suppress(OSError):  # A limit on processes also limits their ids.
                os.pwrite(last_pid, wanted, 0)
            become(program, capabilities)
    return int(pid)


def become(program: Program, capabilities: Collection[int]) -> NoReturn:
    os.setsid()
    os.chdir("/")
    for stream, path in enumerate(_STREAMS):
        os.dup2(os.open(path, os.O_WRONLY if stream else os.O_RDWR), stream)
    if _clears_groups(capabilities):
        os.setgroups([])
    kernel.keep_only(capabilities)
    execute(program)


def _clears_groups(capabilities: Collection[int]) -> bool:
    """A plain user's own groups have no number in an image."""
    return kernel.SET_USER in capabilities and not kernel.IS_ROOT


def _strings(texts: Iterable[str | bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """A list for C, which ends in a null pointer. Making a type for each length would be slow."""
    return _Strings(*map(os.fsencode, texts), None)
