"""A writer that locks its branch only to record, so that others can work there meanwhile."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from math import inf
from typing import Self

from msgspec.structs import replace

from forkback.errors import BusyError, ForkbackError
from forkback.notices import Notice, Notices
from forkback.repo.core import Core
from forkback.repo.locks import BranchLock
from forkback.repo.refusals import explain_failure
from forkback.repo.report import explained
from forkback.repo.shared_jobs import Ending, SharedJob, SharedJobs
from forkback.repo.writer import Writer
from forkback.sandbox.process import KILLED_STATUS, Exit, Process
from forkback.sandbox.protocol import Job
from forkback.trace.commit import Commit
from forkback.trace.events import ExecIntent, Outcome

_PATIENCE, _PAUSE = 1.0, 0.02
"""An operation such as a sync usually lets go of the lock within this time. An agent does not."""


class JobEndedError(ForkbackError):
    """An operation has ended a shared writer's jobs, so what they did has no place at the head."""

    def __init__(self, branch: str, ending: Ending) -> None:
        super().__init__(f"{branch} was {ending} from elsewhere, which ended what ran in it.")
        self.ending = ending


class SharedWriter:
    """Runs jobs in a branch, and records steps on request. It is thread-safe.

    A sync or a merge changes the files under its jobs. Any operation that moves or stops the
    branch ends them, and records what they wrote. To go on after that, make a new one.
    """

    def __init__(
        self, core: Core, name: str, notify: Callable[[Notices], None], agent: str = ""
    ) -> None:
        """`notify` hears when a step has to wait for another writer. `agent` is a wrapped one."""
        self.name = name
        self._core = core
        self._notify = notify
        self._agent = agent
        self._jobs = SharedJobs(core.store, name)
        self._guard = threading.RLock()
        self._held = ExitStack()
        self._lock: BranchLock | None = None
        self._intent: str | None = None
        self._notices: Notices = ()
        self._postponed: deque[Outcome] = deque()

    def __enter__(self) -> Self:
        if not (self._core.driver and self._core.driver.capabilities.shared):
            # Another writer would get a sandbox of its own, and the two would part ways.
            self._lock = self._held.enter_context(self._core.locked(self.name, wait=True))
        self._key = self._held.enter_context(self._jobs.new_key())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._held:
            if self._postponed and not kind:
                with suppress(JobEndedError), self.writer():
                    pass
            # A step that is still open stays in the table, for the next writer to close.
            with suppress(ForkbackError), explained():
                if (job := self._jobs.get(self._key)) and not job.intent:
                    self._jobs.remove([self._key])

    @contextmanager
    def writer(self, patience: float = inf, *, briefly: bool = True) -> Iterator[Writer]:
        """Be the branch's writer for a moment. It raises `JobEndedError`, or `BusyError`.

        Others wait for a brief writer. For a sync or any other operation, pass `briefly=False`.
        """
        with self._guard, explained(), ExitStack() as stack:
            lock = self._lock or self._wait_for_lock(stack, patience, briefly)
            job = self._jobs.get(self._key)
            if job and job.ended:
                raise JobEndedError(self.name, job.ended)
            writer = stack.enter_context(self._core.writer(lock))
            while self._postponed:
                writer.settle_shared(self._key, self._postponed[0])
                self._postponed.popleft()
            yield writer

    @contextmanager
    def undisturbed(self, *, wait: bool) -> Iterator[None]:
        """Make other writers wait meanwhile. Unless it is to `wait`, it can raise `BusyError`."""
        with self._guard, ExitStack() as stack:
            before, patience = self._lock, inf if wait else 0
            with explained():
                self._lock = before or self._wait_for_lock(stack, patience, briefly=True)
            try:
                yield
            finally:
                self._lock = before

    def spawn(self, job: Job, *, as_step: bool = False) -> Process:
        """Start a job, or raise `BusyError` during an agent's run. `as_step` also does `begin`."""
        job.check()
        with self.writer(0) as writer:
            if as_step:
                self._begin(writer, job.line)
            elif self._key not in self._jobs:
                self._jobs.update({self._key: SharedJob(agent=self._agent)})
            process, notices = writer.spawn(replace(job, concurrent=True))
            self._notices += notices
            return process

    def refusals(self, job: Job, status: int, output: str) -> Notices:
        """Notices of the permissions that seem to have made a command fail."""
        if not (status and self._core.exists(self.name)):
            return ()
        return explain_failure(self._core.snapshot(self._core.head(self.name)), job, output)

    def begin(self, command: str) -> None:
        """Record that a command starts, so that a crash leaves it as "outcome unknown"."""
        with suppress(BusyError), self.writer(self._patience()) as writer:
            self._begin(writer, command)

    def record(
        self, outcome: Outcome, *, wait: bool = False, stdin: bytes | None = None
    ) -> Commit | None:
        """Capture the sandbox and commit a step, which closes the last `begin`.

        During an agent's run, unless it is to `wait`, it returns None and records the step later.
        """
        with self._guard:
            notices = (*self._notices, *outcome.notices)
            outcome = replace(outcome, intent=self._intent, notices=notices)
            self._intent, self._notices = None, ()
            try:
                with self.writer(inf if wait else self._patience()) as writer:
                    if writer.head.id != outcome.intent or len(self._jobs.at_work()) > 1:
                        # The step holds what others wrote too, so running it again proves nothing.
                        outcome = replace(outcome, actions=())
                    return writer.settle_shared(self._key, outcome, stdin=stdin)
            except BusyError:
                if wait:
                    raise
                if not self._postponed:
                    self._tell_of_writer()
                self._postponed.append(outcome)
                return None

    @property
    def is_in_step(self) -> bool:
        return self._intent is not None

    def ending(self, ended: Exit) -> Ending | None:
        """After a job's exit, whether an operation caused it. It waits until that one is done."""
        if ended.status != KILLED_STATUS:
            return None
        try:
            with self.writer():
                is_evicted = any(notice.code == "sandbox-ended" for notice in ended.notices)
                return "moved" if is_evicted else None
        except JobEndedError as error:
            return error.ending if self._core.exists(self.name) else "stopped"

    def _begin(self, writer: Writer, command: str) -> None:
        self._core.store.check_quota()
        with self._core.atomic():
            intent = writer.append(ExecIntent(command=command)).id
            self._jobs.update({self._key: SharedJob(intent, command)})
        self._intent = intent

    def _patience(self) -> float:
        return 0 if self._postponed else _PATIENCE

    def _wait_for_lock(self, stack: ExitStack, patience: float, briefly: bool) -> BranchLock:
        hold = self._core.locked_briefly if briefly else self._core.locked
        attempts = count()
        while True:
            try:
                return stack.enter_context(hold(self.name, wait=True))
            except BusyError:
                if (attempt := next(attempts)) * _PAUSE >= patience:
                    raise
            if attempt == round(3 * _PATIENCE / _PAUSE):
                self._tell_of_writer()
            time.sleep(_PAUSE)

    def _tell_of_writer(self) -> None:
        text = f"{self.name} has another writer. This step will be recorded once that has finished."
        self._notify((Notice("branch-at-work", text),))
