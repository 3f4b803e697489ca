"""The commits of a store, and the branch names that point at them."""

import re
import time
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from heapq import heappop, heappush
from typing import Any

from msgspec import Struct

from forkback.errors import ForkbackError, UsageError
from forkback.store.database import Database
from forkback.store.tables import Keys, Table
from forkback.trace.commit import Commit, decode, encode
from forkback.trace.events import Event

BRANCH_NAME = re.compile(r"\w[\w./+@-]{0,199}")
_REVISION = re.compile(r"([^~]+)((?:~\d{0,9})*)")
_ID_PREFIX = re.compile(r"[0-9a-f]{4,64}")
_SEARCHES_KEPT = 16
_INSERT = "INSERT OR IGNORE INTO commits VALUES (?, ?, ?)"


class Tip(Struct, frozen=True):
    """Where a branch stands."""

    head: str
    applied: bytes | None = None
    """The id of the record of its latest apply, which a revert does not move."""


def check_branch_name(name: str) -> None:
    if not (isinstance(name, str) and BRANCH_NAME.fullmatch(name)):
        raise UsageError(
            f"{name!r:.80} is not a valid branch name. Use up to 200 letters, digits and "
            "'_ - . / + @', starting with a letter, a digit or '_'."
        )


def subagent_prefix(name: str) -> str:
    """How the names of a branch's subagents begin. It leaves room for the rest of the name."""
    return f"{name[:120]}/"


