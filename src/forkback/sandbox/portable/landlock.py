"""Confines a Linux process and all that it starts, with no privilege and no namespace."""

import ctypes
import errno
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

from forkback.sandbox.libc import checked, forbid_new_privileges, libc, limit_capabilities, prctl

ALLOWS_RENAMES, STOPS_TRUNCATION, STOPS_SIGNALS, CLOSES_SOCKETS = 2, 3, 6, 9
"""The version of Landlock's interface that brought each of these."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST = 1, 2, 4, 8
_MAKE_DEVICES, _FIRST_RIGHTS = 1 << 6 | 1 << 11, (1 << 13) - 1
_REFER, _TRUNCATE, _CONNECT = 1 << 13, 1 << 14, 1 << 16
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SIGNALS_AND_ABSTRACT_SOCKETS = 3
_READ_ONLY, _READ_WRITE = 1, 2
_SET_SECCOMP = 22
_FOR_PACKAGE_MANAGERS = (0, 1, 3, 4, 5, 6, 7, 10)
"""The capabilities that root keeps: over owners, modes, users, signals and low ports."""
_PROCESSORS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
"""For each processor, its number in seccomp's data, and that of its `socket` call."""
_IO_URING_SETUP = 425


def version() -> int:
    if sys.platform != "linux":
        return 0
    return max(int(libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)), 0)


def can_close_network() -> bool:
    return os.uname().machine in _PROCESSORS and sys.maxsize > 1 << 32


def confine(rules: Mapping[str, int], interface: int, *, offline: bool) -> None:
    """Limit this process and its children, for good, to the `Access` in `rules` for each path."""
    handled = _FIRST_RIGHTS
    later = {ALLOWS_RENAMES: _REFER, STOPS_TRUNCATION: _TRUNCATE, CLOSES_SOCKETS: _CONNECT}
    handled |= sum(right for since, right in later.items() if interface >= since)
    scopes = _SIGNALS_AND_ABSTRACT_SOCKETS if interface >= STOPS_SIGNALS else 0
    attributes = struct.pack("3Q", handled, 0, scopes)
    size = ctypes.c_size_t(len(attributes))
    ruleset = checked(libc.syscall(_CREATE_RULESET, attributes, size, 0), "making Landlock rules")
    # Tools list the folders above their own, and Landlock extends a folder's rights to all below
    # it. So every folder can be listed.
    _allow(ruleset, "/", _LIST)
    rights = {_READ_ONLY: _EXECUTE | _READ_FILE, _READ_WRITE: handled & ~(_MAKE_DEVICES | _CONNECT)}
    for level, granted in rights.items():
        closed = {path for path, access in rules.items() if access < level}
        for top in rules.keys() - closed:
            if os.path.realpath(top) == top:  # An earlier step may have left a link on the way.
                for path in _around(top, closed):
                    _allow(ruleset, path, granted)
    forbid_new_privileges()
    checked(libc.syscall(_RESTRICT_SELF, ruleset, 0), "enforcing Landlock rules")
    os.close(ruleset)
    limit_capabilities(_FOR_PACKAGE_MANAGERS)
    if offline and can_close_network():
        _close_network()


def _around(path: str, closed: set[str]) -> Iterator[str]:
    """Landlock can only grant, so name everything around the closed paths within this one."""
    prefix = path.rstrip("/") + "/"
    if not (below := {inner for inner in closed if inner.startswith(prefix)}):
        yield path
        return
    if os.path.islink(path):
        return
    try:
        names = os.listdir(path)
    except OSError:
        return
    for child in (prefix + name for name in names):
        if child not in below:
            yield from _around(child, below)


def _allow(ruleset: int, path: str, rights: int) -> None:
    with suppress(OSError):  # A path that is gone or out of reach simply stays closed.
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISDIR(os.stat(descriptor).st_mode):
                rights &= _OF_A_FILE
            libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        finally:
            os.close(descriptor)


def _close_network() -> None:
    """Landlock knows only ports, so a seccomp filter refuses every socket but a Unix one."""
    processor, socket_call = _PROCESSORS[os.uname().machine]
    load, if_equal, if_at_least, give = 0x20, 0x15, 0x35, 0x06
    call, architecture, first_argument = 0, 4, 16
    allow, refuse = 0x7FFF0000, 0x50000 | errno.EACCES
    program = (  # A test is followed by how many lines to skip if it holds, and if it does not.
        (load, 0, 0, architecture),
        (if_equal, 0, 7, processor),  # A 32-bit program has other numbers for its calls.
        (load, 0, 0, call),
        (if_at_least, 5, 0, 1 << 30),  # So has an x32 program, which sets this bit.
        (if_equal, 4, 0, _IO_URING_SETUP),  # A ring can make sockets without a system call.
        (if_equal, 0, 2, socket_call),
        (load, 0, 0, first_argument),
        (if_equal, 0, 1, socket.AF_UNIX),
        (give, 0, 0, allow),
        (give, 0, 0, refuse),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    prctl(_SET_SECCOMP, 2, ctypes.addressof(header))
