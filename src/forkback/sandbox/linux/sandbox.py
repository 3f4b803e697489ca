"""One branch's sandbox in the daemon. It holds a container only while it needs one."""

import time
from contextlib import suppress
from functools import partial

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.sandbox.daemon.managed import ManagedSandbox, not_restored
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.restart import leaders, names_of
from forkback.sandbox.daemon.tasks import Task
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.mounts.host import not_yet_told
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.processes.console import Console
from forkback.sandbox.linux.running import Running, restored
from forkback.sandbox.linux.spare import Spare
from forkback.sandbox.protocol import Captured
from forkback.snapshot.checkpoints import NoCheckpointError

_PROGRAMS_NAMED = 4
_SEAL_WEIGHT = 24
"""Past this, upper directories become layers, so that later steps and forks need not read them."""


class LinuxSandbox(ManagedSandbox[Running]):
    empty_seconds = 2.0

    def __init__(self, name: str, pool: Pool, checkpoints: CheckpointCache, spare: Spare) -> None:
        super().__init__(name, pool.store)
        self._pool = pool
        self._checkpoints = checkpoints
        self._spare = spare

    @property
    def head(self) -> bytes:
        return self._head

    def update(self, at: bytes, context: Context, target: bytes) -> Captured:
        with self._using(at):
            old, new = self._store.snapshot(at), self._store.snapshot(target)
            running = self._start(at, context)
            if running.container.binds:
                # Read-only mounts would stop the daemon's writes too, so start anew at the target.
                self._drop()
                return Captured(target)
            self._notices += running.write(old, new)
            self._notices += running.capture(new)
            return self._deliver(running)

    def wake(self, at: bytes, context: Context, strict: bool) -> Notices:
        with self._using(at):
            if self.running:
                return tuple(self._notices)
            processes = self._start(at, context, strict).snapshot.processes
            self._spare.expect(at, context)
            if self._notices or not processes:
                return tuple(self._notices)
            programs = leaders(processes) or processes
            names = names_of(programs[:_PROGRAMS_NAMED])
            if unnamed := programs[_PROGRAMS_NAMED:]:
                names += f" and {len(unnamed)} more"
            text = f"Background processes were restored with their memory: {names}."
            return (Notice("processes-restored", text),)

    def park(self) -> Notices:
        with self.settled():
            checkpoint = self.running.snapshot.checkpoint if self.running else None
            reason = self._checkpoints.why_not_stored(checkpoint) if checkpoint else None
            if self.running and not reason:
                reason = self.running.background.left_out.reason
            self._spare.end()
            self._drop()
        if not reason:
            return ()
        return (
            Notice(
                "memory-not-kept",
                f"The memory of the background processes could not be kept: {reason}. "
                "The next command will restart them.",
            ),
        )

    def stand_by(self) -> None:
        if self.running and self._lock.acquire(blocking=False):
            with suppress(ForkbackError, OSError):
                if self.running and not (self._children or self.running.snapshot.processes):
                    self.running.container.shell.stand_by()
            self._lock.release()

    def is_unchanged(self) -> bool:
        running = self.running
        return bool(
            running and not running.snapshot.processes and not running.container.overlays.weight
        )

    def _end(self) -> None:
        self._release(seal=False)

    def _console(self, running: Running, pid: int) -> Console:
        return Console(running.container, pid)

    def _tasks(self, running: Running) -> dict[int, Task]:
        return running.container.table.tasks()

    def _settle(self, running: Running) -> None:
        running.background.wait()
        if not running.container.is_alive:
            self.end()

    def _start(self, at: bytes, context: Context, strict: bool = False) -> Running:
        if self.running:
            self.running.use(context)
            return self.running
        left_over = self._left_over(at)
        running, restarts = self._bring_up(left_over.snapshot, context, strict)
        container = running.container
        self._notices += left_over.notices + not_yet_told(container.mount_notices)
        self._notices += container.notices + restarts
        running.proxy.record(left_over.connections)
        self.running, self._known = running, {at}
        return running

    def _bring_up(self, at: bytes, context: Context, strict: bool) -> tuple[Running, Notices]:
        """A container at a snapshot, and the notices of any processes that had to be restarted."""
        mount = partial(Running, self._pool, self._checkpoints, at, context)
        if not (processes := self._store.snapshot(at).processes):
            return mount(), ()
        try:
            running = self._spare.take(at, context)
            running = running or restored(self._pool, self._checkpoints, at, context, strict)
        except NoCheckpointError as error:
            if strict or context.strict:
                raise not_restored(error) from error
            running = mount()
            return running, (running.background.restart(processes, str(error)),)
        running.background.thaw()
        return running, running.background.restart_left_out(running.snapshot)

    def _deliver(self, running: Running) -> Captured:
        if len(self._known) > 1:  # Otherwise it is a fork of its head, and not the origin.
            self._spare.follow(self._head, running.snapshot_id)
        captured = super()._deliver(running)
        is_quiet = not (self._children or running.snapshot.processes)
        if is_quiet and running.container.overlays.weight > _SEAL_WEIGHT:
            self._release(seal=True)
        return captured

    def _leave(self, running: Running) -> None:
        try:
            with self._store.pinned(queue=False):
                running.background.wait()
                self._notices += running.capture(stay_frozen=True)
                running.background.wait()
                if not running.background.left_out.pids and not (
                    (checkpoint := running.snapshot.checkpoint)
                    and self._checkpoints.why_not_stored(checkpoint)
                ):
                    self._put_by(running)
                    self._release(seal=True)
        finally:
            if self.running:  # Its memory or its files could not be stored, so it carries on.
                running.background.thaw()
                self._last_used = time.monotonic()

    def _release(self, *, seal: bool) -> None:
        running, self.running = self.running, None
        if running:
            running.close()
            container = running.container
            if container.is_alive and container.table.tasks():
                container.kill(wait=True)
            with suppress(OSError):  # Layers are only a cache.
                if seal:
                    self._pool.seal(container)
            if running.snapshot.processes and self._spare.expects_forks:
                self._pool.replace(container)
            elif running.is_touched or running.snapshot.processes:
                self._pool.discard(container)
            else:
                self._pool.give_back(container)
