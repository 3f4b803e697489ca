"""The background processes of one running sandbox: freezing, capturing and bringing them back."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.restart import ProcessRegistry, leaders, restart_notice
from forkback.sandbox.daemon.tasks import Task, wait_until
from forkback.sandbox.linux.checkpoints import dumping
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.checkpoints.criu import Criu
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.processes import restart
from forkback.snapshot.checkpoints import Checkpoints, NoCheckpointError
from forkback.snapshot.snapshot import Process, Snapshot
from forkback.snapshot.store import Store


class BackgroundProcesses:
    def __init__(
        self,
        container: Container,
        store: Store,
        checkpoints: CheckpointCache,
        known: tuple[Process, ...],
    ) -> None:
        self._container = container
        self._table = container.table
        self._store = store
        self._checkpoints = checkpoints
        self._dumping: threading.Thread | None = None
        self._at_rest: tuple[object, object] | None = None
        """Their activity and holdings, for as long as the last checkpoint is still true of them."""
        self._frozen: list[int] = []
        self._told = ""
        self.registry = ProcessRegistry(known)
        self.problem = ""
        """Why the last capture has no checkpoint, if it has none."""
        self.hears_from_host = False

    def wait(self) -> None:
        """Until a dump that is under way has ended, and the processes run again."""
        if self._dumping:
            self._dumping.join()
            self._dumping = None

    def are_as_captured(self, tasks: dict[int, Task]) -> bool:
        """Whether none has run since the last checkpoint, and none of their files has changed."""
        if not self._at_rest or self.hears_from_host:
            return False
        activity, holdings = self._at_rest
        return activity == self._table.activity(tasks) and holdings == self._table.holdings(tasks)

    def freeze(self) -> None:
        def all_launched() -> bool:
            """A job that ends with `&` can return before its last fork has become its program."""
            tops = (task for task in self._table.tasks().values() if task.is_copy)
            return all(task.state not in "RD" for task in tops)

        wait_until(all_launched, 0.05)
        self._frozen = self._table.freeze()

    def thaw(self) -> None:
        frozen, self._frozen = self._frozen, []
        self._table.thaw(frozen)

    def capture(
        self, snapshot: Snapshot, context: Context, files_differ: Callable[[], bool] | None
    ) -> None:
        """Dump the frozen processes under a snapshot's checkpoint key, then thaw them.

        It goes on in the background. Without `files_differ` they stay frozen, to be parked.
        """
        self._at_rest, self.problem = None, ""
        if not snapshot.checkpoint:
            return
        try:
            dumping.check_dumpable(self._container, self._table.tasks(), context.checkpoint_budget)
            criu = dumping.choose_criu(context, self._store.trees, snapshot)
        except NoCheckpointError as error:
            self.problem = str(error)
            self.thaw()
            Checkpoints(self._store).mark_lost(snapshot.checkpoint, self.problem)
            return
        self._checkpoints.expect(snapshot.checkpoint)
        arguments = (criu, snapshot.checkpoint, context, files_differ)
        self._dumping = threading.Thread(target=self._dump, args=arguments, daemon=True)
        self._dumping.start()

    def take_notices(self, problem_before: str) -> tuple[str, ...]:
        """Say once, not at every step, that memory is not being kept."""
        problem = self.problem or problem_before
        told, self._told = self._told, problem
        if not problem or problem == told:
            return ()
        return (
            f"The memory of the background processes is not captured: {problem}. They keep "
            "running, but a fork or revert will restart them.",
        )

    def restore(self, snapshot: Snapshot, context: Context) -> Criu:
        if not snapshot.checkpoint:
            raise NoCheckpointError(
                "the branch's permissions were narrowed, or another driver ran them"
            )
        with self._checkpoints.unpacked(snapshot.checkpoint) as directory:
            criu = dumping.choose_criu(context, self._store.trees, snapshot)
            dumping.restore(criu, self._container, directory)
        return criu

    def restart(self, processes: tuple[Process, ...], reason: str) -> str:
        """Start processes anew, and give the notice that says so."""
        self.registry = ProcessRegistry()
        for process in leaders(processes):
            if pid := restart.start_again(self._container, self._store.objects, process):
                self.registry.note_restart(replace(process, pid=pid, restarted=reason))
        self.wait_for_quiet(0.05, 3.0)
        return restart_notice(processes, reason, any_left=bool(self._table.tasks()))

    def wait_for_quiet(self, span: float, patience: float) -> object:
        """Wait until none has run for a span of time, and give their activity if that happened."""
        deadline = time.monotonic() + patience
        before = self._table.activity(self._table.tasks())
        while time.monotonic() < deadline:
            time.sleep(span)
            if (now := self._table.activity(self._table.tasks())) is not None and now == before:
                return now
            before = now
        return None

    def _dump(
        self, criu: Criu, key: bytes, context: Context, files_differ: Callable[[], bool] | None
    ) -> None:
        try:
            with self._checkpoints.receiving(key, context.checkpoint_budget) as directory:
                tasks = self._table.tasks()
                holdings = self._table.holdings(tasks)
                dumping.dump(criu, self._container, self._frozen, directory, self._watched(tasks))
        except (ForkbackError, OSError) as error:
            self.problem = str(error)
        finally:
            if files_differ:
                self.thaw()
        if self.problem or not files_differ:
            return
        # Thawing makes each run for a moment. If none wrote anything, the checkpoint still holds.
        with suppress(ForkbackError, OSError):
            if (activity := self.wait_for_quiet(0.001, 0.004)) and not files_differ():
                self._at_rest = activity, holdings

    def _watched(self, tasks: dict[int, Task]) -> list[str]:
        if not any(b"anon_inode:inotify" in self._table.open_files(pid) for pid in tasks):
            return []
        places = {os.fsdecode(self._table.link(pid, "cwd")) for pid in tasks} - {"/"}
        return [*places, self._container.overlays.by_mount_point[""].path]
