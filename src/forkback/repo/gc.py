"""Freeing what no branch and no recent operation can reach."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from forkback.errors import UsageError
from forkback.repo import images
from forkback.repo.core import Core
from forkback.repo.over_image import forget_workdirs
from forkback.repo.report import Report, count
from forkback.repo.roots import live_roots, stored_roots
from forkback.repo.transfer.packs import cached_indexes
from forkback.snapshot.checkpoints import Checkpoints
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.walk import Key, Kind, Walk
from forkback.store.packs import repack
from forkback.trace.commit import Commit
from forkback.trace.conversation import paused_subagents


def gc(core: Core, keep_days: float) -> Report:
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
        # A writer may add an event to its head without a pin, so the commits are listed first.
        commits = set(core.history.ids())
        operations = core.operations.all()
        recent = {number: each for number, each in operations.items() if each.time > horizon}
        marks = _Marks(core)
        marks.add([*live_roots(core), *stored_roots(core, recent.values())])
        dead = commits.difference(marks.ids(Kind.commit))
        with database.transaction():
            core.operations.forget(operations.keys() - recent.keys())
            core.history.remove(dead)
            store.views.retain(marks.ids(Kind.snapshot))
            cached_indexes(database).retain(())
            forget_workdirs(store)
            store.objects.retain({key for _, key in marks.found})
        store.snapshot.cache_clear()
        Checkpoints(store).retain(marks.checkpoints)
        _trim_cache(core)
        database.shrink()
        repack(database, store.objects.pack_directory)
        database.empty_log()
        if not store.reserve.is_needed():
            store.reserve.fill()
        freed = max(size - _disk_use(store), 0) + images.free_images(store, marks.images)
    return Report(f"Removed {count(len(dead), 'commit')} and freed {freed / 1e6:,.1f} MB.")


class _Marks(Walk):
    """All that must stay. That is more than a push sends, as some of it is only of use here."""

    def __init__(self, core: Core) -> None:
        super().__init__(core.store, core.history)
        self.checkpoints: set[bytes] = set()
        self.images: set[str] = set()

    def _in_commit(self, commit: Commit) -> Iterator[Key]:
        yield from super()._in_commit(commit)
        for waiting in paused_subagents(commit.event):
            if waiting in self._history:
                yield Kind.commit, bytes.fromhex(waiting)

    def _in_snapshot(self, snapshot_id: bytes, snapshot: Snapshot) -> Iterator[Key]:
        for form in (snapshot, self._store.snapshot(snapshot_id)):  # A pulled one has a view.
            yield from super()._in_snapshot(snapshot_id, form)
            if form.base_image:
                self.images.add(form.base_image.digest)
            if form.checkpoint:
                self.checkpoints.add(form.checkpoint)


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
