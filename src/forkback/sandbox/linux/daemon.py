"""The daemon of the Linux driver."""

import os
import select
import socket
import threading
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

from forkback.errors import ForkbackError
from forkback.sandbox.daemon.messages import Request, SandboxRequest, Spawn, Wake
from forkback.sandbox.daemon.request import Context, Unsaved
from forkback.sandbox.daemon.server import Daemon, refuse
from forkback.sandbox.daemon.wire import Wire
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.sandbox import LinuxSandbox
from forkback.sandbox.linux.spare import Spare
from forkback.sandbox.protocol import Check
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry
from forkback.trace.history import History

_UNCHANGED_KEPT = 2


def serve(
    store_path: str, workspace: str, listener: socket.socket, init_parent: socket.socket | OSError
) -> NoReturn:
    try:
        if isinstance(init_parent, OSError):
            raise init_parent
        daemon = LinuxDaemon(Store(store_path), workspace, init_parent)
    except (OSError, ForkbackError) as error:
        refuse(listener, error)
    threading.Thread(target=_end_with, args=(init_parent,), daemon=True).start()
    daemon.serve(listener)


def _end_with(init_parent: socket.socket) -> NoReturn:
    """Exit if the parent of inits is killed, as only a new daemon could start a sandbox."""
    select.select([init_parent], [], [])
    os._exit(1)


class LinuxDaemon(Daemon[LinuxSandbox]):
    driver = "linux"

    def __init__(self, store: Store, workspace: str, init_parent: socket.socket) -> None:
        super().__init__(store)
        self._pool = Pool(store, workspace, init_parent)
        self._checkpoints = CheckpointCache(store)
        self._spare = Spare(self._pool, self._checkpoints)
        self._history = History(store.database)
        self._unchanged: list[LinuxSandbox] = []

    def _trees_in_use(self) -> Iterable[Entry]:
        return self._pool.trees_in_use()

    def _trim(self, keep: Collection[bytes]) -> None:
        self._spare.drop()
        self._checkpoints.trim()
        self._pool.trim(keep)

    def _diagnose(self, context: Context) -> list[Check]:
        from forkback.sandbox.linux.doctor import diagnose

        return diagnose(self._pool, self._checkpoints, context)

    def _new_sandbox(self, name: str) -> LinuxSandbox:
        return LinuxSandbox(name, self._pool, self._checkpoints, self._spare)

    def _close(self) -> None:
        self._spare.end()
        for sandbox in list(self._sandboxes.values()):
            if running := sandbox.running:
                running.background.wait()
        self._checkpoints.flush()
        self._pool.close()

    def _rest(self) -> None:
        self._spare.drop()
        self._pool.empty()  # A container would hold the host's mounts in use.

    def _wake(self) -> None:
        self._pool.wake()

    def _expect(self, at: bytes) -> None:
        self._pool.expect(self._store.snapshot(at))

    def _tick(self) -> None:
        super()._tick()
        self._spare.tend()
        self._pool.shrink()
        self._pool.tidy(self._heads)

    def _after_answer(self, wire: Wire, request: Request[Any]) -> None:
        """Prepare for the next step, unless the caller is about to send the rest of this one."""
        if isinstance(request, Spawn | Wake) and wire.has_more(within=0.002):
            return
        if isinstance(request, SandboxRequest):
            self._restock(self._sandboxes[request.sandbox])
        if not isinstance(request, Spawn | Wake):
            self._spare.prepare()
        if not self._checkpoints.schedule.is_crowded:
            self._pool.refill()
            self._pool.tidy(self._heads)

    def _heads(self) -> set[bytes]:
        """Each branch's latest snapshot. A sandbox knows of one before it is committed."""
        heads = {name: head.snapshot for name, head in self._history.heads().items()}
        heads |= {name: each.head for name, each in list(self._sandboxes.items()) if each.head}
        return {*heads.values(), *Unsaved(self._store).snapshots()}

    def _restock(self, used: LinuxSandbox) -> None:
        used.stand_by()
        # A sandbox that has changed nothing loses nothing by handing its container on.
        if used.is_unchanged() and used not in self._unchanged:
            self._unchanged.append(used)
            if (
                len(self._unchanged) > _UNCHANGED_KEPT
                and (oldest := self._unchanged.pop(0)).is_unchanged()
            ):
                self._pool.janitor.later(oldest.tend, alone=True)
