"""One branch's sandbox in the keeper. It starts when needed, and ends when idle."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.sandbox.keeper.request import Caller, Context, Unsaved
from forkback.sandbox.portable import policy
from forkback.sandbox.portable.console import Console
from forkback.sandbox.portable.running import NO_MEMORY, Running
from forkback.sandbox.portable.shelf import Shelf
from forkback.sandbox.protocol import Captured, Completed, Job
from forkback.snapshot.snapshot import Process

_EMPTY_SECONDS = 30.0
_BUSY_TICKS = 3
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_UNCONFINED = (
    f"Commands are not confined, as {policy.NO_CONFINEMENT}. What they write outside the "
    "workspace changes the host, and cannot be reverted."
)
_LEFT_OUT = "The portable driver does not show what another driver captured outside the workspace."


class Session:
    """Its public methods are those of the Sandbox protocol, and what the keeper tends it with."""

    def __init__(self, name: str, shelf: Shelf) -> None:
        self._name = name
        self._shelf = shelf
        self._store = shelf.store
        self._unsaved = Unsaved(shelf.store)
        self._lock = threading.Lock()
        self._head = b""
        """The snapshot that the caller last named or was last given."""
        self._known: set[bytes] = set()
        """The snapshots that the running sandbox may be taken to follow from."""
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
            if not self.running:
                return self._left_over(at)
            self._notices += self.running.capture()
            return self._deliver(self.running)

    def update(self, at: bytes, context: Context, target: bytes) -> Captured:
        with self._using(at):
            running, new = self._start(at, context), self._store.snapshot(target)
            running.place.is_touched = True
            running.place.show(new)
            self._notices += running.capture(new)
            return self._deliver(running)

    def wake(self, at: bytes, context: Context, strict: bool) -> tuple[str, ...]:
        with self._using(at):
            self._start(at, context, strict)
            return tuple(self._notices)

    def processes(self, at: bytes, context: Context) -> tuple[Process, ...]:
        with self._using(at):
            return self._start(at, context).live_processes()

    def read_process(self, at: bytes, context: Context, pid: int) -> bytes:
        with self._using(at):
            return Console(self._start(at, context), pid).read()

    def write_process(self, at: bytes, context: Context, pid: int, text: bytes) -> bytes:
        with self._using(at):
            return Console(self._start(at, context), pid).write(text)

    def stop_process(self, at: bytes, context: Context, pid: int) -> None:
        with self._using(at):
            Console(self._start(at, context), pid).stop()

    def connect(self, at: bytes, context: Context, port: int) -> socket.socket:
        # A running sandbox is reached without its lock, which a long job may hold.
        if not (running := self.running):
            with self._using(at):
                running = self._start(at, context)
        self._last_used = time.monotonic()
        for address in running.table.listeners(port):  # The port is the host's, so ask whose it is.
            with suppress(OSError):
                return socket.create_connection((_ANY_ADDRESS.get(address, address), port))
        raise ForkbackError(
            f"Nothing listens on port {port} in that branch. Start its server first."
        )

    def park(self) -> tuple[str, ...]:
        had_processes = bool(self.live_processes())
        self.drop()
        notice = f"The next command will restart the background processes, as {NO_MEMORY}."
        return (notice,) * had_processes

    def drop(self) -> bool:
        with self._using(None):
            self._unsaved.remove(self._name)
            self._notices = []
            self.end()
        return True

    def is_up(self) -> bool:
        return self.running is not None

    def live_processes(self) -> tuple[Process, ...]:
        return running.live_processes() if (running := self.running) else ()

    def tend(self, *, alone: bool) -> None:
        """Let an empty sandbox go, and park an idle one. `alone`: no caller is connected."""
        if not (self.running and self._lock.acquire(blocking=False)):
            return
        try:
            if (running := self.running) and self._is_due(running, alone):
                self._leave(running)
        except (ForkbackError, OSError):
            self._last_used = time.monotonic()  # Its changes stay until they can be stored.
        finally:
            self._lock.release()

    def end(self) -> None:
        running, self.running = self.running, None
        if running:
            running.close()
            self._shelf.give_back(running.place)

    @contextmanager
    def _using(self, at: bytes | None) -> Iterator[None]:
        with self._lock:
            if at and at not in self._known:
                self.end()
            self._head = at or self._head
            try:
                yield
            finally:
                self._last_used = time.monotonic()

    def _start(self, at: bytes, context: Context, strict: bool = False) -> Running:
        if self.running and not self.running.starter.is_alive:
            self._leave(self.running)
        if self.running:
            self.running.use(context)
            return self.running
        left_over = self._left_over(at)
        snapshot = self._store.snapshot(left_over.snapshot)
        if snapshot.processes and (strict or context.strict):
            raise ForkbackError(
                f"The background processes cannot be restored: {NO_MEMORY}. "
                "Without the strict option they are restarted."
            )
        place = self._shelf.take(self._name, snapshot)
        try:
            running = Running(self._shelf, place, left_over.snapshot, context)
        except BaseException:
            self._shelf.give_back(place)
            raise
        self.running, self._known = running, {at}
        running.proxy.note(left_over.connections)
        self._notices += left_over.notices
        if snapshot.processes:
            self._notices.append(running.restart())
        self._notices += [_LEFT_OUT] * place.leaves_out(snapshot)
        self._notices += [_UNCONFINED] * (not policy.this_system().confines)
        return running

    def _left_over(self, at: bytes) -> Captured:
        return self._unsaved.get(self._name, at) or Captured(at)

    def _deliver(self, running: Running) -> Captured:
        captured = Captured(running.snapshot_id, tuple(self._notices), running.proxy.take_log())
        self._head, self._notices = captured.snapshot, []
        self._known.add(captured.snapshot)
        self._unsaved.remove(self._name)
        return captured

    def _is_due(self, running: Running, alone: bool) -> bool:
        tasks, now = running.table.tasks(), time.monotonic()
        running.starter.tell_sessions()
        if not tasks:
            return alone or now - self._last_used > _EMPTY_SECONDS
        ticks, self._ticks = self._ticks, sum(task.ticks for task in tasks.values())
        if self._ticks - ticks >= _BUSY_TICKS or running.proxy.is_busy:
            self._last_used = now
        return 0 < running.context.park_after < now - self._last_used

    def _leave(self, running: Running) -> None:
        """End it, and keep what it holds for the next step to commit."""
        with self._store.pinned(queue=False):
            self._notices += running.capture()
            captured = Captured(running.snapshot_id, tuple(self._notices), running.proxy.take_log())
            if captured != Captured(self._head):
                self._unsaved.put(self._name, self._head, captured)
        self._notices = []
        self.end()
