"""A workspace with its store: the branches, and the operations between them."""

import os
import time
from typing import Self

from forkback.errors import UsageError
from forkback.repo.branch import Branch
from forkback.sandbox.protocol import Driver
from forkback.snapshot.snapshot import Origin, Snapshot
from forkback.snapshot.store import Store, store_path
from forkback.trace.commit import Commit
from forkback.trace.events import Started
from forkback.trace.history import History, Tip, check_branch_name


class Repo:
    def __init__(self, workspace: str, store: Store, driver: Driver | None) -> None:
        self.workspace = workspace
        self._store = store
        self._driver = driver
        self._history = History(store.database)
        self._branches: dict[str, Branch] = {}

    @classmethod
    def open(cls, path: str | os.PathLike[str] = ".") -> Self:
        from forkback.sandbox.linux.driver import LinuxDriver

        workspace = os.path.realpath(path)
        store = Store(store_path(workspace))
        return cls(workspace, store, LinuxDriver(store, workspace))

    @classmethod
    def _in_memory(cls) -> Self:
        return cls("", Store(), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._driver:
            self._driver.close()
        self._store.close()

    def branch(self, name: str = "main") -> Branch:
        """The branch of that name, made from the workspace as it is now if there is none."""
        branch = self._handle(name)
        if self._history.tip(name) is None:
            with branch._locked(), self._store.pinned():
                first, notices = Snapshot(), ()
                if self.workspace:
                    from forkback.snapshot.scan import scan_workspace

                    tree, notices = scan_workspace(self._store, self.workspace)
                    first = Snapshot(tree, origin=Origin(tree, time.time()))
                started = Started(workspace=self.workspace, notices=notices)
                self._history.append(name, started, (), self._store.put_snapshot(first))
        return branch

    def fork(self, revision: Commit | str, name: str) -> Branch:
        branch = self._handle(name)
        with branch._locked(), self._store.pinned():
            if self._history.tip(name):
                raise UsageError(f"Branch {name!r} already exists. Choose another name.")
            commit = revision if isinstance(revision, Commit) else self._history.resolve(revision)
            self._history.move(name, Tip(commit.id))
        return branch

    def _handle(self, name: str) -> Branch:
        check_branch_name(name)
        return self._branches.setdefault(name, Branch(self, name))
