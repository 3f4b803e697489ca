"""The directory that holds everything recorded for one workspace."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from hashlib import sha256

from forkback.errors import BusyError, ForkbackError
from forkback.snapshot import snapshot
from forkback.snapshot.objects import Objects
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.space import Quota, Reserve
from forkback.snapshot.tree import TreeEditor, Trees
from forkback.trace.database import MEMORY, Database, Notes
from forkback.trace.events import Record

_DATABASE = "store.sqlite"


def forkback_home() -> str:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.realpath(
        os.path.expanduser(os.environ.get("FORKBACK_HOME") or f"{data}/forkback")
    )


def store_path(workspace: str) -> str:
    """Where the store of a workspace is, or would be."""
    name = "".join(
        char for char in os.path.basename(workspace) if char.isascii() and char.isalnum()
    )
    return f"{forkback_home()}/stores/{name[:24]}-{sha256(os.fsencode(workspace)).hexdigest()[:16]}"


class Store:
    """With no `path` it lives in memory, for a conversation that has no workspace."""

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.reserve = Reserve(path, f"{path}/{_DATABASE}")
        self.database = self._open_database() if path else Database(MEMORY)
        self.objects = Objects(self.database, f"{path}/packs")
        self.trees = Trees(self.objects)
        self._quota = Quota(self.database, self.objects.pack_directory)
        self.views = Notes(self.database, "views")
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

    def put_record(self, record: Record) -> bytes:
        with self.objects.batch() as batch:
            return batch.put(snapshot.encode(record), inline=True)

    def put_snapshot(self, new: Snapshot) -> bytes:
        return self.put_record(new)

    def as_recorded(self, snapshot_id: bytes) -> Snapshot:
        """A snapshot as its id hashes it. No sandbox may start from a pulled one in this form."""
        return snapshot.decode(self.objects.get(snapshot_id))

    def set_views(self, views: dict[bytes, Snapshot]) -> None:
        self.views.update({key: snapshot.encode(view) for key, view in views.items()})
        self.snapshot.cache_clear()

    def check_quota(self) -> None:
        """Call it before anything that may add much, and never between an action and its record."""
        if self.path:
            self._quota.check()

    @contextmanager
    def pinned(self, *, queue: bool = True) -> Iterator[None]:
        """Keep `gc` away from objects that are written, or read, but not yet named by a commit.

        It waits behind a `gc` that is waiting, so it must not nest. A helper that works for a
        caller who already holds a pin passes `queue=False`.
        """
        with ExitStack() as stack:
            if self.path:
                if queue:
                    _unlock(self.lock("gate", fcntl.LOCK_SH))
                stack.enter_context(self.holding("pins", fcntl.LOCK_SH))
            yield

    @contextmanager
    def exclusive(self, patience: float = 30.0) -> Iterator[None]:
        """Wait until nothing is pinned, and let nothing be pinned until the block ends."""
        with ExitStack() as stack:
            stack.enter_context(self.holding("gate", fcntl.LOCK_EX))
            deadline = time.monotonic() + patience
            while True:
                try:
                    stack.enter_context(self.holding("pins", fcntl.LOCK_EX | fcntl.LOCK_NB))
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise BusyError("The store is busy with a long write. Try again.") from None
                    time.sleep(0.005)
            yield

    @contextmanager
    def holding(self, name: str, mode: int) -> Iterator[None]:
        """Hold a named `flock` until the block ends."""
        descriptor, owner = self.lock(name, mode), os.getpid()
        try:
            yield
        finally:
            (_unlock if os.getpid() == owner else os.close)(descriptor)

    def lock(self, name: str, mode: int) -> int:
        """Take a named `flock` to hand on. It lasts while any process has the descriptor."""
        while True:
            with ExitStack() as stack:
                descriptor = os.open(f"{self.path}/locks/{name}", os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, mode)
                if os.fstat(descriptor).st_nlink:  # Or its last holder has just removed it.
                    stack.pop_all()
                    return descriptor

    def remove_lock(self, name: str) -> None:
        """For its only holder, as the last thing before it lets go."""
        os.unlink(f"{self.path}/locks/{name}")

    def close(self) -> None:
        """A daemon syncs for all, so that a short command need not wait for the disk."""
        self.database.close(sync=self.database.is_unsynced and not self._is_locked("keeper"))

    def _is_locked(self, name: str) -> bool:
        try:
            _unlock(self.lock(name, fcntl.LOCK_SH | fcntl.LOCK_NB))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _load_snapshot(self, snapshot_id: bytes) -> Snapshot:
        data = self.views.get(snapshot_id) or self.objects.get(snapshot_id)
        return snapshot.refuse_base_image(snapshot.decode(data))

    def _open_database(self) -> Database:
        try:
            for directory in (self.stores, self.path, f"{self.path}/packs", f"{self.path}/locks"):
                os.makedirs(directory, 0o700, exist_ok=True)
            opening = self.lock("open", fcntl.LOCK_EX)
        except OSError as error:
            raise ForkbackError(
                f"Cannot use {self.path} as a store: {error.strerror}. "
                "Set FORKBACK_HOME to a directory that you can write to and that has room."
            ) from error
        try:
            is_tight = self.reserve.is_needed()
            if is_tight and not self._is_locked("gate"):  # Or `gc` is using all of it.
                self.reserve.lend()
            database = Database(f"{self.path}/{_DATABASE}")
            if not is_tight:
                self.reserve.fill()
            return database
        finally:
            _unlock(opening)


def _unlock(descriptor: int) -> None:
    """Closing is not enough, as a child that any thread has started meanwhile shares the lock."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