class History:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.commit = lru_cache(maxsize=256)(self._load)
        self._pulled: Keys[bytes] = Keys(database, "pulled_commits")
        """The commits that were written in another store."""
        self.compensated: Keys[bytes] = Keys(database, "compensated_commits")
        """The commits whose undo function has run."""
        self._reverts: Table[bytes, bytes] = Table(database, "reverts", bytes)
        """For each commit that a branch was reverted to, the head that it left."""
        self._searches: dict[str, _Ancestors] = {}

    def __contains__(self, commit_id: str) -> bool:
        query = "SELECT 1 FROM commits WHERE id = ?"
        return bool(self._database.rows(query, bytes.fromhex(commit_id)))

    def require(self, commit_id: str) -> None:
        """Refuse a commit that is not here, whatever the cache holds."""
        self.position(commit_id)

    def _load(self, commit_id: str) -> Commit:
        return decode(bytes.fromhex(commit_id), self._column("body", commit_id))

    def _column(self, column: str, commit_id: str) -> Any:
        key = bytes.fromhex(commit_id)
        value = self._database.value(f"SELECT {column} FROM commits WHERE id = ?", key)
        if value is None:
            raise ForkbackError(
                f"Commit {commit_id[:10]} is not in this store. It belongs to another workspace, "
                "or `gc` removed it. `forkback log --graph` lists what is here."
            )
        return value

    def append(
        self, branch: str, event: Event, parents: tuple[str, ...], snapshot: bytes
    ) -> Commit:
        """Store a commit and point the branch at it, both or neither."""
        commit, body = encode(event, parents, snapshot, time.time())
        key = bytes.fromhex(commit.id)
        with self._database.transaction() as connection:
            connection.execute(_INSERT, (key, body, branch))
            connection.execute(
                "INSERT INTO branches (name, head) VALUES (?, ?) "
                "ON CONFLICT DO UPDATE SET head = excluded.head",
                (branch, key),
            )
        return commit

    def add_pulled(self, commit: Commit, body: bytes, branch: str) -> None:
        """Store a commit of another store, after its parents."""
        key = bytes.fromhex(commit.id)
        with self._database.transaction() as connection:
            connection.execute(_INSERT, (key, body, branch))
            self._pulled.add(key)

    def remove(self, keys: Collection[bytes]) -> None:
        self._database.write_many("DELETE FROM commits WHERE id = ?", zip(keys))
        for table in (self._pulled, self.compensated, self._reverts):
            table.remove(keys)
        self.commit.cache_clear()

    def record_revert(self, head: Commit, left: str) -> None:
        self._reverts.update({bytes.fromhex(head.id): bytes.fromhex(left)})

    def had_sequel(self, commit: Commit) -> bool:
        """Whether a revert to this commit left steps behind that `gc` has since removed."""
        left = self._reverts.get(bytes.fromhex(commit.id))
        return left is not None and left.hex() not in self

    def is_pulled(self, commit: Commit) -> bool:
        return bytes.fromhex(commit.id) in self._pulled

    def body(self, commit: Commit) -> bytes:
        """The bytes that its id is the hash of."""
        return bytes(self._column("body", commit.id))

    def written_on(self, commit: Commit) -> str:
        """The name of the branch whose writer made this commit."""
        return str(self._column("branch", commit.id))

    def position(self, commit_id: str) -> int:
        """A number that is greater for a commit than for any of its ancestors."""
        return int(self._column("rowid", commit_id))

    def ids(self) -> list[bytes]:
        """The id of every commit, oldest first."""
        return self._database.column("SELECT id FROM commits ORDER BY rowid")

    def count(self, *, up_to: int | None = None) -> int:
        """How many commits there are, in all or up to a position."""
        if up_to is None:
            return int(self._database.value("SELECT count(*) FROM commits"))
        return int(self._database.value("SELECT count(*) FROM commits WHERE +rowid <= ?", up_to))

    def stored_after(self, position: int, limit: int = -1) -> Iterator[tuple[Commit, str]]:
        """The commits past a position, oldest first, each with the branch that wrote it."""
        query = "SELECT id, body, branch FROM commits WHERE rowid > ? ORDER BY rowid LIMIT ?"
        rows = self._database.rows(query, position, limit)
        return ((decode(key, body), branch) for key, body, branch in rows)

    def snapshots(self) -> set[bytes]:
        """The ids of the snapshots that any commit names."""
        return {commit.snapshot for commit, _ in self.stored_after(0)}

    def wrote_more_than(self, count: int, branch: str, *, after: Commit) -> bool:
        """Whether a branch has stored more than `count` commits since it stored `after`."""
        query = "SELECT 1 FROM commits WHERE branch = ? AND rowid > ? LIMIT 1 OFFSET ?"
        return bool(self._database.rows(query, branch, self.position(after.id), count))

    def tip(self, branch: str) -> Tip | None:
        rows = self._database.rows("SELECT head, applied FROM branches WHERE name = ?", branch)
        return Tip(rows[0][0].hex(), rows[0][1]) if rows else None

    def tips(self, prefix: str = "") -> dict[str, Tip]:
        rows = self._database.rows(
            "SELECT name, head, applied FROM branches WHERE name BETWEEN ? AND ? ORDER BY name",
            *(prefix, prefix + "\U0010ffff"),
        )
        return {name: Tip(head.hex(), applied) for name, head, applied in rows}

    def heads(self, prefix: str = "") -> dict[str, Commit]:
        """The names are read in one query, as others may be making and discarding branches."""
        return {name: self.commit(tip.head) for name, tip in self.tips(prefix).items()}

    def move(self, branch: str, tip: Tip | None) -> None:
        """Point a branch somewhere, or with None remove its name."""
        if tip is None:
            self._database.write("DELETE FROM branches WHERE name = ?", branch)
        else:
            row = (branch, bytes.fromhex(tip.head), tip.applied)
            self._database.write("INSERT OR REPLACE INTO branches VALUES (?, ?, ?)", *row)

    def set_applied(self, branch: str, applied: bytes | None) -> None:
        self._database.write("UPDATE branches SET applied = ? WHERE name = ?", applied, branch)

    def ancestry(self, commit: Commit) -> Iterator[Commit]:
        """The commit and its first parents, newest first."""
        yield commit
        while commit.parents:
            commit = self.commit(commit.parents[0])
            yield commit

    def steps(self, commit: Commit) -> Iterator[Commit]:
        return (each for each in self.ancestry(commit) if each.event.is_step)

    def abandoned(self, head: str, target: str) -> Iterator[Commit]:
        """What a branch leaves behind in moving to `target`, along first parents, newest first."""
        for commit, sides in self._walk([head, target], first_parents=True):
            if len(sides) == 2:
                return
            if 0 in sides:
                yield commit

    def common_ancestor(self, one: Commit, other: Commit) -> Commit | None:
        """The newest commit that both descend from, through merges too.

        What was read of `one` is kept, so the next merge into its branch reads only what is new.
        """
        ancestors = _Ancestors(self, one.id, self._searches)
        found = next((each for each in self.reachable([other.id]) if each.id in ancestors), None)
        self._searches[one.id] = ancestors
        for oldest in list(self._searches)[:-_SEARCHES_KEPT]:
            self._searches.pop(oldest, None)
        return found

    def descends(self, commit_id: str, ancestor_id: str) -> bool:
        """Whether a commit is another or comes from it, through merges too."""
        return ancestor_id in _Ancestors(self, commit_id, {})

    def reachable(self, heads: Iterable[str]) -> Iterator[Commit]:
        """The commits and all their ancestors, each before its parents."""
        return (commit for commit, _ in self._walk(heads))

    def _walk(
        self, heads: Iterable[str], *, first_parents: bool = False
    ) -> Iterator[tuple[Commit, frozenset[int]]]:
        """Give the commits newest first, each with the numbers of the heads that lead to it."""
        queue: list[tuple[int, str]] = []
        reached: dict[str, frozenset[int]] = {}

        def reach(commit_id: str, sides: frozenset[int]) -> None:
            if commit_id not in reached:
                heappush(queue, (-self.position(commit_id), commit_id))
            reached[commit_id] = reached[commit_id] | sides if commit_id in reached else sides

        for number, head in enumerate(heads):
            reach(head, frozenset([number]))
        while queue:
            commit = self.commit(heappop(queue)[1])
            sides = reached.pop(commit.id)
            yield commit, sides
            for parent in commit.parents[:1] if first_parents else commit.parents:
                reach(parent, sides)

    def resolve(self, revision: str) -> Commit:
        """The commit that a branch or id prefix names, with any `~N` taken as steps back."""
        match = _REVISION.fullmatch(revision)
        if not match or not BRANCH_NAME.fullmatch(match[1]):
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


class _Ancestors:
    """A commit with its ancestors, which are read only as far back as each question needs.

    When it meets the head of an `earlier` search, it takes over what that one found. It removes
    that search from `earlier`, so that no two threads ever share one.
    """

    def __init__(self, history: History, head: str, earlier: dict[str, "_Ancestors"]) -> None:
        self._history = history
        self._earlier = earlier
        self.found = {head}
        self.unread = [(-history.position(head), head)]
        """A heap of the found commits whose parents have not been read yet, newest first."""

    def __contains__(self, commit_id: str) -> bool:
        position = self._history.position(commit_id)
        while self.unread and -self.unread[0][0] > position:
            _, newest = heappop(self.unread)
            if search := self._earlier.pop(newest, None):
                search.found |= self.found
                self.found = search.found
                # Their positions are looked up again, as `gc` and a pull may have changed them.
                unread = {each for _, each in search.unread}
            else:
                unread = set(self._history.commit(newest).parents) - self.found
                self.found |= unread
            for each in unread:
                heappush(self.unread, (-self._history.position(each), each))
        return commit_id in self.found
