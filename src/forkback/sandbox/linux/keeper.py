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
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NoReturn

from forkback.errors import ForkbackError
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.request import Context
from forkback.sandbox.linux.session import Session
from forkback.sandbox.linux.shell import Caller
from forkback.sandbox.linux.trouble import explain_kernel_error
from forkback.sandbox.linux.vault import Vault
from forkback.sandbox.linux.wire import GREETING, Wire
from forkback.sandbox.protocol import Check
from forkback.snapshot.snapshot import Process, Snapshot
from forkback.snapshot.store import Store

_TICK = 0.5
_LINGER = 10.0
_UNCHANGED_KEPT = 2


def serve(
    store_path: str, workspace: str, listener: socket.socket, init_parent: socket.socket | OSError
) -> NoReturn:
    try:
        if isinstance(init_parent, OSError):
            raise init_parent
        keeper = Keeper(Store(store_path), workspace, init_parent)
    except (OSError, ForkbackError) as error:
        Wire(listener.accept()[0]).send(GREETING, str(_explain(error)))
        os._exit(1)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.setswitchinterval(0.0005)  # Chores share the interpreter with callers who are waiting.
    threading.Thread(target=keeper.accept, args=(listener,), daemon=True).start()
    keeper.tend()


class Keeper:
    """A request names a sandbox and one of its session's methods, or none and one of these."""

    def __init__(self, store: Store, workspace: str, init_parent: socket.socket) -> None:
        self._store = store
        self._pool = Pool(store, workspace, init_parent)
        self._vault = Vault(store)
        self._sessions: dict[str, Session] = {}
        self._unchanged: list[Session] = []
        self._door = threading.Lock()
        """Held to let a caller in, and for good once the keeper has decided to leave."""
        self._callers: set[Wire] = set()
        self._last_needed = time.monotonic()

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
            for session in list(self._sessions.values()):
                session.tend(alone=not self._callers)
            with self._door:
                if self._callers or any(session.running for session in self._sessions.values()):
                    self._last_needed = time.monotonic()
                elif time.monotonic() - self._last_needed > _LINGER:
                    self._leave()
        os._exit(0)  # The store was deleted.

    def running(self) -> dict[str, tuple[Process, ...]]:
        listed = ((name, each.live_processes()) for name, each in list(self._sessions.items()))
        return {name: processes for name, processes in listed if processes}

    def snapshots_in_use(self) -> set[bytes]:
        running = (session.running for session in list(self._sessions.values()))
        mounted = (self._store.put_snapshot(Snapshot(tree)) for tree in self._pool.trees_in_use())
        return {*(each.snapshot_id for each in running if each), *mounted}

    def trim(self, keep: Collection[bytes]) -> None:
        self._pool.trim(map(self._store.snapshot, keep))
        self._vault.trim()

    def diagnose(self, context: Context) -> list[Check]:
        from forkback.sandbox.linux.doctor import diagnose

        return diagnose(self._pool, self._vault, context)

    def _shut_down(self, asker: Wire) -> NoReturn:
        """The asker's connection closes last, which tells it that all is over."""
        with self._door:
            for wire in self._callers - {asker}:
                with suppress(OSError):
                    wire.socket.shutdown(socket.SHUT_RDWR)
            self._leave()

    def _leave(self) -> NoReturn:
        try:
            for session in list(self._sessions.values()):
                if running := session.running:
                    running.residents.wait()
            self._vault.flush()
            self._pool.close()
            self._store.close()
        except Exception:
            traceback.print_exc()
        os._exit(0)

    def _attend(self, wire: Wire) -> None:
        with suppress(EOFError, OSError), wire.socket:
            wire.send(GREETING, None)
            while True:
                name, method, arguments = wire.receive()
                if method == "shut_down":
                    self._shut_down(wire)
                if method != "interrupt":  # It has done its work by making the socket readable.
                    self._answer(wire, name, method, arguments)
        with self._door:
            self._callers.discard(wire)

    def _answer(
        self, wire: Wire, name: str | None, method: str, arguments: tuple[Any, ...]
    ) -> None:
        if method == "run":
            *arguments_list, streams = arguments
            caller = Caller(_forwarder(wire) if streams else None, wire.socket.fileno())
            arguments = (*arguments_list, caller)
        try:
            result = getattr(self if name is None else self._session(name), method)(*arguments)
        except Exception as error:
            wire.send("error", _explain(error))
            return
        if isinstance(result, socket.socket):
            with result:
                wire.send("result", None)
                wire.send_socket(result)
        else:
            wire.send("result", result)
        # Not between a job and its capture, which someone is waiting for.
        if method != "run" or not wire.has_more(within=0.002):
            self._restock(self._sessions.get(name) if name else None)

    def _restock(self, last_used: Session | None) -> None:
        if last_used:
            last_used.stand_by()
        # A sandbox that has changed nothing loses nothing by handing its cell on.
        if last_used and last_used.is_unchanged() and last_used not in self._unchanged:
            self._unchanged.append(last_used)
            if (
                len(self._unchanged) > _UNCHANGED_KEPT
                and (oldest := self._unchanged.pop(0)).is_unchanged()
            ):
                self._pool.later(oldest.tend, alone=True)
        self._pool.refill()

    def _session(self, name: str) -> Session:
        session = self._sessions.get(name)
        return session or self._sessions.setdefault(name, Session(name, self._pool, self._vault))


def _forwarder(wire: Wire) -> Any:
    def forward(stream: str, data: bytes) -> None:
        with suppress(OSError):  # A caller who has gone shows as an interrupt.
            wire.send(stream, data)

    return forward


def _explain(error: Exception) -> ForkbackError:
    if isinstance(error, ForkbackError):
        return error
    traceback.print_exception(error)
    if isinstance(error, OSError):
        return explain_kernel_error(error)
    return ForkbackError(f"The sandbox failed: {error!r}. The store's keeper.log has the details.")
