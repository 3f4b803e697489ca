"""The one writer of a branch: it appends events, and runs commands in the branch's sandbox."""

import re
import threading
from hashlib import sha256
from typing import TypeVar

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.sandbox.protocol import Captured, Completed, Job, OnOutput, Sandbox
from forkback.snapshot.store import Store
from forkback.trace.commit import Commit
from forkback.trace.events import Action, Event, Outcome
from forkback.trace.history import History

_Outcome = TypeVar("_Outcome", bound=Outcome)
_DURATION = re.compile(rb"\d+(?:\.\d+)? ?(?:[mn]?s|seconds?)\b")


def output_digest(output: bytes) -> bytes:
    """What `replay --verify` compares. Durations differ on every run, so they do not count."""
    return sha256(_DURATION.sub(b"", output)).digest()[:8]


class Writer:
    """Made by `Branch._writer()`, which holds the branch's lock while this is in use."""

    def __init__(
        self, store: Store, history: History, name: str, head: Commit, sandbox: Sandbox | None
    ) -> None:
        self._store = store
        self._history = history
        self._lock = threading.RLock()
        self._ran: list[tuple[Job, Completed]] = []
        self._notices: list[str] = []
        self.name = name
        self.head = head
        self.sandbox = sandbox

    def append(self, event: Event) -> Commit:
        """Commit an event with the files and processes of the commit before it."""
        with self._lock:
            return self._commit(event, self.head.snapshot)

    def run(self, job: Job, on_output: OnOutput | None = None, *, changes: bool = True) -> Completed:
        """Run a job, for the next `settle` to record. One that `changes` nothing is not replayed."""
        if self.sandbox is None:
            raise UsageError("A branch in memory has no shell. Use a branch of Repo.open(path).")
        done = self.sandbox.run(self.head.snapshot, job, on_output)
        with self._lock:
            self._notices += done.notices
            if changes:
                self._ran.append((job, done))
        return done

    def settle(self, outcome: Outcome) -> Commit:
        """Capture the sandbox, and commit the outcome with all that happened there."""
        with self._lock, self._store.pinned():
            at = self.head.snapshot
            captured = self.sandbox.capture(at) if self.sandbox else Captured(at)
            return self.commit_capture(outcome, captured)

    def commit_capture(self, outcome: Outcome, captured: Captured, *merged: str) -> Commit:
        """The second half of `settle`, for a caller who holds a pin and captured by other means."""
        with self._lock:
            commit = self._commit(self._complete(outcome, captured), captured.snapshot, *merged)
            self._ran, self._notices = [], []
            return commit

    def _complete(self, outcome: _Outcome, captured: Captured) -> _Outcome:
        return replace(
            outcome,
            actions=tuple(self._action(job, done) for job, done in self._ran),
            notices=tuple(dict.fromkeys((*outcome.notices, *self._notices, *captured.notices))),
            connections=captured.connections,
            effect="irreversible" if captured.connections and not outcome.undo else outcome.effect,
        )

    def _action(self, job: Job, done: Completed) -> Action:
        stdin = None
        if job.stdin is not None:
            with self._store.objects.batch() as batch:
                stdin = batch.put_content(job.stdin)
        return Action(
            line=job.line,
            exit_code=done.exit_code,
            output_digest=output_digest(done.output),
            cwd=job.cwd,
            env=job.env,
            stdin=stdin,
            stdin_size=len(job.stdin or b""),
            timeout=job.timeout,
        )

    def _commit(self, event: Event, snapshot: bytes, *merged: str) -> Commit:
        self.head = self._history.append(self.name, event, (self.head.id, *merged), snapshot)
        return self.head
