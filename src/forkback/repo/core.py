"""What every operation works on: one workspace's store, its locks and its one transaction.

The order of the locks is under "Locks" in docs/internals/architecture.md.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import NamedTuple, Protocol, Self

from forkback.errors import BusyError, UsageError
from forkback.notices import Notice, Notices
from forkback.repo.execute import close_intents
from forkback.repo.locks import BranchLock, BranchLocks
from forkback.repo.report import explained
from forkback.repo.transaction import Transaction
from forkback.repo.workspace import Workspace
from forkback.repo.writer import Writer
from forkback.sandbox.choice import choose_driver
from forkback.sandbox.protocol import Driver
from forkback.snapshot.scan import Progress
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.store.database import OldFormatInUseError
from forkback.store.location import store_path
from forkback.trace.commit import Commit
from forkback.trace.history import History, check_branch_name
from forkback.trace.inbox import Inbox
from forkback.trace.operations import Operations


class Handle(Protocol):
    """A `Branch`, as far as the core needs to know it."""

    name: str

    @property
    def head(self) -> Commit: ...


Revision = Commit | Handle | str


class Located(NamedTuple):
    commit: Commit
    label: str
    """What messages call the revision."""
    branch: str
    """The branch that the revision names, or else the one that wrote the commit."""
    applied: bytes | None
    """The id of the record of that branch's latest apply."""


class Core:
    """Read through `history`. Move a branch only in a `transaction`, or as its `writer`."""

    def __init__(
        self, path: str, store: Store, driver: Driver | None, on_progress: Progress | None = None
    ) -> None:
        self.store = store
        self.driver = driver
        self.history = History(store.database)
        self.operations = Operations(store.database)
        self.workspace = Workspace(store, path, on_progress)
        self.closing = ExitStack()
        """Whatever must stop using the store before it closes adds a callback here."""
        locks = BranchLocks(store, self.exists)
        self.locked, self.locked_briefly = locks.hold, locks.hold_briefly

    @classmethod
    @explained()
    def open(
        cls,
        path: str | os.PathLike[str],
        driver: str | None = None,
        on_progress: Progress | None = None,
    ) -> Self:
        if not os.path.isdir(path or "."):
            shown = os.path.abspath(path)
            raise UsageError(f"{shown} is not a directory. Name your project's directory.")
        workspace = os.path.realpath(os.fsdecode(path))
        store = _open_store(store_path(workspace))
        try:
            return cls(workspace, store, choose_driver(store, workspace, driver), on_progress)
        except BaseException:
            store.close()
            raise

    @classmethod
    def in_memory(cls) -> Self:
        """A core for conversations that have no workspace and no sandbox."""
        return cls("", Store(), None)

    def close(self) -> None:
        self.closing.close()
        if self.driver:
            self.driver.close()
        self.store.close()

    def exists(self, branch: str) -> bool:
        return self.history.tip(branch) is not None

    def require(self, branch: str) -> None:
        check_branch_name(branch)
        if not self.exists(branch):
            raise UsageError(f"There is no branch {branch!r}. `forkback branches` lists them.")

    def head(self, branch: str) -> Commit:
        tip = self.history.tip(branch)
        if tip is None:
            raise UsageError(f"Branch {branch!r} was discarded. `undo` brings it back.")
        return self.history.commit(tip.head)

    def snapshot(self, commit: Commit) -> Snapshot:
        return self.store.snapshot(commit.snapshot)

    def inbox(self, branch: str) -> Inbox:
        return Inbox(self.store.database, branch)

    def move_messages(self, source: str, target: str) -> None:
        """Move what is unread in one branch's inbox to another's."""
        with self.atomic():
            waiting = self.inbox(source).waiting()
            self.inbox(target).add(waiting)
            self.inbox(source).remove(waiting)

    def resolve(self, revision: Revision) -> Commit:
        if isinstance(revision, str):
            return self.history.resolve(revision)
        commit = getattr(revision, "head", revision)
        if not isinstance(commit, Commit):
            raise UsageError(f"A revision is a Commit, a Branch or a string, not {revision!r:.80}.")
        return commit

    def locate(self, revision: Revision) -> Located:
        commit = self.resolve(revision)
        author = self.history.written_on(commit)
        if isinstance(revision, Commit):
            label, name = commit.short_id, author
        else:
            label = revision if isinstance(revision, str) else revision.name
            name = label.partition("~")[0]
        tip = self.history.tip(name) or self.history.tip(name := author)
        return Located(commit, label, name, tip.applied if tip else None)

    @contextmanager
    def writer(self, branch: str | BranchLock, *, wait: bool = False) -> Iterator[Writer]:
        """Be a branch's only writer until the block ends, in whichever thread that is."""
        held = self.locked(branch, wait=wait) if isinstance(branch, str) else nullcontext(branch)
        with held as lock:
            writer = Writer(self.store, self.history, lock, self.head(lock.name), self.driver)
            close_intents(writer)
            with closing(writer):
                yield writer

    def end_sandbox(self, lock: BranchLock) -> Notices:
        """Save and end the sandbox of a branch that is about to move, if that branch exists."""
        if not self.exists(lock.name):
            return ()
        with self.writer(lock) as writer:
            return writer.end_sandbox()

    def save_background(self, *revisions: Revision | None) -> Notices:
        """Commit what the processes of each branch that is named here wrote since its last step.

        Call it before a pin. A revision that names a commit, or an earlier step, is left as it is.
        """
        notices: Notices = ()
        for name in (getattr(revision, "name", revision) for revision in revisions):
            if not (self.driver and isinstance(name, str) and self.exists(name)):
                continue
            snapshot = self.snapshot(self.head(name))
            if self.driver.capabilities.records_processes and not snapshot.processes:
                continue
            with (
                suppress(BusyError),
                self.locked_briefly(name) as lock,
                self.writer(lock) as writer,
            ):
                if not writer.shared_jobs.at_work():
                    notices += writer.save_background()
                    continue
            text = f"{name} is at work, so what it wrote since its last step is left out."
            notices += (Notice("branch-at-work", text),)
        return notices

    @contextmanager
    def transaction(
        self, title: str | None, branch: str | BranchLock | Writer
    ) -> Iterator[Transaction]:
        """Take the branch's lock, a pin and the SQL transaction, in that order.

        A caller that already holds the lock shows that by passing it, or the writer that has it.
        With a `title`, what the block does to the branch is logged as an operation for `undo`.
        """
        held = self.locked(branch) if isinstance(branch, str) else nullcontext(branch)
        with held as lock, self.unlocked_transaction(title, lock.name) as transaction:
            yield transaction

    @contextmanager
    def unlocked_transaction(self, title: str | None, branch: str) -> Iterator[Transaction]:
        """A transaction for `apply`, which leaves the head alone and so may run beside a writer."""
        with self.store.pinned(queue=False), self.atomic():
            transaction = Transaction(self.history, branch)
            yield transaction
            if title:
                self.operations.record(transaction.operation(title))

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Make the block's writes to the database happen together, such as a step and an inbox."""
        with self.store.database.transaction():
            yield


def _open_store(path: str) -> Store:
    try:
        return Store(path)
    except OldFormatInUseError:
        from forkback.sandbox.daemon.first_release import retire

        retire(path)
    return Store(path)
