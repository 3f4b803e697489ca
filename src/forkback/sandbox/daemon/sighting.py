"""Looks at a live process, to find out how it was started."""

import os
import re
import stat
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forkback.sandbox.daemon.start import read_start
from forkback.snapshot import owners
from forkback.snapshot.snapshot import User

_REAL_USER, _EFFECTIVE_USER, _REAL_GROUP, _EFFECTIVE_GROUP = 11, 12, 13, 14
"""Keys of the auxiliary vector, which the kernel fills in when it starts a program."""
_LONGEST_ARGUMENT, _MOST_ARGUMENTS = 1 << 17, 1 << 10
_PRETENDED_ID = re.compile(rb"Max (file locks|resident set) +(\d{19,20}) ")
_LARGEST_PRETENDED_ID = (1 << 21) - 1
_KEEP_THE_DIRECTORY = (b"nohup", b"setsid")


class Sighting(NamedTuple):
    executable: bytes
    argv: tuple[bytes, ...]
    environment: bytes | None
    """None if it cannot be seen."""
    cwd: bytes
    log: bytes = b""
    user: User | None = None
    """None stands for the sandbox's own user."""
    root: bytes = b""
    umask: int | None = None
    started_pid: int = 0
    """The process that was started, if that is known. This one may be a fork of it."""
    is_titled: bool = False
    """It has written a title over its arguments, and they could not be recovered."""


def sight(proc: str) -> Sighting:
    """`proc` is the process's directory in Linux's /proc."""
    executable, cwd, root = (_link(f"{proc}/{name}") for name in ("exe", "cwd", "root"))
    if start := read_start(proc):
        if os.path.isdir(os.fsencode(f"{proc}/root") + start.cwd):
            cwd = start.cwd
        seen = Sighting(executable, start.argv, start.environment, cwd)
        seen = seen._replace(umask=start.umask, started_pid=start.pid)
    else:
        argv = tuple(_read(f"{proc}/cmdline").removesuffix(b"\0").split(b"\0"))
        environment = _read(f"{proc}/environ")
        # A title may run on into the variables, and the rest of them is then filled with blanks.
        is_wiped = environment.endswith((b"\0\0", b"  \0")) and b"PATH=" not in environment
        seen = Sighting(executable, argv, None if is_wiped else environment, cwd)
        if has_title(seen) and (moved := _moved_arguments(proc)) is not None:
            seen = seen._replace(argv=(argv[0].partition(b" ")[0].rstrip(b":"), *moved))
        seen = seen._replace(is_titled=has_title(seen))
        seen = seen._replace(cwd=likely_directory(seen, os.fsencode(f"{proc}/root")))
    # A program that lies outside its root changed that root itself, and will do so again.
    if executable.startswith(root + b"/") and root:
        seen = seen._replace(root=root)
    return seen._replace(log=log_of(proc), user=_user(proc, is_guess=seen.is_titled))


def log_of(proc: str) -> bytes:
    """The file that a process writes its standard output to, if it is one."""
    with suppress(OSError):
        is_for_writing = os.lstat(output := f"{proc}/fd/1").st_mode & stat.S_IWUSR
        if is_for_writing and os.path.isfile(output):
            return _link(output)
    return b""


def likely_directory(seen: Sighting, root: bytes = b"") -> bytes:
    """Where a process began, for want of a record: where its arguments name files.

    `$PWD` says so if a shell started it, but is stale if its parent changed directory first.
    """
    pairs = (seen.environment or b"").split(b"\0")
    variables = dict(pair.split(b"=", 1) for pair in pairs if b"=" in pair)
    if b"PWD" in variables:
        candidates = [seen.cwd, variables[b"PWD"]]
        # bash puts the program that it runs in `$_`.
        direct = (os.path.basename(seen.argv[0]), *_KEEP_THE_DIRECTORY)
        if seen.cwd == b"/" or os.path.basename(variables.get(b"_", b"")) in direct:
            candidates.reverse()
    else:
        above = Path(os.fsdecode(seen.cwd)).parents[:-1]
        candidates = [seen.cwd, *map(os.fsencode, above)]
    paths = [argument.rpartition(b"=")[2] for argument in seen.argv]
    relative = [path for path in paths if path and not os.path.isabs(path)]

    def evidence(directory: bytes) -> tuple[bool, list[bool]]:
        """An argument may name the folder that it moved to. Else the earliest counts most."""
        named = [os.path.normpath(os.path.join(directory, path)) for path in relative]
        was_sent_there = directory != seen.cwd and seen.cwd in named
        return was_sent_there, [os.path.lexists(root + path) for path in named]

    return max(candidates, key=evidence)


