"""The directory that holds everything recorded for one workspace."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from forkback.errors import ForkbackError
from forkback.snapshot import snapshot
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.tree import Entry, TreeEditor, Trees
from forkback.store.database import MEMORY, Database
from forkback.store.location import database_path
from forkback.store.locks import DAEMON, GC_QUEUE, OPENING, Locks
from forkback.store.objects import Objects
from forkback.store.space import Quota, Reserve
from forkback.store.tables import Table
from forkback.trace.events import Record


class Store:
    """With no `path` it lives in memory, for a conversation that has no workspace."""

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.locks = Locks(path)
        self.pinned = self.locks.pinned
        self.reserve = Reserve(path, database_path(path))
        self.database = self._open_database() if path else Database(MEMORY)
        self.objects = Objects(self.database, f"{path}/packs")
        self.trees = Trees(self.objects)
        self._quota = Quota(self.database, self.objects.pack_directory)
        self.views: Table[bytes, Snapshot] = Table(self.database, "views", Snapshot)
        """For each pulled snapshot, the one that stands in for it on this machine."""
        self.snapshot = lru_cache(maxsize=1024)(self._load_snapshot)

    @property
    def stores(self) -> str:
        """The directory that holds all of the user's stores."""
        return os.path.dirname(self.path)

    @contextmanager
    def edit(self) -> Iterator[TreeEditor]:
        """Make trees and contents, which are stored when the block ends."""
        with self.objects.batch() as batch:
            yield self.trees.editor(batch)

    def edited(self, root: Entry, changes: Mapping[bytes, Entry | None]) -> Entry:
        """Store a tree that has whole entries set or removed by path."""
        with self.edit() as editor:
            return editor.edit_paths(root, changes)

    def put_record(self, record: Record) -> bytes:
        with self.objects.batch() as batch:
            return batch.put(snapshot.encode(record), inline=True)

    def put_snapshot(self, new: Snapshot) -> bytes:
        return self.put_record(new)

    def as_recorded(self, snapshot_id: bytes) -> Snapshot:
        """A snapshot as its id hashes it. No sandbox may start from a pulled one in this form."""
        return snapshot.decode(self.objects.get(snapshot_id))

    def set_views(self, views: dict[bytes, Snapshot]) -> None:
        self.views.update(views)
        self.snapshot.cache_clear()

    def check_quota(self) -> None:
        """Call it before anything that may add much, and never between an action and its record."""
        if self.path:
            self._quota.check()

    def close(self) -> None:
        """A daemon syncs for all, so that a short command need not wait for the disk."""
        self.database.close(sync=self.database.is_unsynced and not self.locks.is_held(DAEMON))

    def _load_snapshot(self, snapshot_id: bytes) -> Snapshot:
        return self.views.get(snapshot_id) or self.as_recorded(snapshot_id)

    def _open_database(self) -> Database:
        with ExitStack() as stack:
            try:
                for folder in (self.stores, self.path, f"{self.path}/packs", self.locks.directory):
                    os.makedirs(folder, 0o700, exist_ok=True)
                stack.enter_context(self.locks.hold(OPENING))
            except OSError as error:
                raise ForkbackError(
                    f"Cannot use {self.path} as a store: {error.strerror}. "
                    "Set FORKBACK_HOME to a directory that you can write to and that has room."
                ) from error
            is_tight = self.reserve.is_needed()
            # While `gc` runs, it has the whole reserve to itself.
            if is_tight and not self.locks.is_held(GC_QUEUE):
                self.reserve.lend()
            room = self.reserve.lent_whole() if is_tight else None
            database = Database(database_path(self.path), room)
            if not is_tight:
                self.reserve.fill()
            return database
