"""The background process of a store. It holds the sandboxes, so they outlive their callers.

It leaves by itself once it has no caller and no sandbox.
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
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Generic, NoReturn, TypeVar

from forkback.errors import ForkbackError
from forkback.sandbox.child import readable
from forkback.sandbox.daemon.session import BaseSession, SessionJob
from forkback.sandbox.daemon.trouble import explain_kernel_error
from forkback.sandbox.daemon.wire import GREETING, Wire, read_key
from forkback.sandbox.process import Exit
from forkback.snapshot.snapshot import Process
from forkback.snapshot.store import Store

_TICK = 0.5
_LINGER = 10.0
_MOST_OPEN_ON_MACOS = 10240


_Session = TypeVar("_Session", bound=BaseSession[Any])


class Daemon(ABC, Generic[_Session]):
    """A request names a sandbox and one of its session's methods, or none and one of these."""

    driver: str

    def __init__(self, store: Store) -> None:
        self._store = store
        self._key = read_key(store.path)
        self._sessions: dict[str, _Session] = {}
        self._asking: Counter[str | None] = Counter()
        """How many requests are under way for each session."""
        self._sessions_lock = threading.Lock()
        self._door = threading.Lock()
        """Held to let a caller in, and for good once the daemon has decided to leave."""
        self._callers: set[Wire] = set()
        self._last_needed = time.monotonic()

    def serve(self, listener: socket.socket) -> NoReturn:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        most_here = most if sys.platform == "linux" else min(most, _MOST_OPEN_ON_MACOS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_here, most))
        sys.setswitchinterval(0.0005)  # Chores share the interpreter with callers who are waiting.
        threading.Thread(target=self.accept, args=(listener,), daemon=True).start()
        threading.Thread(target=self._store.database.sync_for_others, daemon=True).start()
        self.tend()

    def accept(self, listener: socket.socket) -> NoReturn:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                time.sleep(_TICK)  # Out of descriptors, until a sandbox goes.
                continue
            with self._door:
                self._callers.add(wire := Wire(connection))
            threading.Thread(target=self._attend, args=(wire,), daemon=True).start()

    def tend(self) -> NoReturn:
        while os.stat(".").st_nlink and os.path.exists(self._store.database.path):
            time.sleep(_TICK)
            self._tick()
            with self._door:
                if self._callers or any(session.is_up() for session in self._sessions.values()):
                    self._last_needed = time.monotonic()
                elif time.monotonic() - self._last_needed > _LINGER:
                    self._leave()
        os._exit(0)  # The store was deleted.

    def running(self) -> dict[str, tuple[Process, ...]]:
        listed = ((name, each.live_processes()) for name, each in list(self._sessions.items()))
        return {name: processes for name, processes in listed if processes}

    def is_idle(self) -> bool:
        """Whether it can leave for another driver's daemon. It lets its empty sandboxes go."""
        for session in list(self._sessions.values()):
            if not session.live_processes():
                session.tend(alone=True)
        return not any(session.is_up() for session in list(self._sessions.values()))

    @abstractmethod
    def _new_session(self, name: str) -> _Session: ...

    @abstractmethod
    def _close(self) -> None:
        """End every sandbox, as the daemon leaves."""

    def _tick(self) -> None:
        for name, session in list(self._sessions.items()):
            session.tend(alone=not self._callers)
            with self._sessions_lock:  # A daemon may live through millions of throwaway forks.
                if session.is_gone() and not self._asking[name]:
                    del self._sessions[name]

    def _after_answer(self, wire: Wire, name: str | None, method: str) -> None:
        """For chores that no caller should wait for."""

    def _shut_down(self, asker: Wire) -> NoReturn:
        """The asker's connection closes last, which tells it that all is over."""
        with self._door:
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
            is_admitted = wire.receive_key() == self._key
            if is_admitted:
                wire.send(GREETING, None, self.driver)
            while is_admitted:
                name, method, arguments = wire.receive()
                if method == "shut_down":
                    self._shut_down(wire)
                if method not in ("kill", "signal"):  # These were for a job that has since ended.
                    with self._keeping(name):
                        self._answer(wire, name, method, arguments)
        with self._door:
            self._callers.discard(wire)

    def _answer(
        self, wire: Wire, name: str | None, method: str, arguments: tuple[Any, ...]
    ) -> None:
        try:
            result = getattr(self if name is None else self._sessions[name], method)(*arguments)
            if isinstance(result, SessionJob):
                with closing(result):
                    result = _relay(result, wire)
        except _CallerGoneError:
            raise EOFError from None
        except Exception as error:
            wire.send("error", explain(error))
            return
        if isinstance(result, socket.socket):
            with result:
                wire.send("result", None)
                wire.send_descriptor(result.fileno())
        else:
            wire.send("result", result)
        self._after_answer(wire, name, method)

    @contextmanager
    def _keeping(self, name: str | None) -> Iterator[None]:
        """Make the session of that name if there is none, and keep it until the block ends."""
        with self._sessions_lock:
            if name is not None and name not in self._sessions:
                self._sessions[name] = self._new_session(name)
            self._asking[name] += 1
        try:
            yield
        finally:
            with self._sessions_lock:
                self._asking[name] -= 1
                if not self._asking[name]:
                    del self._asking[name]


def refuse(listener: socket.socket, error: Exception) -> NoReturn:
    """Tell whoever started the daemon why there is none."""
    wire = Wire(listener.accept()[0])
    wire.receive_key()
    wire.send(GREETING, str(explain(error)))
    os._exit(1)


class _CallerGoneError(Exception):
    pass


def _relay(job: SessionJob, wire: Wire) -> Exit:
    """Pass a job's output to its caller, and the caller's signals to the job, until it exits."""
    keys, caller = job.child.input, wire.socket.fileno()
    with _talking():
        wire.send("result", keys.descriptor is not None)
        if keys.descriptor is not None:
            wire.send_descriptor(keys.descriptor)
            keys.close()  # The job must see the end of its input when the caller closes that.
    while not isinstance(event := job.read(wake=caller), Exit):
        if event:
            with _talking():
                wire.send("result", event)
        elif readable([caller], 0):
            with _talking():
                _, method, arguments = wire.receive()
            getattr(job, method)(*arguments)
    return event


@contextmanager
def _talking() -> Iterator[None]:
    """Tell a caller who has hung up from a failure of the sandbox."""
    try:
        yield
    except (EOFError, OSError):
        raise _CallerGoneError from None


def explain(error: Exception) -> ForkbackError:
    if isinstance(error, ForkbackError):
        return error
    with suppress(OSError):  # The log is on the store's disk, which may be what is full.
        traceback.print_exception(error)
    if isinstance(error, OSError):
        return explain_kernel_error(error)
    return ForkbackError(f"The sandbox failed: {error!r}. The store's daemon.log has the details.")
