"""One branch's sandbox in the keeper. It takes a cell when needed, and gives it up when idle."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.sandbox.keeper.request import Caller, Context, Unsaved
from forkback.sandbox.linux.console import Console
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.running import Running
from forkback.sandbox.linux.vault import Vault
from forkback.sandbox.protocol import Captured, Completed, Job
from forkback.snapshot.images import NoImageError
from forkback.snapshot.snapshot import Process

_SEAL_WEIGHT = 24
"""Past this, upper directories become layers, so that later steps and forks need not read them."""
_EMPTY_SECONDS = 2.0
_BUSY_TICKS = 3


class Session:
    """Its public methods are those of the Sandbox protocol, and `tend`."""

    def __init__(self, name: str, pool: Pool, vault: Vault) -> None:
        self._name = name
        self._pool = pool
        self._store = pool.store
        self._vault = vault
        self._unsaved = Unsaved(pool.store)
        self._lock = threading.Lock()
        self._head = b""
        """The snapshot that the caller last named or was last given."""
        self._known: set[bytes] = set()
        """The snapshots that the running cell may be taken to follow from."""
        self._notices: list[str] = []
        self._last_used = self._ticks = 0.0
        self.running: Running | None = None

    def run(self, at: bytes, context: Context, job: Job, caller: Caller) -> Completed:
        with self._using(at):
            done = self._start(at, context).run(job, caller)
            notices, self._notices = (*self._notices, *done.notices), []
            return replace(done, notices=notices)

    def capture(self, at: bytes) -> Captured:
        with self._using(at):
            return self._capture() if self.running else self._left_over(at)

    def update(self, at: bytes, context: Context, target: bytes) -> Captured:
        with self._using(at):
            old, new = self._store.snapshot(at), self._store.snapshot(target)
            running = self._start(at, context)
            if running.cell.covers:  # They bind the keeper too, so the processes move house.
                self._drop()
                return Captured(target)
            running.write(old, new)
            self._notices += running.capture(new)
            return self._deliver(running)

    def wake(self, at: bytes, context: Context, strict: bool) -> tuple[str, ...]:
        with self._using(at):
            if self.running:
                return tuple(self._notices)
            running = self._start(at, context, strict)
            names = ", ".join(f"`{each.command[:80]}`" for each in running.snapshot.processes[:4])
            restored = f"Background processes were restored with their memory: {names}."
            return tuple(self._notices) or ((restored,) if names else ())

    def processes(self, at: bytes, context: Context) -> tuple[Process, ...]:
        with self._using(at):
            self._start(at, context)
            return self.live_processes()

    def read_process(self, at: bytes, context: Context, pid: int) -> bytes:
        with self._using(at):
            return Console(self._start(at, context).cell, pid).read()

    def write_process(self, at: bytes, context: Context, pid: int, text: bytes) -> bytes:
        with self._using(at):
            return Console(self._start(at, context).cell, pid).write(text)

    def stop_process(self, at: bytes, context: Context, pid: int) -> None:
        with self._using(at):
            Console(self._start(at, context).cell, pid).stop()

    def connect(self, at: bytes, context: Context, port: int) -> socket.socket:
        # A running sandbox is reached without its lock, which a long job may hold.
        if not (running := self.running):
            with self._using(at):
                running = self._start(at, context)
        self._last_used = time.monotonic()
        running.residents.hears_from_host = True
        return running.cell.connect(port)

    def park(self) -> tuple[str, ...]:
        with self._using(None):
            image = self.running.snapshot.image if self.running else None
            reason = self._vault.why_not_stored(image) if image else None
            self._drop()
        if not reason:
            return ()
        return (
            f"The memory of the background processes could not be kept: {reason}. "
            "The next command will restart them.",
        )

    def drop(self) -> bool:
        with self._using(None):
            self._drop()
        return True

    def stand_by(self) -> None:
        if self.running and self._lock.acquire(blocking=False):
            with suppress(ForkbackError, OSError):
                if self.running and not self.running.snapshot.processes:
                    self.running.cell.shell.stand_by()
            self._lock.release()

    def is_up(self) -> bool:
        return self.running is not None

    def is_unchanged(self) -> bool:
        running = self.running
        return bool(running and not running.snapshot.processes and not running.cell.overlays.weight)

    def live_processes(self) -> tuple[Process, ...]:
        if not (running := self.running):
            return ()
        with self._store.objects.batch() as batch:
            table = running.cell.table
            return running.residents.census.peek(table, table.tasks(), batch)

    def tend(self, *, alone: bool) -> None:
        """Let an empty sandbox go, and park an idle one. `alone`: no caller is connected."""
        if not (self.running and self._lock.acquire(blocking=False)):
            return
        try:
            if (running := self.running) and self._is_due(running, alone):
                with self._store.pinned(queue=False):
                    self._leave(running)
        except (ForkbackError, OSError):
            if running:
                running.residents.thaw()
            self._last_used = time.monotonic()  # Its changes stay mounted until they can be stored.
        finally:
            self._lock.release()

    @contextmanager
    def _using(self, at: bytes | None) -> Iterator[None]:
        with self._lock:
            if running := self.running:
                running.residents.wait()
                if not running.cell.is_alive or (at and at not in self._known):
                    self._release(seal=False)
            if at:
                self._head = at
            try:
                yield
            finally:
                self._last_used = time.monotonic()

    def _start(self, at: bytes, context: Context, strict: bool = False) -> Running:
        if self.running:
            self.running.use(context)
            return self.running
        left_over = self._left_over(at)
        running = self._mount(left_over.snapshot, context)
        self._notices += (*left_over.notices, *running.cell.notices)
        if (snapshot := running.snapshot).processes:
            try:
                self._pool.criu = running.residents.restore(snapshot, context)
            except (NoImageError, OSError) as error:
                running.close()
                self._pool.discard(running.cell)
                if strict or context.strict:
                    raise ForkbackError(
                        f"The background processes cannot be restored: {error}. "
                        "Without the strict option they are restarted."
                    ) from error
                running = self._mount(left_over.snapshot, context)
                self._notices.append(running.residents.restart(snapshot.processes, str(error)))
        running.cell.proxy.note(left_over.connections)
        self.running, self._known = running, {at}
        return running

    def _mount(self, at: bytes, context: Context) -> Running:
        cell = self._pool.take(self._store.snapshot(at))
        return Running(cell, self._store, self._vault, at, context)

    def _left_over(self, at: bytes) -> Captured:
        return self._unsaved.get(self._name, at) or Captured(at)

    def _capture(self) -> Captured:
        assert self.running
        self._notices += self.running.capture()
        return self._deliver(self.running)

    def _deliver(self, running: Running) -> Captured:
        captured = Captured(
            running.snapshot_id, tuple(self._notices), running.cell.proxy.take_log()
        )
        self._head, self._notices = captured.snapshot, []
        self._known.add(captured.snapshot)
        self._unsaved.remove(self._name)
        if not running.snapshot.processes and running.cell.overlays.weight > _SEAL_WEIGHT:
            self._release(seal=True)
        return captured

    def _is_due(self, running: Running, alone: bool) -> bool:
        table, now = running.cell.table, time.monotonic()
        if not (tasks := table.tasks()):
            return alone or now - self._last_used > _EMPTY_SECONDS
        ticks, self._ticks = self._ticks, sum(task.ticks for task in tasks.values())
        if self._ticks - ticks >= _BUSY_TICKS or running.cell.proxy.is_busy:
            self._last_used = now
        return 0 < running.context.park_after < now - self._last_used

    def _leave(self, running: Running) -> None:
        running.residents.wait()
        self._notices += running.capture(stay_frozen=True)
        running.residents.wait()
        if (image := running.snapshot.image) and self._vault.why_not_stored(image):
            running.residents.thaw()
            self._last_used = time.monotonic()
            return
        connections = running.cell.proxy.take_log()
        captured = Captured(running.snapshot_id, tuple(self._notices), connections)
        if captured != Captured(self._head):
            self._unsaved.put(self._name, self._head, captured)
        self._notices = []
        self._release(seal=True)

    def _drop(self) -> None:
        self._unsaved.remove(self._name)
        self._notices = []
        self._release(seal=False)

    def _release(self, *, seal: bool) -> None:
        running, self.running = self.running, None
        if running:
            running.close()
            cell = running.cell
            if cell.is_alive and cell.table.tasks():
                cell.kill(wait=True)
            with suppress(OSError):  # Layers are only a cache.
                if seal:
                    self._pool.seal(cell)
            if running.is_touched or running.snapshot.processes:
                self._pool.discard(cell)
            else:
                self._pool.give_back(cell)