def has_title(seen: Sighting) -> bool:
    """Whether it has written a title over its arguments, as Redis, nginx and npm do."""
    first, *rest = seen.argv
    is_a_phrase = b" " in first and not first.endswith(os.path.basename(seen.executable))
    return not any(rest) and (is_a_phrase or len(rest) > 1)


def _moved_arguments(proc: str) -> tuple[bytes, ...] | None:
    """The arguments after the first, if the process copied them away to make room for its title.

    Redis does, and points the original `argv`, at the start of its stack, to the copies.
    """
    with suppress(OSError, IndexError, OverflowError), open(f"{proc}/mem", "rb", 0) as memory:
        fields = _read(f"{proc}/stat").rpartition(b")")[2].split()
        stack, overwritten = int(fields[25]), range(int(fields[45]), int(fields[48]))
        words = os.pread(memory.fileno(), _MOST_ARGUMENTS * struct.calcsize("P"), stack)
        count, _, *pointers = memoryview(words).cast("P")
        pointers = pointers[: count - 1]
        if all(pointer and pointer not in overwritten for pointer in pointers):
            copies = (os.pread(memory.fileno(), _LONGEST_ARGUMENT, at) for at in pointers)
            return tuple(copy.partition(b"\0")[0] for copy in copies)
    return None


def _user(proc: str, *, is_guess: bool) -> User | None:
    """The user to restart a process as. This comes from the kernel, so no process can forge it."""
    inside: Callable[[int], int]
    if owners.are_real():
        own, inside, namespace = User(0, 0), owners.in_image, f"{proc}/../1/ns/user"
    elif os.geteuid() == 0:
        own = User(0, os.getegid(), tuple(sorted(os.getgroups())))
        inside, namespace = int, "/proc/self/ns/user"
    else:
        return _pretended_user(proc)
    rows = {name: rest for name, *rest in map(bytes.split, _read(f"{proc}/status").splitlines())}
    if not rows:
        return None
    groups = tuple(sorted(inside(int(group)) for group in rows[b"Groups:"]))
    user = User(inside(int(rows[b"Uid:"][1])), inside(int(rows[b"Gid:"][1])), groups)
    if owners.are_real() and not (user.uid or user.gid):
        return None
    # A program that gave up root by itself needs root to start, and gives it up again if its
    # arguments are right. In a user namespace of its own, its ids at the start mean something else.
    if not is_guess and _link(f"{proc}/ns/user") == _link(namespace):
        with suppress(KeyError, struct.error):
            vector = dict(struct.iter_unpack("2L", _read(f"{proc}/auxv")))
            uid = vector[_REAL_USER] or vector[_EFFECTIVE_USER]
            gid = vector[_REAL_GROUP] or vector[_EFFECTIVE_GROUP]
            user = User(uid, gid, own.groups if uid == 0 != user.uid else groups)
    return None if user == own else user


def _pretended_user(proc: str) -> User | None:
    """The user whom an image's `one_id.c` shows to a process. It keeps the ids in two limits."""
    limits = dict(_PRETENDED_ID.findall(_read(f"{proc}/limits")))
    if b"file locks" not in limits:
        return None
    uid, gid = (
        ~int(limits.get(name, -1)) & _LARGEST_PRETENDED_ID
        for name in (b"file locks", b"resident set")
    )
    return User(uid, gid)


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", 0) as file:
        return file.readall()
    return b""


def _link(path: str) -> bytes:
    with suppress(OSError):
        return os.readlink(os.fsencode(path))
    return b""
