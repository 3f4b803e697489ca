"""A name for a commit, with a sandbox and one writer at a time."""

import fcntl
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING

from forkback.errors import BusyError, UsageError
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Job, OnOutput
from forkback.trace.commit import Commit
from forkback.trace.events import ExecIntent, ExecOutcome, Outcome

if TYPE_CHECKING:
    from forkback.repo.repo import Repo


@dataclass(frozen=True, slots=True)
class ExecResult:
    exit_code: int
    output: str
    """Both streams."""
    timed_out: bool
    notices: tuple[str, ...]
    commit: Commit


class Branch:
    def __init__(self, repo: "Repo", name: str) -> None:
        self.repo = repo
        self.name = name
        self._turn = threading.Lock()
        self._writing = threading.Lock()

    def __repr__(self) -> str:
        return f"<Branch {self.name}>"

    @property
    def head(self) -> Commit:
        tip = self.repo._history.tip(self.name)
        if tip is None:
            raise UsageError(f"Branch {self.name!r} was discarded. `undo` brings it back.")
        return self.repo._history.commit(tip.head)

    def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        on_output: OnOutput | None = None,
    ) -> ExecResult:
        """Run a shell line as one step. Calls from several threads take turns."""
        job = Job(command, cwd and os.fspath(cwd), dict(env or {}), timeout=timeout)
        with self._turn, self._writer() as writer:
            intent = writer.append(ExecIntent(command=command))
            done = writer.run(job, on_output)
            commit = writer.settle(
                ExecOutcome(
                    intent=intent.id,
                    command=command,
                    exit_code=done.exit_code,
                    output=done.text,
                    timed_out=done.timed_out,
                )
            )
        assert isinstance(commit.event, Outcome)
        return ExecResult(done.exit_code, done.text, done.timed_out, commit.event.notices, commit)

    @contextmanager
    def _writer(self) -> Iterator[Writer]:
        """Be the branch's only writer until the block ends, in whichever thread that is."""
        repo = self.repo
        with self._locked():
            sandbox = repo._driver.sandbox(self.name) if repo._driver else None
            yield Writer(repo._store, repo._history, self.name, self.head, sandbox)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        store = self.repo._store
        busy = BusyError(
            f"Branch {self.name!r} already has a writer. Wait for it to finish, or work on a fork: "
            f"forkback fork {self.name} NAME"
        )
        with ExitStack() as stack:
            if not self._writing.acquire(blocking=False):
                raise busy
            stack.callback(self._writing.release)
            if store.path:
                lock_name = sha256(self.name.encode()).hexdigest()[:32]
                try:
                    stack.callback(os.close, store.lock(lock_name, fcntl.LOCK_EX | fcntl.LOCK_NB))
                except BlockingIOError:
                    raise busy from None
            yield
