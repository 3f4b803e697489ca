"""Hands out work directories. Used ones are kept, as updating one is quicker than filling one."""

import os
import sys
import threading
from contextlib import suppress

import psutil

from forkback.errors import ForkbackError
from forkback.sandbox.daemon import start
from forkback.sandbox.portable.clone import Donor
from forkback.sandbox.portable.spare import Spare
from forkback.sandbox.portable.work_dir import WorkDir
from forkback.snapshot import files
from forkback.snapshot.scan import scanned_size, workspace_records
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, Entry
from forkback.store.space import record_cache_size
from forkback.trace.history import History

_MOST_IDLE = 8
_MOST_DONORS = 3
_FEWEST_FILES_FOR_SPARE, _LARGEST_SPARE = 1000, 512 << 20


class WorkDirPool:
    """The directories are never synced to disk, so they are trusted only until the next boot."""

    def __init__(self, store: Store, workspace: str, daemon_lock: int) -> None:
        self.store = store
        self.workspace = workspace
        self.start_library = start.library(store)
        self._history = History(store.database)
        self._top = f"{store.path}/cache/portable-{_boot()}"
        self._lock = threading.Lock()
        self._busy: list[WorkDir] = []
        self._spare = Spare(store, workspace, daemon_lock)
        os.makedirs(self._top, exist_ok=True)
        self._remove_other_caches("portable-")
        found = [each for each in os.scandir(self._top) if each.is_dir(follow_symlinks=False)]
        found.sort(key=lambda each: each.stat().st_mtime_ns)
        self._idle = [WorkDir(store, workspace, each.path) for each in found]
        """The one that has waited longest comes first."""

    def take(self, owner: str, snapshot: Snapshot) -> WorkDir:
        """A directory that shows a snapshot's files."""
        if not any(each.owner == owner or self._is_orphan(each) for each in list(self._idle)):
            self._spare.claim()
        with self.store.pinned(queue=False):
            with self._lock:
                work_dir = self._choose(owner)
                is_fork = work_dir.owner != owner and bool(self._idle or self._busy)
                others = [each for each in (*self._idle, *self._busy) if self._is_whole(each)]
                self._busy.append(work_dir)
            donors = [Donor(self.store.trees, self.workspace, workspace_records(self.store).all())]
            donors += (each.as_donor() for each in others[-_MOST_DONORS:])
            try:
                work_dir.enter(owner)
                work_dir.show(snapshot, donors)
            except BaseException:
                self.discard(work_dir)
                raise
            if is_fork and work_dir.size <= _LARGEST_SPARE:
                self._expect_another_fork(snapshot)
        return work_dir

    def give_back(self, work_dir: WorkDir) -> None:
        work_dir.leave()
        with self._lock:
            self._busy.remove(work_dir)
            self._idle.append(work_dir)
            surplus, self._idle = self._idle[:-_MOST_IDLE], self._idle[-_MOST_IDLE:]
        for each in surplus:
            each.remove()

    def discard(self, work_dir: WorkDir) -> None:
        with self._lock:
            self._busy.remove(work_dir)
        work_dir.remove()

    def trees_in_use(self) -> list[Entry]:
        return [tree for work_dir in list(self._busy) for tree in work_dir.trees()]

    def trim(self) -> None:
        self._spare.cancel()
        with self._lock:
            for work_dir in list(self._idle):
                if self._is_orphan(work_dir) or not self._is_whole(work_dir):
                    self._idle.remove(work_dir)
                    work_dir.remove()
        self._remove_other_caches("")  # The Linux driver's would count in the quota for good.
        self.record_size()

    def record_size(self) -> None:
        record_cache_size(self._top, sum(each.size for each in (*self._idle, *self._busy)))

    def close(self) -> None:
        self._spare.cancel()
        self.record_size()
        for work_dir in self._idle:
            with suppress(OSError):
                work_dir.put_away()

    def _expect_another_fork(self, snapshot: Snapshot) -> None:
        """Fill a directory ahead, unless that is quick anyway or a used one will be free."""
        with suppress(OSError, ForkbackError), self._lock:
            is_slow = (scanned_size(self.store).get() or 0) >= _FEWEST_FILES_FOR_SPARE
            has_one = len(self._idle) >= _MOST_IDLE or any(map(self._is_orphan, self._idle))
            if is_slow and not (has_one or self._spare.is_filling):
                self._spare.start(self._new_root(), snapshot, self._add_spare)

    def _add_spare(self, work_dir: WorkDir) -> None:
        with self._lock:
            self._idle.append(work_dir)

    def _new_root(self) -> str:
        return f"{self._top}/{os.urandom(5).hex()}"

    def _remove_other_caches(self, prefix: str) -> None:
        for each in os.scandir(os.path.dirname(self._top)):
            if each.name.startswith(prefix) and each.path != self._top:
                files.remove(each.path)

    def _choose(self, owner: str) -> WorkDir:
        """Prefer the branch's own, then a discarded branch's, then the oldest of a full pool."""
        candidates = [each for each in self._idle if each.owner == owner]
        candidates = candidates or list(filter(self._is_orphan, reversed(self._idle)))
        for work_dir in candidates or self._idle[: len(self._idle) // _MOST_IDLE]:
            self._idle.remove(work_dir)
            if self._is_whole(work_dir):
                return work_dir
            work_dir.remove()
        return WorkDir(self.store, self.workspace, self._new_root())

    def _is_orphan(self, work_dir: WorkDir) -> bool:
        return self._history.tip(work_dir.owner) is None

    def _is_whole(self, work_dir: WorkDir) -> bool:
        """Whether its trees are still stored. `gc` keeps trees whole, so their roots tell."""
        nodes = {tree.content for tree in work_dir.trees()} - {EMPTY}
        return all(node_id in self.store.objects for node_id in nodes)


def _boot() -> str:
    if sys.platform != "linux":
        return str(int(psutil.boot_time()))
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read()[:8]
