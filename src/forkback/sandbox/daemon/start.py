"""Finds out what a process was started with, from the record that `start.c` left in its memory."""

import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forkback.sandbox.preload import compile_library
from forkback.sandbox.protocol import Check
from forkback.snapshot.store import Store

LIBRARY = "start.so"

_MARKER = b"forkback start 1"
_RECORD = struct.Struct("5L")
_LONGEST_TEXT = 8 << 20


class Start(NamedTuple):
    cwd: bytes
    argv: tuple[bytes, ...]
    environment: bytes
    umask: int
    pid: int
    """The process that was started. The one that holds the record may be a fork of it."""


def library(store: Store, *other_sources: Path) -> bytes | None:
    """A driver can add its own code, which saves every command from loading another library."""
    if sys.platform != "linux":
        return None
    # One segment fewer to map makes it quicker to load.
    options = ("-O", "-nostdlib", "-fno-stack-protector", "-Wl,-z,noseparate-code,-z,norelro")
    sources = [Path(__file__).with_name(name) for name in ("start.c", "nested.c")]
    return compile_library(store, [*sources, *other_sources], *options)


def check_restarts(store: Store) -> Check:
    if library(store):
        return Check("restarts", "ok", "a restart uses what a process was started with")
    detail = "a restart must guess how a program that changes its title or directory was started."
    if sys.platform == "linux":
        detail += " Install a C compiler (cc)."
    return Check("restarts", "warning", detail)


def read_start(proc: str) -> Start | None:
    """`proc` is the process's directory in /proc. None if it did not load the library."""
    with suppress(OSError, ValueError, OverflowError, KeyError, struct.error):
        with open(f"{proc}/maps", "rb", 0) as maps:
            *before, _ = maps.readall().split(f"/{LIBRARY}\n".encode())
        lines = (text.rpartition(b"\n")[2] for text in before)
        [span] = (line.split()[0] for line in lines if b" rw-p " in line)
        first, end = (int(address, 16) for address in span.split(b"-"))
        with open(f"{proc}/mem", "rb", 0) as memory:
            data = os.pread(memory.fileno(), end - first, first)
            fields = _RECORD.unpack_from(data, data.index(_MARKER) + len(_MARKER))
            address, size, argument_count, pid, umask = fields
            text = os.pread(memory.fileno(), min(size, _LONGEST_TEXT), address)
        cwd, *argv, environment = text.split(b"\0", argument_count + 1)
        if argv:
            return Start(cwd, tuple(argv), environment, umask & 0o777, pid)
    return None
