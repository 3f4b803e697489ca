"""The one writer of a branch: it appends events, and runs commands in the branch's sandbox."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from forkback.errors import BusyError, ForkbackError, UsageError
from forkback.notices import Notice, Notices, shortened
from forkback.repo.enforcement import check_enforced
from forkback.repo.git.pushes import kept_in_branch
from forkback.repo.locks import BranchLock
from forkback.repo.refusals import explain_failure, explain_file_error
from forkback.repo.shared_jobs import Ending, SharedJob, SharedJobs
from forkback.sandbox.output import Output
from forkback.sandbox.process import (
    INTERRUPTED_STATUS,
    KILLED_STATUS,
    Completed,
    OnOutput,
    Process,
    Stream,
)
from forkback.sandbox.protocol import Captured, Driver, Job, Sandbox, before_start
from forkback.snapshot.ignore import has_work
from forkback.snapshot.store import Store
from forkback.trace.commit import Commit
from forkback.trace.events import Action, Background, Event, ExecOutcome, Idled, Intent, Outcome
from forkback.trace.history import History
from forkback.trace.wrapped import Changed, Transcribed, Wrapped

if TYPE_CHECKING:
    from forkback.sandbox.files import Files

_Outcome = TypeVar("_Outcome", bound=Outcome)
_DURATION = re.compile(rb"(?<!\d)\d++(?:\.\d++)? ?(?:[mn]?s|seconds?)\b")


def run_and_digest(
    run: Callable[[Job, OnOutput | None], Completed], job: Job, on_output: OnOutput | None
) -> tuple[Completed, bytes]:
    """Run a job, and return the digest of its output that `replay --verify` compares.

    Durations differ on every run, and so does the order between streams that are read apart.
    """
    half = job.output_limit // 2
    streams = {"stdout": Output(half, half), "stderr": Output(half, half)}

    def keep(stream: Stream, data: bytes) -> None:
        streams[stream].add(data)
        if on_output:
            on_output(stream, data)

    done = run(job, keep if on_output else None)
    output = done.output
    if on_output:
        done = done._replace(streams=(bytes(streams["stdout"]), bytes(streams["stderr"])))
        output = b"\0".join(done.streams or ())
    return done, sha256(_DURATION.sub(b"", output)).digest()[:8]


def action_of(job: Job, done: Completed, digest: bytes, *, streamed: bool) -> Action:
    return Action(
        line=job.line,
        exit_code=done.exit_code,
        output_digest=digest,
        cwd=job.cwd,
        env=job.env,
        timeout=job.timeout,
        streamed=streamed,
        terminal=job.detached,
        user=job.user,
    )


class Writer:
    """Made by `Core.writer`, which holds the branch's lock while this is in use."""

    def __init__(
        self, store: Store, history: History, lock: BranchLock, head: Commit, driver: Driver | None
    ) -> None:
        self._store = store
        self._history = history
        self._lock = threading.RLock()
        self._reservation = threading.RLock()
        self._closed = False
        self._ran: list[tuple[Action, bytes | None]] = []
        self._notices: list[Notice] = []
        self.name = lock.name
        self.head = head
        self.shared_jobs = SharedJobs(store, lock.name)
        self.sandbox = driver.sandbox(lock.name) if driver else None
        self._unchecked = driver
        """The first job checks this driver, as the permissions may have been set under another."""

    @property
    def unsettled(self) -> bool:
        """Whether a job has left something for the next `settle` to record."""
        return bool(self._ran or self._notices)

    @contextmanager
    def reserved(self) -> Iterator[bytes]:
        """Keep other threads out of the sandbox, and yield the id of the head's snapshot.

        Given a stale id, a sandbox would assume a revert and drop its unsaved work. Reserve it
        before taking a pin.
        """
        with self._reservation:
            self._check_open()
            yield self.head.snapshot

    @contextmanager
    def up_to_date(self) -> Iterator[None]:
        """Reserve the sandbox, with all that it holds saved in the head commit."""
        with self.reserved():
            self.save_background()
            yield

    def require_sandbox(self) -> Sandbox:
        if self.sandbox is None:
            raise UsageError("A branch in memory has no shell. Use a branch of Repo.open(path).")
        return self.sandbox

    def close(self) -> None:
        """End the job of any thread that was left behind, and refuse whatever it tries next."""
        patience = 0.0
        while not self._reservation.acquire(timeout=patience):
            patience = 0.05
            if self.sandbox:
                self.sandbox.interrupt()
        with self._lock:
            self._closed = True
        self._reservation.release()

    def append(self, event: Event) -> Commit:
        """Commit an event with the files and processes of the commit before it."""
        if isinstance(event, Intent):
            self._store.check_quota()
        with self._lock:
            return self._commit(event, self.head.snapshot)

    def run(self, job: Job, on_output: OnOutput | None = None) -> Completed:
        """Run a job for the next `settle` to record."""
        with self._reserved_sandbox() as (sandbox, at):
            done, digest = run_and_digest(partial(sandbox.run, at), job, on_output)
            action = action_of(job, done, digest, streamed=on_output is not None)
            with self._lock:
                self._notices += done.notices
                if done.exit_code:
                    self._notices += explain_failure(self._store.snapshot(at), job, done.text)
                self._ran.append((action, job.stdin))
            return done

    def spawn(self, job: Job) -> tuple[Process, Notices]:
        """Start a job that outlasts this writer. Its step must hold the notices."""
        with self._reserved_sandbox() as (sandbox, at), self._lock:
            notices, self._notices = tuple(self._notices), []
            return sandbox.spawn(at, job), notices

    @contextmanager
    def files(self, user: str | None = None) -> Iterator["Files"]:
        """The sandbox's files, for reading. A change goes through `put_file`, to be replayed."""
        with self._reserved_sandbox() as (sandbox, at):
            files = sandbox.files(at, user)
            try:
                yield files
            except OSError as error:
                if error.filename:
                    files.notices += explain_file_error(
                        self._store.snapshot(at), error.filename, error
                    )
                raise
            finally:
                with self._lock:
                    self._notices += files.notices

    def put_file(self, path: str, data: bytes | None) -> None:
        """Write a file, or with None delete it, for the next `settle` to record."""
        status = INTERRUPTED_STATUS
        with self.files() as files:
            try:
                files.put(path, data)
                status = 0
            except OSError as error:
                status = error.errno or status
                raise
            finally:
                with self._lock:
                    self._ran.append((Action("", status, b"", path=path), data))

    def settle(self, outcome: Outcome) -> Commit:
        """Capture the sandbox, and commit the outcome with all that happened there."""
        with self.reserved(), self._lock, self._store.pinned():
            return self.commit_capture(outcome, self._capture())

    def settle_shared(
        self, key: str, outcome: Outcome, ended: Ending | None = None, stdin: bytes | None = None
    ) -> Commit:
        """As `settle`, for the step of a shared job, which is marked as done along with it."""
        with self.reserved() as at, self._lock, self._store.pinned():
            if isinstance(outcome, ExecOutcome) and outcome.exit_code and not outcome.interrupted:
                job = outcome.actions[0] if outcome.actions else Job(outcome.command)
                self._notices += explain_failure(self._store.snapshot(at), job, outcome.output)
            actions = tuple(self._with_stdin(action, stdin) for action in outcome.actions)
            outcome, captured = replace(outcome, actions=actions), self._capture()
            with self._store.database.transaction():
                agent = outcome.agent if isinstance(outcome, Wrapped) else ""
                self.shared_jobs.update({key: SharedJob(ended=ended, agent=agent)})
                return self.commit_capture(outcome, captured)

    def end_shared_jobs(self, ending: Ending = "moved") -> Notices:
        """End what others are running here, and record all that it wrote. Return notices."""
        jobs = {key: job for key, job in self.shared_jobs.all().items() if not job.ended}
        if not (jobs and self.sandbox):
            return ()
        self.sandbox.end_jobs()
        notices: Notices = ()
        for key, job in jobs.items():
            if not job.intent:
                self.shared_jobs.update({key: replace(job, ended=ending)})
                continue
            outcome = ExecOutcome(
                intent=job.intent, command=job.command, exit_code=KILLED_STATUS, interrupted=True
            )
            step = self.settle_shared(key, outcome, ending).short_id
            command = shortened(job.command, 80)
            text = f"`{command}` was still running, and was ended. Its step is {step}."
            notices += (Notice("command-ended", text),)
        return notices + self.save_background()

    def save_background(self, outcome: Outcome | None = None) -> Notices:
        """Commit what happened in the sandbox since the last step, and return notices."""
        with self.reserved(), self._lock, self._store.pinned():
            captured = self._capture()
            if captured.snapshot != self.head.snapshot or captured.connections:
                self.commit_capture(outcome or self._unreported(captured), captured)
            return captured.notices

    def end_sandbox(self) -> Notices:
        """End the sandbox, with all of its state in the head commit, and return notices."""
        notices = self.end_shared_jobs() + self.save_background()
        if self.sandbox:
            self.sandbox.drop()
        return notices

    def park(self) -> Notices:
        """End the sandbox, and wait to learn whether the memory of its processes was kept."""
        if at_work := self.shared_jobs.at_work():
            raise BusyError(
                f"`{shortened(at_work[0].command, 80)}` is running in {self.name}. Interrupt it "
                "or let it finish, and try again."
            )
        notices = self.end_shared_jobs("stopped") + self.save_background()
        return notices + (self.sandbox.park() if self.sandbox else ())

    def commit_capture(self, outcome: Outcome, captured: Captured, *merged: str) -> Commit:
        """The second half of `settle`, for a caller who holds a pin and captured by other means."""
        with self._lock:
            commit = self._commit(self._complete(outcome, captured), captured.snapshot, *merged)
            self._ran, self._notices = [], []
            return commit

    @contextmanager
    def _reserved_sandbox(self) -> Iterator[tuple[Sandbox, bytes]]:
        sandbox = self.require_sandbox()
        with self.reserved() as at:
            if self._unchecked:
                permissions = self._store.snapshot(at).permissions
                with before_start():
                    self._notices += check_enforced(self._unchecked, permissions)
                self._unchecked = None
            yield sandbox, at

    def _unreported(self, captured: Captured) -> Outcome:
        """The event for changes that no step has reported."""
        old, new = map(self._store.snapshot, (self.head.snapshot, captured.snapshot))
        if agent := next((job.agent for job in self.shared_jobs.all().values() if job.agent), ""):
            # An agent writes its caches and logs at any time, and those are worth no step.
            is_work = has_work(self._store.trees, old.workspace, new.workspace)
            return (Changed if is_work or captured.connections else Transcribed)(agent=agent)
        is_changed = (old.workspace, old.system) != (new.workspace, new.system)
        return Background() if is_changed or captured.connections else Idled()

    def _check_open(self) -> None:
        if self._closed:
            raise ForkbackError(f"The run on {self.name!r} has ended, so this was not done.")

    def _capture(self) -> Captured:
        at = self.head.snapshot
        return self.sandbox.capture(at) if self.sandbox else Captured(at)

    def _complete(self, outcome: _Outcome, captured: Captured) -> _Outcome:
        notices = (*outcome.notices, *self._notices, *captured.notices)
        notices += kept_in_branch(self._store, self.head.snapshot, captured.snapshot)
        return replace(
            outcome,
            actions=(*outcome.actions, *(self._with_stdin(*each) for each in self._ran)),
            notices=tuple(dict.fromkeys(notices)),
            connections=captured.connections,
            effect="irreversible" if captured.connections and not outcome.undo else outcome.effect,
        )

    def _with_stdin(self, action: Action, stdin: bytes | None) -> Action:
        if stdin is None:
            return action
        with self._store.objects.batch() as batch:
            return replace(action, stdin=batch.put_content(stdin), stdin_size=len(stdin))

    def _commit(self, event: Event, snapshot: bytes, *merged: str) -> Commit:
        self._check_open()
        self.head = self._history.append(self.name, event, (self.head.id, *merged), snapshot)
        return self.head
