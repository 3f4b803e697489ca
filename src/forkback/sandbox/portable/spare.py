"""Fills a work directory ahead of the next fork.

It is done in a process of its own, since a thread would slow down the steps that run meanwhile.
"""

import subprocess
import sys
import threading
from collections.abc import Callable

from forkback.sandbox.portable.clone import Donor
from forkback.sandbox.portable.work_dir import WorkDir
from forkback.snapshot import files
from forkback.snapshot.scan import workspace_records
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store

_PROGRAM = f"import sys; sys.path += sys.argv[5:]; from {__name__} import main; main()"


class Spare:
    def __init__(self, store: Store, workspace: str, lock: int) -> None:
        """The process inherits the daemon's `lock`, so that no next daemon meets it at work."""
        self._store = store
        self._workspace = workspace
        self._lock = lock
        self._process: subprocess.Popen[bytes] | None = None
        self._waiter: threading.Thread | None = None
        self._claimed = threading.Lock()

    @property
    def is_filling(self) -> bool:
        return bool(self._waiter and self._waiter.is_alive())

    def start(self, root: str, snapshot: Snapshot, on_ready: Callable[[WorkDir], None]) -> None:
        snapshot_id = self._store.put_snapshot(Snapshot(snapshot.workspace))
        arguments = (self._store.path, self._workspace, root, snapshot_id.hex(), *sys.path)
        self._process = process = subprocess.Popen(
            [sys.executable, "-ISc", _PROGRAM, *arguments], pass_fds=[self._lock]
        )

        def finish() -> None:
            if process.wait() == 0:
                on_ready(WorkDir(self._store, self._workspace, root))
            else:
                files.remove(root)

        waiter = threading.Thread(target=finish, daemon=True)
        waiter.start()
        self._waiter = waiter

    def claim(self) -> None:
        """Wait until it is filled, unless another fork is waiting for it already."""
        if self._claimed.acquire(blocking=False):
            self._wait()
            self._claimed.release()

    def cancel(self) -> None:
        if self._process:
            self._process.kill()
        self._wait()

    def _wait(self) -> None:
        if self._waiter:
            self._waiter.join()


def main() -> None:
    store_path, workspace, root, snapshot_id = sys.argv[1:5]
    store = Store(store_path)
    with store.pinned(queue=False):
        work_dir = WorkDir(store, workspace, root)
        donor = Donor(store.trees, workspace, workspace_records(store).all())
        work_dir.show(store.snapshot(bytes.fromhex(snapshot_id)), [donor])
    if work_dir.notices():
        sys.exit(1)  # A fork must fill its own directory, to learn what its files could not get.
    work_dir.put_away()
