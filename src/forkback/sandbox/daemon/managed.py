"""One branch's sandbox in the daemon. It starts when needed, and ends when idle."""

import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from hashlib import sha256
from typing import Any, Generic, Protocol, TypeVar

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.sandbox.daemon.console import BaseConsole
from forkback.sandbox.daemon.jobs import LocalChild
from forkback.sandbox.daemon.request import Context, Unsaved
from forkback.sandbox.daemon.tasks import BaseTable, Task
from forkback.sandbox.logins import save_newer_logins
from forkback.sandbox.network_policy import NetworkPolicy
from forkback.sandbox.process import Chunk, Completed, Exit, Process, Size, Supervisor
from forkback.sandbox.protocol import Captured, Job
from forkback.sandbox.proxy import Proxy
from forkback.snapshot.ignore import has_work
from forkback.snapshot.snapshot import ProcessRecord
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry

_BUSY_TICKS = 3
_ENDED = Notice("sandbox-ended", "The branch's sandbox was ended while the command ran.")


class Up(Protocol):
    """A sandbox that is up."""

    snapshot_id: bytes
    context: Context
    proxy: Proxy

    @property
    def table(self) -> BaseTable: ...

    @property
    def scratch(self) -> str:
        """Where the daemon finds the jobs' scratch directory."""

    def spawn(self, job: Job) -> LocalChild: ...

    def review(self, status: int, output: bytes) -> Notices:
        """Take note that a job has exited, with this latest output, and give the notices."""

    def capture(self) -> Notices: ...

    def read_workspace(self) -> Entry:
        """The workspace as it is now. Nothing else is captured."""

    def enforce(self, policy: NetworkPolicy) -> None: ...

    def connect(self, port: int) -> socket.socket: ...

    def live_processes(self) -> tuple[ProcessRecord, ...]: ...

    def files_in_use(self) -> tuple[bytes, ...]: ...


_Item = TypeVar("_Item")
_Running = TypeVar("_Running", bound=Up)


