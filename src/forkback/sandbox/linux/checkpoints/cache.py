"""Process checkpoints on their way to the store, and the recent ones kept ready to restore."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from forkback.errors import ForkbackError
from forkback.sandbox.linux.checkpoints.schedule import Schedule
from forkback.snapshot import files
from forkback.snapshot.checkpoints import Checkpoints, NoCheckpointError
from forkback.snapshot.store import Store
from forkback.store.space import size_of_files
from forkback.trace.history import History

CHECKPOINTS = "checkpoints"
_READY_BYTES = 256 << 20
"""Beyond this, only the checkpoint that was last used stays unpacked."""


class CheckpointCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._checkpoints = Checkpoints(store)
        self._changed = threading.Condition()
        self._ready: dict[bytes, int] = {}
        """The size of each unpacked checkpoint, the longest unused first."""
        self._last_restored = b""
        """It is evicted last, or the dumps of many forks would push out their own origin."""
        self._arriving: set[bytes] = set()
        self._users: Counter[bytes] = Counter()
        self._saver = ThreadPoolExecutor(1)
        self.schedule = Schedule()
        self._saves: dict[bytes, Future[None]] = {}
        self._stored_bytes: int | None = None
        os.makedirs(CHECKPOINTS, exist_ok=True)
        for entry in sorted(os.scandir(CHECKPOINTS), key=lambda entry: entry.stat().st_mtime):
            if entry.name.endswith(".part"):
                files.remove(entry.path)
            else:
                self._ready[bytes.fromhex(entry.name)] = size_of_files(entry.path)

    def expect(self, key: bytes) -> None:
        """Make whoever needs this checkpoint wait until `receiving` has ended."""
        self.schedule.join(key)
        with self._changed:
            self._arriving.add(key)

    @contextmanager
    def receiving(self, key: bytes, budget: float) -> Iterator[str]:
        """A directory for a new checkpoint. If the block fails, its error is kept as the reason."""
        self.schedule.wait_for_turn(key)
        try:
            with self._filling(key) as directory:
                try:
                    yield directory
                except (ForkbackError, OSError) as error:
                    self._checkpoints.mark_lost(key, _reason(error))
                    raise NoCheckpointError(_reason(error)) from error
                self._use(key, 1)
        except BaseException:
            self.schedule.leave()
            raise
        self._saves[key] = self._saver.submit(self._save, key, budget)

    @contextmanager
    def unpacked(self, key: bytes) -> Iterator[str]:
        self.schedule.hurry(key)
        with self._changed:
            self._changed.wait_for(lambda: key not in self._arriving)
            self._use(key, 1)
            self._last_restored = key
            if is_ready := key in self._ready:
                self._ready[key] = self._ready.pop(key)
            else:
                self._arriving.add(key)
        try:
            if not is_ready:
                with self._filling(key) as directory:
                    self._checkpoints.unpack(key, directory)
            yield _path(key)
        finally:
            self._use(key, -1)

    def why_not_stored(self, key: bytes) -> str | None:
        """Wait for a checkpoint to reach the store, and give the reason if it did not."""
        if saving := self._saves.get(key):
            saving.result()
        return (
            None
            if key in self._checkpoints
            else self._checkpoints.why_lost(key) or "it was not saved"
        )

    def flush(self) -> None:
        """Wait until every checkpoint in the queue has been stored."""
        self._saver.submit(lambda: None).result()

    def trim(self) -> None:
        """Keep no checkpoint unpacked that can be unpacked again."""
        self._stored_bytes = None
        self._evict(keep_bytes=0, keep_count=0)

    @contextmanager
    def _filling(self, key: bytes) -> Iterator[str]:
        unfinished = f"{_path(key)}.part"
        try:
            os.mkdir(unfinished)
            yield unfinished
            os.rename(unfinished, _path(key))
            with self._changed:
                self._ready[key] = size_of_files(_path(key))
        finally:
            files.remove(unfinished)
            with self._changed:
                self._arriving.discard(key)
                self._changed.notify_all()

    def _save(self, key: bytes, budget: float) -> None:
        try:
            with self._store.pinned(queue=False):
                if self._stored_bytes is None:
                    self._stored_bytes = self._checkpoints.size()
                self._stored_bytes += self._checkpoints.save(key, _path(key))
                if self._stored_bytes > budget:
                    self._checkpoints.fit(budget, {key, *self._checkpoints_at_heads()})
                    self._stored_bytes = None
                    self._drop_ready(
                        [each for each in self._ready if each not in self._checkpoints]
                    )
        except OSError as error:
            self._checkpoints.mark_lost(key, _reason(error))
        finally:
            self.schedule.leave()
            self._use(key, -1)
            self._saves.pop(key, None)
            self._evict(keep_bytes=min(_READY_BYTES, budget), keep_count=1)

    def _checkpoints_at_heads(self) -> set[bytes]:
        history = History(self._store.database)
        heads = (head.snapshot for head in history.heads().values())
        return {
            checkpoint for head in heads if (checkpoint := self._store.snapshot(head).checkpoint)
        }

    def _use(self, key: bytes, count: int) -> None:
        with self._changed:
            self._users.update({key: count})
            self._users = +self._users  # This drops the keys whose count is zero.

    def _evict(self, keep_bytes: float, keep_count: int) -> None:
        with self._changed:
            total, surplus = 0, []
            newest = list(reversed(self._ready))
            by_worth = newest[:1] + sorted(newest[1:], key=lambda key: key != self._last_restored)
            for count, key in enumerate(by_worth):
                total += self._ready[key]
                if count >= keep_count and total > keep_bytes:
                    surplus.append(key)
        self._drop_ready(surplus)

    def _drop_ready(self, keys: list[bytes]) -> None:
        for key in keys:
            with self._changed:
                if self._users[key] or self._ready.pop(key, None) is None:
                    continue
                os.rename(_path(key), doomed := f"{CHECKPOINTS}/{os.urandom(8).hex()}.part")
            files.remove(doomed)


def _path(key: bytes) -> str:
    return f"{CHECKPOINTS}/{key.hex()}"


def _reason(error: Exception) -> str:
    return (
        f"their memory could not be saved ({error.strerror})"
        if isinstance(error, OSError)
        else str(error)
    )
