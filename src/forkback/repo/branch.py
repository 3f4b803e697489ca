"""A name for a commit, with a sandbox and one writer at a time."""

import fcntl
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Self

import msgspec

from forkback.errors import BusyError, UsageError
from forkback.notices import as_text
from forkback.repo import confine, merge, moves
from forkback.repo.diff import unsynced
from forkback.repo.execute import ExecResult, close_intent, execute
from forkback.repo.forward import OnError, forward
from forkback.repo.report import Report, explained
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Job, OnOutput
from forkback.trace.commit import Commit
from forkback.trace.events import Event, Noted
from forkback.trace.inbox import Inbox
from forkback.trace.permissions import Permissions

if TYPE_CHECKING:
    from forkback.repo.repo import Repo, Revision


class Branch:
    """Get one from `Repo.branch` or `Repo.fork`."""

    def __init__(self, repo: "Repo", name: str) -> None:
        self.repo = repo
        self.name = name
        self.notices: tuple[str, ...] = ()
        """From the call that made it: files left out, or how its processes came back."""
        self._inbox = Inbox(repo._store.database, name)
        self._turn = threading.Lock()
        self._writing = threading.Lock()

    def __repr__(self) -> str:
        return f"<Branch {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """End its sandbox, with all that it holds in the last step. The branch stays."""
        if self.repo._history.tip(self.name):
            self.repo.stop(self)

    @property
    def head(self) -> Commit:
        tip = self.repo._history.tip(self.name)
        if tip is None:
            raise UsageError(f"Branch {self.name!r} was discarded. `undo` brings it back.")
        return self.repo._history.commit(tip.head)

    @property
    def permissions(self) -> Permissions:
        return confine.permissions_at(self.repo, self.head)

    @explained()
    def restrict(self, permissions: Permissions) -> Report:
        """Narrow the permissions, which no revert widens again. Processes are restarted."""
        return moves.restrict(self, permissions)

    @explained()
    def note(self, text: str, *, by: str = "user", data: Mapping[str, Any] | None = None) -> Commit:
        """Record a remark as a step. `data` is JSON-like. No model sees either."""
        try:
            plain = msgspec.json.decode(msgspec.json.encode(dict(data or {}), enc_hook=as_text))
        except (TypeError, ValueError) as error:
            raise UsageError(f"A note takes text, and data that JSON can hold: {error}.") from None
        with self._turn, self._writer() as writer:
            return writer.append(Noted(by=by, text=text, data=plain))

    def post(self, text: str, *, by: str = "user") -> None:
        """Send its agent a message, to be read before the next model turn. This never waits."""
        _ = self.head  # A discarded branch has nobody to read it.
        self._inbox.post(text, by)

    def inbox(self) -> list[str]:
        """What was posted and is not yet read, oldest first."""
        return [each.text for each in self._inbox.waiting().values()]

    def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        on_output: OnOutput | None = None,
    ) -> ExecResult:
        """Run a shell line as one step. Calls from several threads take turns.

        Ctrl-C, or an error from `on_output`, ends the command and is raised once the step is safe.
        """
        directory = None if cwd is None else os.path.join(self.repo.workspace, cwd)
        job = Job(command, directory, dict(env or {}), timeout=timeout)
        with explained(), self._turn, self._writer() as writer:
            result, cut_short = execute(writer, job, on_output)
        if cut_short:
            raise cut_short
        return result

    @explained()
    def interrupt(self) -> None:
        """End the command that another thread is running here, if there is one."""
        if self.repo._driver:
            self.repo._driver.sandbox(self.name).interrupt()

    @explained()
    def pick(self, revision: "Revision", event: Event | None = None) -> Commit:
        """Record a copy of a commit here, with its files and processes, and run nothing.

        `event` takes the place of the commit's own. With `Merged`, later merges start from there.
        """
        commit = self.repo.resolve(revision)
        return moves.pick(self, commit, event or commit.event)

    @explained()
    def revert(self, revision: "Revision", *, strict: bool = False, logged: bool = True) -> Report:
        """Move to another commit, with its conversation, files and processes.

        With `strict`, processes that would be restarted instead of restored are an error.
        """
        return moves.revert(self, self.repo.resolve(revision), strict=strict, logged=logged)

    @explained()
    def sync(self) -> Report:
        """Bring in what was edited in the workspace since the two last agreed."""
        with self._writer() as writer:
            return merge.sync(self.repo, writer)

    def unsynced(self) -> tuple[str, ...]:
        """The paths that `sync` would bring in, apart from `.git` and what Git ignores."""
        return unsynced(self.repo, [self])[0]

    def forward(
        self, port: int, host_port: int = 0, *, on_error: OnError | None = None
    ) -> AbstractContextManager[int]:
        """While in use, a port on the host's loopback leads to one of this branch's.

        It gives the host port. `on_error` learns why a connection could not be passed on.
        """
        return forward(self, port, host_port, on_error)

    def log(self) -> list[Commit]:
        """Its steps, newest first."""
        return self.repo.log(self)

    @contextmanager
    def _writer(self) -> Iterator[Writer]:
        """Be the branch's only writer until the block ends, in whichever thread that is."""
        with self._locked(), closing(self._new_writer()) as writer:
            yield writer

    def _new_writer(self) -> Writer:
        """For a caller who holds `_locked`."""
        repo = self.repo
        writer = Writer(repo._store, repo._history, self.name, self.head, repo._driver)
        close_intent(writer)
        return writer

    @contextmanager
    def _locked(self) -> Iterator[None]:
        store = self.repo._store
        with ExitStack() as stack:
            if not self._writing.acquire(blocking=False):
                raise self._busy()
            stack.callback(self._writing.release)
            if store.path:
                try:
                    stack.enter_context(store.holding(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
                except BlockingIOError:
                    raise self._busy() from None
            yield

    def _remove_lock(self) -> None:
        """The last thing to do under `_locked` once the branch is gone, so that no file is left."""
        if self.repo._store.path:
            self.repo._store.remove_lock(self._lock)

    @property
    def _lock(self) -> str:
        return sha256(self.name.encode()).hexdigest()[:32]

    def _busy(self) -> BusyError:
        return BusyError(
            f"Branch {self.name!r} already has a writer. Wait for it to finish, or work on a fork: "
            f"forkback fork {self.name} NAME"
        )
