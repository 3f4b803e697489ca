"""Freeing what no branch and no recent operation can reach."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from forkback.errors import UsageError
from forkback.repo import effects
from forkback.repo.apply import load_rewrite
from forkback.repo.core import Core
from forkback.repo.report import Report, count
from forkback.snapshot.scan import cached_roots
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, Entry
from forkback.store.database import Notes
from forkback.store.objects import BLOCK_SIZE
from forkback.store.packs import repack
from forkback.trace.commit import Commit, inputs_of
from forkback.trace.conversation import paused_subagents
from forkback.trace.history import Tip
from forkback.trace.operations import Operation

KEEP_DAYS = 30.0


def gc(core: Core, keep_days: float) -> Report:
    # These are slow to import, and `exec` has no need of them.
    from forkback.repo.transfer.packs import INDEX_TOPIC
    from forkback.snapshot.checkpoints import Checkpoints

    core.workspace.require()
    if not keep_days >= 0:
        raise UsageError(f"The days to keep must be zero or more, not {keep_days}.")
    store, database = core.store, core.store.database
    horizon = time.time() - keep_days * 86400
    with store.locks.exclusive():
        size = _disk_use(store)
        if store.reserve.is_needed():  # Even deleting rows takes room, in the database's log.
            store.reserve.release()
            _trim_cache(core)
        # A writer needs no pin to add an event to its head, so only commits from before are judged.
        commits = {row[0] for row in database.rows("SELECT id FROM commits")}
        operations = core.operations.all()
        recent = {number: each for number, each in operations.items() if each.time > horizon}
        marks = _mark(core, recent.values())
        dead = commits - marks.commits
        with database.transaction():
            core.operations.forget(operations.keys() - recent.keys())
            core.history.remove(dead)
            Notes(database, effects.TOPIC).remove(dead)
            store.views.remove(store.views.all().keys() - marks.snapshots)
            indexes = Notes(database, INDEX_TOPIC)
            indexes.remove(indexes.all())
            store.objects.retain(marks.objects)
        store.snapshot.cache_clear()
        Checkpoints(store).retain(marks.checkpoints)
        _trim_cache(core)
        database.shrink()
        repack(database, store.objects.pack_directory)
        database.empty_log()
        if not store.reserve.is_needed():
            store.reserve.fill()
        freed = max(size - _disk_use(store), 0)
    return Report(f"Removed {count(len(dead), 'commit')} and freed {freed / 1e6:,.1f} MB.")


class _Marks:
    """The ids of all that must stay."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # These are apart from `objects`, as a file may hold the bytes of a node or of a listing.
        self._nodes = {EMPTY}
        self._listings: set[bytes] = set()
        self.snapshots: set[bytes] = set()
        self.commits: set[bytes] = set()
        self.objects: set[bytes] = set()
        self.checkpoints: set[bytes] = set()

    def commit(self, commit: Commit) -> None:
        self.commits.add(bytes.fromhex(commit.id))
        self.snapshot(commit.snapshot)
        for content_id, size in inputs_of(commit):
            self._content(content_id, size)

    def snapshot(self, snapshot_id: bytes) -> None:
        if snapshot_id in self.snapshots:
            return
        self.snapshots.add(snapshot_id)
        self.objects.add(snapshot_id)
        for snapshot in (self._store.snapshot(snapshot_id), self._store.as_recorded(snapshot_id)):
            self.objects.update(each.environment for each in snapshot.processes)
            self.trees(filter(None, (snapshot.workspace, snapshot.system, snapshot.origin.tree)))
            if snapshot.checkpoint:
                self.checkpoints.add(snapshot.checkpoint)

    def trees(self, roots: Iterable[Entry]) -> None:
        pending = [root.content for root in roots]
        while pending:
            if (node_id := pending.pop()) in self._nodes:
                continue
            self._nodes.add(node_id)
            self.objects.add(node_id)
            node = self._store.trees.node(node_id)
            if isinstance(node, tuple):
                pending += node
                continue
            for entry in node.values():
                if entry.is_dir:
                    pending.append(entry.content)
                elif entry.is_file:
                    self._content(entry.content, entry.size)

    def _content(self, content_id: bytes, size: int) -> None:
        self.objects.add(content_id)
        if size > BLOCK_SIZE and content_id not in self._listings:
            self._listings.add(content_id)
            self.objects.update(self._store.objects.block_ids(content_id, size))


def _mark(core: Core, operations: Iterable[Operation]) -> _Marks:
    store, workspace = core.store, core.workspace
    marks = _Marks(store)
    tips = list(core.history.tips().values())
    rewrites = [workspace.unfinished()]
    for operation in operations:
        if operation.other:
            tips.append(operation.other)
        if operation.left_at:
            tips.append(Tip(operation.left_at))
        if operation.written:
            marks.objects.add(operation.written)
            rewrites.append(load_rewrite(store, operation.written))
    applies = {tip.applied for tip in tips}
    for rewrite in filter(None, rewrites):
        marks.trees((rewrite.before, rewrite.after))
        applies.add(rewrite.applied)
    for applied_id, applied in workspace.applies(*applies):
        marks.objects.add(applied_id)
        marks.trees((applied.base, applied.result))
    waiting: set[str] = set()
    for commit in core.history.reachable({tip.head for tip in tips}):
        marks.commit(commit)
        waiting.update(paused_subagents(commit.event))
    unmarked = (each for each in waiting if bytes.fromhex(each) not in marks.commits)
    for commit in core.history.reachable(each for each in unmarked if each in core.history):
        marks.commit(commit)
    for snapshot_id in core.driver.snapshots_in_use() if core.driver else ():
        marks.snapshot(snapshot_id)
    marks.trees(cached_roots(store))
    return marks


def _trim_cache(core: Core) -> None:
    if core.driver:
        core.driver.trim({head.snapshot for head in core.history.heads().values()})


def _disk_use(store: Store) -> int:
    size = 0
    for directory, _, names in os.walk(store.path):
        for name in names:
            with suppress(OSError):
                size += os.lstat(f"{directory}/{name}").st_blocks * 512
    return size
