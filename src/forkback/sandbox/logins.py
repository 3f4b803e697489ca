"""Writes a login that a wrapped agent has renewed to the user's own file."""

import os
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from forkback.snapshot import files

_LARGEST = 16 << 20


def save_login(path: str, login: bytes) -> bool:
    """Return False for one that is not whole, as when the agent is still writing it."""
    with suppress(ValueError, RecursionError):
        if msgspec.json.decode(login, type=dict):
            _replace(os.path.realpath(path), login)
            return True
    return False


def save_newer_logins(scratch: str, logins: Mapping[str, str]) -> None:
    """Save each copy in a scratch directory that was written after the user's file last changed."""
    for name, path in logins.items():
        with (
            suppress(OSError),
            files.directory(scratch) as top,
            files.parent_of(top, os.fsencode(name)) as (parent, last),
            files.opened(last, parent) as copy,
            open(path, "rb") as own,
        ):
            changed = max(os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns)
            login = os.read(copy, _LARGEST)
            if os.stat(copy).st_mtime_ns > changed and login != own.read():
                save_login(path, login)


def _replace(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)  # The old token is spent, so losing this one would log the user out.
        os.replace(draft, path)
    finally:
        files.remove(draft)
