"""Checking a store against its hashes, and naming the steps and paths that damage touches."""

from collections.abc import Iterator
from functools import cache

from msgspec import DecodeError

from forkback.errors import ForkbackError
from forkback.repo.core import Core
from forkback.repo.report import Checkup, count, listed
from forkback.repo.roots import stored_roots
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, Trees
from forkback.snapshot.walk import Kind
from forkback.store.objects import DamagedError
from forkback.trace.commit import Commit, inputs_of
from forkback.trace.events import Idled
from forkback.trace.history import History, check_branch_name


def fsck(core: Core) -> Checkup:
    store, database = core.store, core.store.database
    with store.pinned():
        if faults := database.faults():  # Nothing that is read from it can then be relied on.
            problems = [f"The database is damaged: {each}" for each in faults]
            return Checkup(f"Checked the database: {count(len(faults), 'problem')}.", (*problems,))
        problems = list(_record_problems(core))
        tips = core.history.tips()
        commit_ids = core.history.ids()
        object_ids = store.objects.ids()
        audit = _Audit(store)
        if damaged := sum(not audit.readable(object_id) for object_id in object_ids):
            problems.append(f"{count(damaged, 'stored object')} cannot be read back.")
        problems += _commit_problems(core, audit, commit_ids)
    known = set(map(bytes.hex, commit_ids))
    lost = (name for name, tip in tips.items() if tip.head not in known)
    problems += (f"The head of branch {name} is missing." for name in lost)
    checked = f"Checked {count(len(commit_ids), 'commit')} and {count(len(object_ids), 'object')}"
    verdict = count(len(problems), "problem") if problems else "the store is sound"
    return Checkup(f"{checked}: {verdict}.", tuple(problems))


def _record_problems(core: Core) -> Iterator[str]:
    """No hash covers the tables, so their rows are checked by following where they lead."""
    try:
        for name in core.history.tips():
            check_branch_name(name)
        for kind, key in stored_roots(core, core.operations.all().values()):
            if kind is Kind.node:
                core.store.trees.node(key)
            elif kind is Kind.snapshot:
                core.store.snapshot(key)
    except (ForkbackError, DecodeError, UnicodeDecodeError) as error:
        yield f"The record of a branch, an operation or the workspace is damaged: {error}"


def _commit_problems(core: Core, audit: "_Audit", commit_ids: list[bytes]) -> Iterator[str]:
    known = set(map(bytes.hex, commit_ids))
    history = History(core.store.database)  # A new one has nothing cached, so it reads the disk.
    affected: dict[bytes, list[str]] = {}
    for key in commit_ids:
        try:
            commit = history.commit(key.hex())
        except ForkbackError:
            yield f"Commit {key.hex()[:10]} is damaged, which cuts off the history before it."
            continue
        for parent in set(commit.parents) - known:
            yield f"Commit {commit.short_id} has lost its parent {parent[:10]}."
        may_be_new = commit.event.is_step or isinstance(commit.event, Idled)
        for path in audit.commit(commit) if may_be_new else ():
            affected.setdefault(path, []).append(commit.short_id)
    for path, steps in sorted(affected.items()):
        yield f"{listed([path])} is damaged in {count(len(steps), 'step')}: {listed(steps)}."


class _Audit:
    """Finds the damaged paths of commits, and reads each object once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._trees = Trees(store.objects)  # Its cache starts empty, so it reads the disk.
        self.readable = cache(self._readable)
        self._below = cache(self._damaged_below)
        self._is_sound = cache(self._content_is_sound)

    def commit(self, commit: Commit) -> set[bytes]:
        if not self.readable(commit.snapshot):
            return {b"The list of all files"}
        snapshot = self._store.snapshot(commit.snapshot)
        damaged = {
            *(path[1:] or b"." for path in self._entry(snapshot.workspace)),
            *(path[1:] or b"." for path in self._entry(snapshot.origin.tree)),
            *(path or b"/" for path in self._entry(snapshot.system)),
        }
        if not all(self.readable(p.environment) for p in snapshot.processes if p.environment):
            damaged.add(b"The environment of a process")
        if not all(self._is_sound(*each) for each in inputs_of(commit)):
            damaged.add(b"The input of a command")
        return damaged

    def _entry(self, entry: Entry | None) -> tuple[bytes, ...]:
        """The damaged paths at or below an entry, each as what follows the entry's own path."""
        if entry and entry.is_dir:
            return self._below(entry.content)
        if entry and entry.is_file and not self._is_sound(entry.content, entry.size):
            return (b"",)
        return ()

    def _damaged_below(self, node_id: bytes) -> tuple[bytes, ...]:
        try:
            node = self._trees.node(node_id)
        except DamagedError:
            return (b"",)
        if isinstance(node, tuple):
            return tuple(path for bucket in node for path in self._below(bucket))
        return tuple(
            b"/" + name + path for name, entry in node.items() for path in self._entry(entry)
        )

    def _content_is_sound(self, content_id: bytes, size: int) -> bool:
        block_ids = self._store.objects.block_ids
        return self.readable(content_id) and all(map(self.readable, block_ids(content_id, size)))

    def _readable(self, object_id: bytes) -> bool:
        try:
            self._store.objects.get(object_id)
        except DamagedError:
            return False
        return True
