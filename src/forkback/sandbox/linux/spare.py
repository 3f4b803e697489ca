"""Restores the processes that the next fork is likely to want, ahead of time.

They stay stopped until a fork takes them, so they cannot run, connect or write. There is at most
one spare, and none until a snapshot with processes has been forked.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.checkpoints.countdowns import has_countdown
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.running import Running, restored
from forkback.store.space import size_of_files

_SECONDS = 60.0
"""How long after the last fork spares are made and kept."""
_MOST_BYTES = 512 << 20


class _Fork(NamedTuple):
    at: bytes
    context: Context

    @classmethod
    def of(cls, at: bytes, context: Context) -> "_Fork":
        """Any caller with the same settings and variables would get the same sandbox."""
        return cls(at, replace(context, pid=0))


class Spare:
    def __init__(self, pool: Pool, checkpoints: CheckpointCache) -> None:
        self._pool = pool
        self._checkpoints = checkpoints
        self._worker = ThreadPoolExecutor(1)
        self._lock = threading.RLock()
        self._expected: _Fork | None = None
        self._forked_at = 0.0
        self._made: tuple[_Fork, Future[Running | None]] | None = None

    @property
    def expects_forks(self) -> bool:
        return self._expected is not None

    def expect(self, at: bytes, context: Context) -> None:
        """Take note of a fork, as another of the same snapshot often follows."""
        with self._lock:
            self._expected, self._forked_at = _Fork.of(at, context), time.monotonic()

    def follow(self, old: bytes, new: bytes) -> None:
        """When the branch that was forked takes a step, the next fork is likely of that."""
        with self._lock:
            if self._expected and self._expected.at == old:
                self._expected = self._expected._replace(at=new)

    def prepare(self) -> None:
        """Begin to restore what is expected, unless that has been done."""
        with self._lock:
            if self._made and self._made[0] != self._expected:
                self._abandon()
            if self._expected and not (self._made or self._checkpoints.schedule.is_crowded):
                self._made = self._expected, self._worker.submit(self._restore, self._expected)

    def take(self, at: bytes, context: Context) -> Running | None:
        """The spare, if it is just what restoring this snapshot now would give."""
        with self._lock:
            if not self._made or self._made[0] != _Fork.of(at, context):
                return None
            (_, future), self._made = self._made, None
            if not future.done():  # Forks come faster than restores, so the next cannot wait.
                self.prepare()
        if future.cancel() or not (running := future.result()):
            return None
        is_whole = running.table.tasks().keys() == {each.pid for each in running.snapshot.processes}
        if not (is_whole and self._pool.is_current(running.container, running.snapshot)):
            self._discard(future)
            return None
        running.use(context)
        return running

    def tend(self) -> None:
        if time.monotonic() - self._forked_at > _SECONDS:
            self.drop()
        else:
            self.prepare()

    def drop(self) -> None:
        """End the spare in the background, and make no other until the next fork."""
        with self._lock:
            self._expected = None
            self._abandon()

    def end(self) -> None:
        """Drop the spare, and wait until it is gone. `gc` must not, as a restore waits for `gc`."""
        self.drop()
        self._worker.submit(lambda: None).result()

    def _abandon(self) -> None:
        made, self._made = self._made, None
        if made and not made[1].cancel():
            self._worker.submit(self._discard, made[1])

    def _discard(self, future: Future[Running | None]) -> None:
        if running := future.result():
            self._end(running)

    def _end(self, running: Running) -> None:
        running.close()
        running.container.kill(wait=True)
        self._pool.discard(running.container)

    def _restore(self, fork: _Fork) -> Running | None:
        with suppress(ForkbackError, OSError):  # The fork itself then meets the error.
            if self._can_wait(fork.at):
                running = restored(self._pool, self._checkpoints, *fork, strict=True)
                if running.container.shell.stand_by_beside():
                    return running
                self._end(running)
        return None

    def _can_wait(self, at: bytes) -> bool:
        """Whether it can be kept. What a rule for paths covers depends on the host at the fork."""
        snapshot = self._pool.store.snapshot(at)
        if not snapshot.checkpoint or snapshot.permissions.paths:
            return False
        with self._checkpoints.unpacked(snapshot.checkpoint) as directory:
            return size_of_files(directory) <= _MOST_BYTES and not has_countdown(directory)
