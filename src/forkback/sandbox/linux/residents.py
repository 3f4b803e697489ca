"""The background processes of one running sandbox: freezing, capturing and bringing them back."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.sandbox.keeper.request import Context
from forkback.sandbox.keeper.restart import Census, leaders, restart_notice
from forkback.sandbox.keeper.tasks import Task, wait_until
from forkback.sandbox.linux import checkpoint, restart
from forkback.sandbox.linux.cell import Cell
from forkback.sandbox.linux.criu import Criu
from forkback.sandbox.linux.vault import Vault
from forkback.snapshot.images import Images, NoImageError
from forkback.snapshot.snapshot import Process, Snapshot
from forkback.snapshot.store import Store


class Residents:
    def __init__(self, cell: Cell, store: Store, vault: Vault, known: tuple[Process, ...]) -> None:
        self._cell = cell
        self._table = cell.table
        self._store = store
        self._vault = vault
        self._dumping: threading.Thread | None = None
        self._at_rest: tuple[object, object] | None = None
        """Their activity and holdings, for as long as the last image is still true of them."""
        self._mapped: set[bytes] = set()
        self._frozen: list[int] = []
        self._told = ""
        self.census = Census(known)
        self.problem = ""
        """Why the last capture has no image, if it has none."""
        self.hears_from_host = False

    def wait(self) -> None:
        """Until a dump that is under way has ended, and the processes run again."""
        if self._dumping:
            self._dumping.join()
            self._dumping = None

    def are_as_captured(self, tasks: dict[int, Task]) -> bool:
        """Whether none has run since the last image, and none of their files has changed."""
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

    def silent_writes(self, tasks: dict[int, Task]) -> set[bytes]:
        """The files that are mapped for writing, or were last time. Such writes leave no mtime."""
        mappings = (mapping for pid in tasks for mapping in self._table.mappings(pid))
        before, self._mapped = self._mapped, {path for how, path in mappings if how[1::2] == b"ws"}
        return before | self._mapped

    def capture(
        self, snapshot: Snapshot, context: Context, files_differ: Callable[[], bool] | None
    ) -> None:
        """Dump the frozen processes under a snapshot's image key, then thaw them.

        It goes on in the background. Without `files_differ` they stay frozen, to be parked.
        """
        self._at_rest, self.problem = None, ""
        if not snapshot.image:
            return
        try:
            checkpoint.check_dumpable(self._cell, self._table.tasks(), context.image_budget)
            criu = checkpoint.choose_criu(context, self._store.trees, snapshot)
        except NoImageError as error:
            self.problem = str(error)
            self.thaw()
            Images(self._store).mark_lost(snapshot.image, self.problem)
            return
        self._vault.expect(snapshot.image)
        arguments = (criu, snapshot.image, context, files_differ)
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
        if not snapshot.image:
            raise NoImageError("the branch's permissions were narrowed, or another driver ran them")
        with self._vault.unpacked(snapshot.image) as directory:
            criu = checkpoint.choose_criu(context, self._store.trees, snapshot)
            checkpoint.restore(criu, self._cell, directory)
        self.silent_writes(self._table.tasks())
        return criu

    def restart(self, processes: tuple[Process, ...], reason: str) -> str:
        """Start processes anew, and give the notice that says so."""
        self.census = Census()
        for process in leaders(processes):
            if pid := restart.start_again(self._cell, self._store.objects, process):
                self.census.note_restart(replace(process, pid=pid, restarted=reason))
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
            with self._vault.receiving(key, context.image_budget) as directory:
                tasks = self._table.tasks()
                holdings = self._table.holdings(tasks)
                checkpoint.dump(criu, self._cell, self._frozen, directory, self._watched(tasks))
        except (ForkbackError, OSError) as error:
            self.problem = str(error)
        finally:
            if files_differ:
                self.thaw()
        if self.problem or not files_differ:
            return
        # Thawing makes each run for a moment. If that moment wrote nothing, the image still holds.
        with suppress(ForkbackError, OSError):
            if (activity := self.wait_for_quiet(0.001, 0.004)) and not files_differ():
                self._at_rest = activity, holdings

    def _watched(self, tasks: dict[int, Task]) -> list[str]:
        if not any(b"anon_inode:inotify" in self._table.open_files(pid) for pid in tasks):
            return []
        places = {os.fsdecode(self._table.link(pid, "cwd")) for pid in tasks} - {"/"}
        return [*places, self._cell.overlays.by_zone[""].path]