class ManagedSandbox(ABC, Generic[_Running]):
    """It carries out the requests of the Sandbox protocol, and the daemon's periodic checks."""

    empty_seconds: float
    """How long it stays up with no process in it, while a caller is connected."""

    def __init__(self, name: str, store: Store) -> None:
        self._name = name
        self._store = store
        self._unsaved = Unsaved(store)
        self._lock = threading.Lock()
        self._launching = threading.Lock()
        """Held to start a shell line, and until an exclusive one exits. It comes before `_lock`."""
        self._children: set[LocalChild] = set()
        """The jobs that are running. They hold no lock, so a capture need not wait for them."""
        self._logins: dict[str, str] = {}
        """Those of a running agent. The daemon saves them, as it outlives the agent's caller."""
        self._head = b""
        """The snapshot that the caller last named or was last given."""
        self._known: set[bytes] = set()
        """The snapshots that it has passed through. Any other means that the branch has moved."""
        self._notices: list[Notice] = []
        self._last_used = self._ticks = 0.0
        self.running: _Running | None = None

    def spawn(self, at: bytes, context: Context, job: Job) -> "ManagedJob":
        with ExitStack() as launch, ExitStack() as held:
            if not job.serves_files:
                (held if job.is_exclusive else launch).enter_context(self._launching)
            with self._using(at):
                running = self._start(at, context)
                if job.model_hosts:
                    running.enforce(running.proxy.policy._replace(models=job.model_hosts))
                child = running.spawn(job)
                child.starts_servers = job.starts_servers
                child.has_job_control = job.job_control
                self._logins |= job.logins
                running.table.jobs.add(child.foreground)
                for other in self._children:
                    other.is_latest &= job.serves_files
                self._children.add(child)
            held.callback(self._finish, job, child)
            return ManagedJob(self, child, held.pop_all())

    def run(self, at: bytes, context: Context, job: Job) -> Completed:
        """Run a job of the daemon's own to its end."""
        return Supervisor().run(partial(self.spawn, at, context, job), job.timeout)

    def take_notices(self) -> Notices:
        with self._lock:
            notices, self._notices = self._notices, []
        return tuple(notices)

    def capture(self, at: bytes) -> Captured:
        with self._using(at):
            if not self.running:
                return self._left_over(at)
            self._notices += self.running.capture()
            return self._deliver(self.running)

    def peek(self, at: bytes) -> bytes:
        with self._using(at), self._store.pinned(queue=False):
            try:
                now = self.running and self.running.read_workspace()
            except OSError:  # A file has gone while it was read. A capture reports any other fault.
                return os.urandom(16)
            if not (now and has_work(self._store.trees, self._store.snapshot(at).workspace, now)):
                return b""
            return sha256(repr(now).encode()).digest()

    def processes(self, at: bytes, context: Context) -> tuple[ProcessRecord, ...]:
        with self._using(at):
            return self._start(at, context).live_processes()

    def files_in_use(self, at: bytes, context: Context) -> tuple[bytes, ...]:
        with self._using(at):
            return self._start(at, context).files_in_use()

    @contextmanager
    def console(self, at: bytes, context: Context, pid: int) -> Iterator[BaseConsole]:
        with self._using(at):
            yield self._console(self._start(at, context), pid)

    def connect(self, at: bytes, context: Context, port: int) -> socket.socket:
        # A running sandbox is reached without its lock, which a long capture may hold.
        if not (running := self.running):
            with self._using(at):
                running = self._start(at, context)
        self._last_used = time.monotonic()
        return running.connect(port)

    def has_jobs(self) -> bool:
        return bool(self._children)

    def end_jobs(self) -> None:
        with self.settled():
            for child in self._children:
                child.spares_background = True
                child.kill()

    def drop(self) -> bool:
        with self.settled():
            self._drop()
        return True

    def put_away(self) -> None:
        """Park it for the next daemon. Processes whose memory cannot be kept will be restarted."""
        with self.settled():
            if self.running:
                self._leave(self.running)
            if self.running:
                self._put_by(self.running)
                self.end()

    def settled(self) -> AbstractContextManager[None]:
        """Lock the sandbox, after waiting for any dump that is under way."""
        return self._using(None)

    def is_up(self) -> bool:
        return self.running is not None

    def is_gone(self) -> bool:
        """Whether it is down and no request is using it, so that it can be forgotten."""
        return not (self.running or self._lock.locked())

    def live_processes(self) -> tuple[ProcessRecord, ...]:
        return self._read_unlocked(lambda running: running.live_processes())

    def ports(self) -> tuple[int, ...]:
        return self._read_unlocked(lambda running: tuple(sorted(running.table.ports())))

    def _read_unlocked(self, read: Callable[[_Running], tuple[_Item, ...]]) -> tuple[_Item, ...]:
        """This takes no lock, so that `ps` never waits. The sandbox may end while it is read."""
        if not (running := self.running):
            return ()
        try:
            found = read(running)
        except (OSError, ValueError):
            if running is self.running:
                raise
            return ()
        return found if running is self.running else ()

    def tend(self, *, alone: bool) -> None:
        """End an empty sandbox, and park an idle one. `alone` means that no caller is there."""
        if not (self.running and self._lock.acquire(blocking=False)):
            return
        try:
            if (running := self.running) and not self._children and self._is_due(running, alone):
                self._leave(running)
        except (ForkbackError, OSError):
            self._last_used = time.monotonic()  # Its changes stay until they can be stored.
        finally:
            self._lock.release()

    def end(self) -> None:
        """End the sandbox, if it is up, with its jobs, and keep nothing of it."""
        while self._children:
            child = self._children.pop()
            child.was_evicted = child.status is None
            child.close()
        if self.running:
            self.running.table.jobs.clear()
            self._save_logins(self.running)
        self._end()

    @abstractmethod
    def update(self, at: bytes, context: Context, target: bytes) -> Captured: ...

    @abstractmethod
    def wake(self, at: bytes, context: Context, strict: bool) -> tuple[str, ...]: ...

    @abstractmethod
    def park(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _start(self, at: bytes, context: Context, strict: bool = False) -> _Running:
        """Return the running sandbox, and start it first if it is down."""

    @abstractmethod
    def _leave(self, running: _Running) -> None:
        """Capture the sandbox, keep the capture for the next step, and end the sandbox."""

    @abstractmethod
    def _console(self, running: _Running, pid: int) -> BaseConsole: ...

    @abstractmethod
    def _tasks(self, running: _Running) -> dict[int, Task]:
        """List its processes, for the periodic check of whether it is idle."""

    def _settle(self, running: _Running) -> None:
        """Before each request, wait for work that the last one left in the background."""

    def _finish(self, job: Job, child: LocalChild) -> None:
        with self.settled():
            child.close()
            if child in self._children and self.running:
                self._children.remove(child)
                if job.model_hosts:
                    self.running.enforce(self.running.proxy.policy._replace(models=()))
                if job.logins:
                    self._save_logins(self.running)
                self.running.table.jobs.remove(child.foreground)
                output = b"" if job.serves_files else child.latest.since(0)
                self._notices += self.running.review(child.status or 0, output)

    def _save_logins(self, running: _Running) -> None:
        if logins := self._logins:
            self._logins = {}
            save_newer_logins(running.scratch, logins)

    @contextmanager
    def _using(self, at: bytes | None) -> Iterator[None]:
        with self._lock:
            if self.running:
                self._settle(self.running)
            if at and at not in self._known:
                self.end()
            self._head = at or self._head
            try:
                yield
            finally:
                self._last_used = time.monotonic()

    def _left_over(self, at: bytes) -> Captured:
        return self._unsaved.get(self._name, at) or Captured(at)

    def _take_captured(self, running: _Running) -> Captured:
        return Captured(running.snapshot_id, tuple(self._notices), running.proxy.take_log())

    def _deliver(self, running: _Running) -> Captured:
        captured = self._take_captured(running)
        self._head, self._notices = captured.snapshot, []
        self._known.add(captured.snapshot)
        self._unsaved.remove(self._name)
        return captured

    def _put_by(self, running: _Running) -> None:
        """Store a capture that no caller has asked for, so that the next step commits it."""
        if (captured := self._take_captured(running)) != Captured(self._head):
            self._unsaved.put(self._name, self._head, captured)
        self._notices = []

    def _drop(self) -> None:
        self._unsaved.remove(self._name)
        self._notices = []
        self.end()

    def _is_due(self, running: _Running, alone: bool) -> bool:
        tasks, now = self._tasks(running), time.monotonic()
        if not tasks:
            return alone or now - self._last_used > self.empty_seconds
        ticks, self._ticks = self._ticks, sum(task.ticks for task in tasks.values())
        if self._ticks - ticks >= _BUSY_TICKS or running.proxy.is_busy:
            self._last_used = now
        return 0 < running.context.park_after < now - self._last_used


class ManagedJob(Process):
    """A running job, which takes its sandbox's lock for whatever a capture must not meet."""

    def __init__(self, sandbox: ManagedSandbox[Any], child: LocalChild, held: ExitStack) -> None:
        """Closing `held` tells the sandbox that the job is over."""
        self.child = child
        self._sandbox = sandbox
        self._held = held

    def read(self, timeout: float | None = None, wake: int | None = None) -> Chunk | Exit | None:
        event = self.child.read(timeout, wake)
        if isinstance(event, Exit):
            self.close()
            if self.child.was_evicted:
                return event._replace(notices=(_ENDED,))
            return event._replace(notices=self._sandbox.take_notices())
        return event

    def write(self, data: bytes) -> None:
        self.child.write(data)

    def resize(self, size: Size) -> None:
        self.child.resize(size)

    def signal(self, number: int) -> None:
        with self._sandbox.settled():
            self.child.signal(number)

    def kill(self) -> None:
        with self._sandbox.settled():
            self.child.kill()

    def close(self) -> None:
        self._held.close()


def not_restored(reason: object) -> ForkbackError:
    return ForkbackError(
        f"The background processes cannot be restored: {reason}. "
        "Without the strict option they are restarted."
    )
