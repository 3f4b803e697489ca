"""The background process of a store. It holds the sandboxes, so they outlive their callers.

With no caller and no sandbox it soon rests, which keeps only its code loaded, and later leaves.
"""

import os
import resource
import socket
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from forkback.errors import BusyError, ForkbackError
from forkback.sandbox.daemon import messages
from forkback.sandbox.daemon.answers import answer, failure, perform
from forkback.sandbox.daemon.freshness import LoadedCode
from forkback.sandbox.daemon.managed import ManagedSandbox
from forkback.sandbox.daemon.messages import Leave, Request, SandboxRequest
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.tasks import wait_until
from forkback.sandbox.daemon.wire import Wire, read_key
from forkback.sandbox.protocol import Check
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry

_TICK = 0.5
_REST_AFTER, _LEAVE_AFTER = 10.0, 300.0
_MOST_OPEN_ON_MACOS = 10240
_BUSY = {
    "none": "The {0} driver is running commands for this workspace, so no other driver can. "
    "Use --driver {0}, or `forkback stop`.",
    "park": "An older version of Forkback is running a command here. Try again once it has ended.",
}

_Sandbox = TypeVar("_Sandbox", bound=ManagedSandbox[Any])


class Daemon(ABC, Generic[_Sandbox]):
    driver: str

    def __init__(self, store: Store) -> None:
        self._store = store
        self._key = read_key(store.path)
        self._sandboxes: dict[str, _Sandbox] = {}
        self._asking: Counter[str | None] = Counter()
        """How many requests are under way for each sandbox."""
        self._sandboxes_lock = threading.Lock()
        self._accepting = threading.Lock()
        """It is held to accept a caller, and is never released once the daemon begins to exit."""
        self._admitting = threading.Lock()
        """Later callers wait for it while the daemon decides whether to make way for a new one."""
        self._callers: set[Wire] = set()
        self._admitted: set[Wire] = set()
        self._last_needed = time.monotonic()
        self._code = LoadedCode()
        self._origin = b""
        """That of its first caller, who started it."""
        self._is_resting = False

    def serve(self, listener: socket.socket) -> NoReturn:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        most_here = most if sys.platform == "linux" else min(most, _MOST_OPEN_ON_MACOS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_here, most))
        # Threads switch more often, so that background work delays a waiting caller less.
        sys.setswitchinterval(0.0005)
        threading.Thread(target=self.accept, args=(listener,), daemon=True).start()
        threading.Thread(target=self._store.database.sync_for_others, daemon=True).start()
        self.tend()

    def accept(self, listener: socket.socket) -> NoReturn:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                time.sleep(_TICK)  # No descriptor is free until some sandbox ends.
                continue
            with self._accepting:
                self._callers.add(wire := Wire(connection))
            threading.Thread(target=self._attend, args=(wire,), daemon=True).start()

    def tend(self) -> NoReturn:
        while os.stat(".").st_nlink and os.path.exists(self._store.database.path):
            time.sleep(_TICK)
            self._tick()
            with self._accepting:
                if self._callers or any(sandbox.is_up() for sandbox in self._sandboxes.values()):
                    self._last_needed = time.monotonic()
                elif (idle := time.monotonic() - self._last_needed) > _LEAVE_AFTER:
                    self._leave()
                elif idle > _REST_AFTER:
                    self._is_resting = True
                    self._rest()
        os._exit(0)  # The store was deleted.

    @abstractmethod
    def _new_sandbox(self, name: str) -> _Sandbox: ...

    @abstractmethod
    def _trees_in_use(self) -> Iterable[Entry]: ...

    @abstractmethod
    def _trim(self, keep: Collection[bytes]) -> None: ...

    @abstractmethod
    def _diagnose(self, context: Context) -> list[Check]: ...

    @abstractmethod
    def _close(self) -> None:
        """End every sandbox, as the daemon leaves."""

    def _rest(self) -> None:
        """Give up what was kept ready for the next step."""

    def _wake(self) -> None:
        """Begin to make that ready again, as a caller has come."""

    def _expect(self, at: bytes) -> None:
        """Begin on a sandbox at a snapshot, while its caller is still recording the fork."""

    def _tick(self) -> None:
        for name, sandbox in list(self._sandboxes.items()):
            sandbox.tend(alone=not self._callers)
            # Those that are down are forgotten, as a daemon may serve millions of short forks.
            with self._sandboxes_lock:
                if sandbox.is_gone() and not self._asking[name]:
                    del self._sandboxes[name]

    def _after_answer(self, wire: Wire, request: Request[Any]) -> None:
        """Do the background work that no caller should wait for."""

    def _dismiss(self, asker: Wire, request: Leave) -> NoReturn:
        """The asker's connection closes last, which tells it that the daemon has gone."""
        wait_until(lambda: not self._asking, _TICK)
        with self._sandboxes_lock:  # While this is held, no request can begin.
            sandboxes = list(self._sandboxes.values())
            if request.sandboxes != "end":
                has_processes = any(sandbox.live_processes() for sandbox in sandboxes)
                if self._asking or (has_processes and request.sandboxes == "none"):
                    raise BusyError(_BUSY[request.sandboxes].format(self.driver))
                for sandbox in sandboxes:
                    sandbox.put_away()
            with self._accepting:
                for wire in self._callers - {asker}:
                    with suppress(OSError):
                        wire.socket.shutdown(socket.SHUT_RDWR)
                self._leave()

    def _leave(self) -> NoReturn:
        try:
            self._close()
            self._store.database.close()
        except Exception:
            traceback.print_exc()
        os._exit(0)

    def _attend(self, wire: Wire) -> None:
        with suppress(EOFError, OSError), wire.socket:
            if self._is_resting:
                self._wake()
            is_admitted = wire.receive_key() == self._key
            if is_admitted:
                self._admit(wire, wire.receive_origin())
                wire.send(messages.Greeting(messages.VERSION, self.driver))
            while is_admitted:
                self._answer(wire, wire.receive(messages.FromCaller))
        with self._accepting:
            self._callers.discard(wire)
            self._admitted.discard(wire)

    def _admit(self, wire: Wire, origin: bytes) -> None:
        """The daemon leaves if its code has changed, or if it rests and a new one would differ.

        The caller then starts a new one. A daemon that is in use or cannot park has to stay.
        """
        with self._admitting:
            if not self._admitted and self._code.has_changed():
                with suppress(ForkbackError, OSError):
                    self._dismiss(wire, Leave("park"))
            self._admitted.add(wire)
        with self._accepting:
            self._origin = self._origin or origin
            if self._is_resting and origin != self._origin:
                self._leave()
            self._is_resting, self._last_needed = False, time.monotonic()

    def _answer(self, wire: Wire, request: messages.FromCaller) -> None:
        if isinstance(request, Leave):
            answer(wire, partial(self._dismiss, wire, request))
        elif isinstance(request, messages.Expect):
            if not ((sandbox := self._sandboxes.get(request.sandbox)) and sandbox.is_up()):
                with suppress(ForkbackError, OSError):  # The job will meet the same fault.
                    self._expect(request.at)
        elif isinstance(request, Request):  # A signal here is for a job that has since ended.
            with self._keeping(request.sandbox if isinstance(request, SandboxRequest) else None):
                answer(wire, partial(self._perform, request))
                self._after_answer(wire, request)

    def _perform(self, request: Request[Any]) -> object:
        if isinstance(request, SandboxRequest):
            return perform(self._sandboxes[request.sandbox], request)
        sandboxes = dict(self._sandboxes)
        match request:
            case messages.ListRunning():
                listed = ((name, sandbox.live_processes()) for name, sandbox in sandboxes.items())
                return {name: processes for name, processes in listed if processes}
            case messages.ListSnapshots():
                up = filter(None, (sandbox.running for sandbox in sandboxes.values()))
                cached = (self._store.put_snapshot(Snapshot(tree)) for tree in self._trees_in_use())
                return {*(running.snapshot_id for running in up), *cached}
            case messages.Trim(keep):
                self._trim(keep)
            case messages.Diagnose(context):
                return self._diagnose(context)
        return None

    @contextmanager
    def _keeping(self, name: str | None) -> Iterator[None]:
        """Make the sandbox of that name if there is none, and keep it until the block ends."""
        with self._sandboxes_lock:
            if name is not None and name not in self._sandboxes:
                self._sandboxes[name] = self._new_sandbox(name)
            self._asking[name] += 1
        try:
            yield
        finally:
            with self._sandboxes_lock:
                self._asking[name] -= 1
                if not self._asking[name]:
                    del self._asking[name]


def refuse(listener: socket.socket, error: Exception) -> NoReturn:
    """Tell whoever started the daemon why there is none."""
    wire = Wire(listener.accept()[0])
    wire.receive_key()
    wire.receive_origin()
    wire.send(failure(error))
    os._exit(1)
