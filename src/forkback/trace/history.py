"""The commits of a store, and the branch names that point at them."""

import re
import time
from collections.abc import Iterator
from functools import lru_cache

from msgspec import Struct

from forkback.errors import ForkbackError, UsageError
from forkback.trace.commit import Commit, decode, encode
from forkback.trace.database import Database
from forkback.trace.events import Event

_NAME = re.compile(r"\w[\w./+@-]{0,199}")
_REVISION = re.compile(r"([^~]+)((?:~\d{0,9})*)")
_ID_PREFIX = re.compile(r"[0-9a-f]{4,64}")


class Tip(Struct, frozen=True):
    """Where a branch stands."""

    head: str
    applied: bytes | None = None
    """The id of the record of its latest apply, which a revert does not move."""


def check_branch_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name[:80]!r} is not a valid branch name. Use up to 200 letters, digits and "
            "'_ - . / + @', starting with a letter, a digit or '_'."
        )


class History:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.commit = lru_cache(maxsize=256)(self._load)

    def _load(self, commit_id: str) -> Commit:
        key = bytes.fromhex(commit_id)
        body = self._database.value("SELECT body FROM commits WHERE id = ?", key)
        if body is None:
            raise ForkbackError(
                f"Commit {commit_id[:10]} is not in this store. It belongs to another workspace, "
                "or `gc` removed it. `forkback log --graph` lists what is here."
            )
        return decode(key, body)

    def append(
        self, branch: str, event: Event, parents: tuple[str, ...], snapshot: bytes
    ) -> Commit:
        """Store a commit and point the branch at it, both or neither."""
        commit, body = encode(event, parents, snapshot, time.time())
        key = bytes.fromhex(commit.id)
        with self._database.transaction() as connection:
            connection.execute("INSERT OR IGNORE INTO commits VALUES (?, ?, ?)", (key, body, branch))
            connection.execute(
                "INSERT INTO branches (name, head) VALUES (?, ?) "
                "ON CONFLICT DO UPDATE SET head = excluded.head",
                (branch, key),
            )
        return commit

    def written_on(self, commit: Commit) -> str:
        """The name of the branch whose writer made this commit."""
        key = bytes.fromhex(commit.id)
        return str(self._database.value("SELECT branch FROM commits WHERE id = ?", key))

    def tip(self, branch: str) -> Tip | None:
        rows = self._database.rows("SELECT head, applied FROM branches WHERE name = ?", branch)
        return Tip(rows[0][0].hex(), rows[0][1]) if rows else None

    def tips(self) -> dict[str, Tip]:
        rows = self._database.rows("SELECT name, head, applied FROM branches ORDER BY name")
        return {name: Tip(head.hex(), applied) for name, head, applied in rows}

    def move(self, branch: str, tip: Tip | None) -> None:
        """Point a branch somewhere, or with None remove its name."""
        if tip is None:
            self._database.write("DELETE FROM branches WHERE name = ?", branch)
        else:
            row = (branch, bytes.fromhex(tip.head), tip.applied)
            self._database.write("INSERT OR REPLACE INTO branches VALUES (?, ?, ?)", *row)

    def ancestry(self, commit: Commit) -> Iterator[Commit]:
        """The commit and its first parents, newest first."""
        yield commit
        while commit.parents:
            commit = self.commit(commit.parents[0])
            yield commit

    def steps(self, commit: Commit) -> Iterator[Commit]:
        return (each for each in self.ancestry(commit) if each.event.is_step)

    def resolve(self, revision: str) -> Commit:
        """The commit that a branch or id prefix names, with any `~N` taken as steps back."""
        match = _REVISION.fullmatch(revision)
        if not match or not _NAME.fullmatch(match[1]):
            raise self._unknown(revision)
        commit = self._named(match[1])
        back = sum(int(count or 1) for count in match[2].split("~")[1:])
        if back == 0:
            return commit
        depth = 0
        for depth, step in enumerate(self.steps(commit)):
            if depth == back:
                return step
        raise UsageError(f"{revision!r} goes back too far: the first step is {match[1]}~{depth}.")

    def _named(self, name: str) -> Commit:
        if tip := self.tip(name):
            return self.commit(tip.head)
        if not _ID_PREFIX.fullmatch(name):
            raise self._unknown(name)
        bounds = (bytes.fromhex(name.ljust(64, digit)) for digit in "0f")
        found = self._database.rows(
            "SELECT id FROM commits WHERE id BETWEEN ? AND ? LIMIT 2", *bounds
        )
        if len(found) > 1:
            raise UsageError(f"More than one commit starts with {name}. Give more of the id.")
        if not found:
            raise self._unknown(name)
        return self.commit(found[0][0].hex())

    def _unknown(self, revision: str) -> UsageError:
        names = list(self.tips())
        known = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        hint = (
            f"Use a branch ({known}), 4 or more digits of an id from `forkback log`, or either "
            "with ~N."
            if names
            else "There are no branches yet: `forkback exec` or `forkback run` starts one."
        )
        return UsageError(f"Unknown revision {revision[:80]!r}. {hint}")
