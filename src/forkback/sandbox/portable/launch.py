"""The daemon of the portable driver."""

import os
import socket
import sys
from collections.abc import Collection, Iterable

from forkback.errors import ForkbackError
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.server import Daemon, refuse
from forkback.sandbox.portable.doctor import diagnose
from forkback.sandbox.portable.pool import WorkDirPool
from forkback.sandbox.portable.processes import end_strays
from forkback.sandbox.portable.sandbox import PortableSandbox
from forkback.sandbox.protocol import Check
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry

_LISTENER, _LOCK = 3, 4
"""The descriptors that the driver hands over."""
_AT_WORK = "locks/portable"
"""A file that a daemon leaves behind only if it is killed."""


def main() -> None:
    store_path, workspace = sys.argv[-2:]
    if os.fork():
        os._exit(0)
    os.setsid()
    os.closerange(_LOCK + 1, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
    os.umask(0o022)
    listener = socket.socket(fileno=_LISTENER)
    try:
        os.chdir(store_path)
        daemon = PortableDaemon(Store(store_path), workspace)
    except (OSError, ForkbackError) as error:
        refuse(listener, error)
    daemon.serve(listener)


class PortableDaemon(Daemon[PortableSandbox]):
    driver = "portable"

    def __init__(self, store: Store, workspace: str) -> None:
        super().__init__(store)
        if os.path.exists(_AT_WORK):
            end_strays(store.path)
        os.close(os.open(_AT_WORK, os.O_CREAT, 0o600))
        self._pool = WorkDirPool(store, workspace, _LOCK)

    def _trees_in_use(self) -> Iterable[Entry]:
        return self._pool.trees_in_use()

    def _trim(self, keep: Collection[bytes]) -> None:
        self._pool.trim()

    def _diagnose(self, context: Context) -> list[Check]:
        return diagnose(self._pool, context)

    def _new_sandbox(self, name: str) -> PortableSandbox:
        return PortableSandbox(name, self._pool)

    def _tick(self) -> None:
        super()._tick()
        self._pool.record_size()

    def _close(self) -> None:
        for sandbox in list(self._sandboxes.values()):
            sandbox.end()
        self._pool.close()
        os.unlink(_AT_WORK)
