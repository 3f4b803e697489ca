"""The background processes of one running sandbox: freezing, capturing and bringing them back."""

import os
import re
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.sandbox.daemon.registry import ProcessRegistry
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.restart import Restarts, command_for, names_of
from forkback.sandbox.daemon.tasks import Task, wait_until
from forkback.sandbox.linux.checkpoints import dumping
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.checkpoints.criu import Criu
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.processes.partial import (
    LeftOut,
    blamed_by_criu,
    obstacle,
    tied_to,
    tied_to_the_user,
)
from forkback.sandbox.linux.processes.shell import quote
from forkback.sandbox.output import Output
from forkback.snapshot.checkpoints import Checkpoints, NoCheckpointError
from forkback.snapshot.snapshot import ProcessRecord, Snapshot
from forkback.snapshot.store import Store

_BAD_MOMENT = re.compile("Control messages in queue|Can't splice")
"""CRIU says this of a process that has not yet read a message with its sender's credentials, or
that was in a signal handler, where it has no right to its memory with protection keys."""
_BRIEF_RUNS = (0.005, 0.05, 1.0)
"""The most seconds for which such a process runs on, before each further dump."""


class BackgroundProcesses:
    def __init__(
        self,
        container: Container,
        store: Store,
        checkpoints: CheckpointCache,
        known: tuple[ProcessRecord, ...],
    ) -> None:
        self._container = container
        self._table = container.table
        self._store = store
        self._checkpoints = checkpoints
        self._dumping: tuple[bytes, threading.Thread] | None = None
        self._at_rest: tuple[object, object] | None = None
        """Their activity and open files at the last dump. While those hold, it can be reused."""
        self._frozen: list[int] | None = None
        self._told = ""
        self.registry = ProcessRegistry(self._table, self._table.sight, store.objects, known)
        self.restarts = Restarts(self._launch, self.registry)
        self.left_out = LeftOut()
        """The processes that the last checkpoint lacks."""
        self._failure = ""
        """Why the last capture has no checkpoint, if it has none."""
        self.hears_from_host = False
        self.variables: dict[str, str] = {}
        """The latest caller's, from which a restart takes those that were passed in."""

    @property
    def problem(self) -> str:
        """Why a fork of the last capture would restart processes, if it would."""
        return self._failure or self.left_out.reason

    def wait(self) -> None:
        """Wait until any dump that is under way has ended, and the processes run again."""
        if self._dumping:
            key, thread = self._dumping
            self._checkpoints.schedule.hurry(key)
            thread.join()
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

        if not wait_until(all_launched, 0.05):
            self._table.wait_for_starved_forks()
        self._frozen = self._table.freeze()

    def thaw(self) -> None:
        frozen, self._frozen = self._frozen, None
        if frozen is not None:
            self._table.thaw(frozen)

    def capture(
        self,
        snapshot: Snapshot,
        tasks: dict[int, Task],
        context: Context,
        files_differ: Callable[[], bool] | None,
    ) -> None:
        """Dump the frozen processes under a snapshot's checkpoint key, then thaw them.

        It goes on in the background. Without `files_differ` they stay frozen, to be parked.
        """
        self._at_rest, self._failure, self.left_out = None, "", LeftOut()
        if not snapshot.checkpoint:
            self.thaw()
            return
        try:
            background = self._table.background(tasks)
            dumping.check_dumpable(self._container, background, context.checkpoint_budget)
            criu = dumping.choose_criu(context, self._store, snapshot)
            for process in snapshot.processes:
                seen = self.registry.sightings[process.pid]
                if why := obstacle(self._table, process.pid, seen):
                    self.left_out.add(self._container, snapshot.processes, process, why)
            on_terminal = tied_to_the_user(self._table, tasks)
            for process in snapshot.processes:
                if process.pid in on_terminal:
                    why = "is tied to your terminal or agent, which CRIU cannot capture"
                    self.left_out.add(self._container, snapshot.processes, process, why)
        except NoCheckpointError as error:
            self._failure = str(error)
            self.thaw()
            Checkpoints(self._store).mark_lost(snapshot.checkpoint, self._failure)
            return
        self._checkpoints.expect(snapshot.checkpoint)
        if self._table.jobs or self.hears_from_host:  # Someone is using what is frozen.
            self._checkpoints.schedule.hurry(snapshot.checkpoint)
        arguments = (criu, snapshot.checkpoint, snapshot.processes, context, files_differ)
        thread = threading.Thread(target=self._dump, args=arguments, daemon=True)
        self._dumping = snapshot.checkpoint, thread
        thread.start()

    def take_notices(self, problem_before: str) -> Notices:
        """Say once, not at every step, that memory is not being kept."""
        problem = self.problem or problem_before
        told, self._told = self._told, problem
        if not problem or problem == told:
            return ()
        which = "the background processes" if self._failure else "some background processes"
        notice = (
            f"The memory of {which} is not captured: {problem}. They keep running, but a fork or "
            "revert will restart them."
        )
        return (Notice("memory-not-captured", notice),)

    def restore(self, snapshot: Snapshot, context: Context, strict: bool) -> Criu:
        """Bring the processes back frozen, for `thaw`."""
        if not snapshot.checkpoint:
            raise NoCheckpointError(
                "the branch's permissions were narrowed, or another driver ran them"
            )
        with self._checkpoints.unpacked(snapshot.checkpoint) as directory:
            self.left_out = LeftOut.load(directory)
            if self.left_out.pids and (strict or context.strict):
                raise NoCheckpointError(self.left_out.reason)
            criu = dumping.choose_criu(context, self._store, snapshot)
            try:
                self._frozen = dumping.restore(criu, self._container, directory)
            except NoCheckpointError as error:
                if culprit := blamed_by_criu(self._container, snapshot.processes):
                    raise NoCheckpointError(f"{error}, for {names_of([culprit])}") from error
                raise
        self._container.overlays.restore_directory_times()
        return criu

    def restart_left_out(self, snapshot: Snapshot) -> Notices:
        """After `restore`, start the processes that the checkpoint lacked."""
        missing = [process for process in snapshot.processes if process.pid in self.left_out.pids]
        if not missing:
            return ()
        return (self.restarts.start(missing, self.left_out.reason, of_many=True),)

    def restart(self, processes: tuple[ProcessRecord, ...], reason: str) -> Notice:
        # A server takes its old pid file for a live one if any process now has that id.
        self._container.first_pid = max(process.pid for process in processes) + 1
        return self.restarts.start(processes, reason)

    def _launch(self, process: ProcessRecord) -> tuple[int, Output]:
        shell = self._container.shell
        become = shell.programs.as_user if self._container.image else None
        libraries = self._container.libraries
        argv = command_for(self._store.objects, process, libraries, self.variables, become=become)
        line = shell.launcher(argv, terminal=process.holds_terminal)
        *_, output = self._container.pipes.background.values()
        setup = b"cd %s || exit" % quote(process.cwd)
        printed = shell.run_line(setup, line).output
        if printed.strip().isdigit():
            return int(printed), output
        output.add(printed)
        return 0, output

    def _dump(
        self,
        criu: Criu,
        key: bytes,
        processes: tuple[ProcessRecord, ...],
        context: Context,
        files_differ: Callable[[], bool] | None,
    ) -> None:
        try:
            with self._checkpoints.receiving(key, context.checkpoint_budget) as directory:
                tasks = self._table.tasks()
                holdings = self._table.holdings(tasks)
                self._dump_what_can_be(criu, processes, directory, files_differ)
        except (ForkbackError, OSError) as error:
            self._failure = str(error)
        finally:
            if files_differ:
                self.thaw()
        if self._failure or not files_differ:
            return
        # Each process runs for a moment when it is thawed. If they then fall quiet and no file has
        # changed, later steps can reuse this checkpoint.
        with suppress(ForkbackError, OSError):
            if (activity := self._table.wait_for_quiet(0.001, 0.004)) and not files_differ():
                self._at_rest = activity, holdings

    def _dump_what_can_be(
        self,
        criu: Criu,
        processes: tuple[ProcessRecord, ...],
        directory: str,
        files_differ: Callable[[], bool] | None,
    ) -> None:
        """Dump again without each process that CRIU blames for a failure.

        One that was only caught at a bad moment first runs a little further. That still gives
        this snapshot's state, as long as no file changes meanwhile.
        """
        container, left_out, tasks = self._container, self.left_out, self._table.tasks()
        hidden = self._table.foreground(tasks)
        if self._table.early_shell:
            hidden.add(self._table.early_shell)
        runs = list(_BRIEF_RUNS)
        while True:
            try:
                dumping.dump(criu, container, self._frozen or [], directory, left_out.pids | hidden)
            except NoCheckpointError as error:
                culprit = blamed_by_criu(container, processes)
                if not culprit or culprit.pid in left_out.pids:
                    raise
                for name in os.listdir(directory):
                    os.unlink(f"{directory}/{name}")
                if files_differ and runs and _BAD_MOMENT.search(str(error)):
                    self._run_briefly(tied_to(culprit.pid, container, processes), runs.pop(0))
                    if not files_differ():
                        continue
                    hidden |= self._table.tasks().keys() - tasks.keys()
                why = str(error).replace("CRIU could not dump them", "could not be dumped by CRIU")
                left_out.add(container, processes, culprit, why)
            else:
                left_out.save(directory)
                return

    def _run_briefly(self, pids: set[int], patience: float) -> None:
        """The others stay frozen, so that they can still be dumped if these change a file."""
        frozen = self._frozen or []
        self._table.send((pid for pid in reversed(frozen) if pid in pids), signal.SIGCONT)
        self._table.wait_for_quiet(0.001, patience)
        self._frozen = self._table.freeze(frozen)
