"""Finds a user in a sandbox's own /etc/passwd and /etc/group."""

import os
from contextlib import suppress
from typing import NamedTuple

from forkback.errors import UsageError
from forkback.snapshot import files
from forkback.snapshot.snapshot import User

_LARGEST_FILE = 16 << 20
_LARGEST_ID = 2**31 - 1


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str

    @property
    def user(self) -> User:
        return User(self.uid, self.gid, self.groups)


def account_in(root: int, wanted: str) -> Account:
    """As `find_account`, in the sandbox with this root directory."""
    return find_account(wanted, _read(root, b"etc/passwd"), _read(root, b"etc/group"))


def find_account(wanted: str, passwd: bytes, group: bytes) -> Account:
    """`wanted` is USER or USER:GROUP, each a name or a number. With no text, it is root."""
    user, _, chosen_group = wanted.partition(":")
    user = "0" if user in ("", "root") else user
    users, groups = _rows(passwd, 7), _rows(group, 4)
    row = next((row for row in users if user in (row[0], row[2]) and _is_id(row[3])), None)
    if not (row or _is_id(user)):
        raise UsageError(f"There is no user {user[:80]!r} in the branch's /etc/passwd.")
    row = row or ["", "", user, "0", "", "/root" if user == "0" else "/"]
    name, uid, home = row[0], int(row[2]), row[5]
    if not chosen_group:
        others = (int(each[2]) for each in groups if name and name in each[3].split(","))
        return Account(name, uid, int(row[3]), tuple(others), home)
    gid = next((each[2] for each in groups if each[0] == chosen_group), chosen_group)
    if not _is_id(gid):
        raise UsageError(f"There is no group {chosen_group[:80]!r} in the branch's /etc/group.")
    return Account(name, uid, int(gid), (), home)


def _rows(table: bytes, width: int) -> list[list[str]]:
    rows = (line.split(":") for line in os.fsdecode(table).split("\n"))
    return [row for row in rows if len(row) == width and _is_id(row[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _LARGEST_ID


def _read(root: int, path: bytes) -> bytes:
    """No symlink is followed, as from here it would lead to the host's files."""
    with (
        suppress(OSError),
        files.parent_of(root, path) as (parent, name),
        files.opened(name, parent) as descriptor,
    ):
        return os.read(descriptor, min(os.fstat(descriptor).st_size, _LARGEST_FILE))
    return b""
