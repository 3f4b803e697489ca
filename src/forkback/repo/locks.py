"""The lock that gives a branch one writer at a time, among threads and processes alike."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from forkback.errors import BusyError, ForkbackError
from forkback.snapshot.store import Store
from forkback.store.locks import branch_lock


class BranchLock(NamedTuple):
    """Proof that its holder has locked the branch."""

    name: str


class BranchLocks:
    """It keeps nothing in memory for an idle branch, and no file for a branch that is gone."""

    def __init__(self, store: Store, exists: Callable[[str], bool]) -> None:
        self._store = store
        self._exists = exists
        self._guard = threading.Lock()
        self._held: set[str] = set()
        self._queues: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    @contextmanager
    def hold(self, name: str, *, wait: bool = False) -> Iterator[BranchLock]:
        """Raise `BusyError` if the branch has a writer, but wait for one who holds it briefly.

        The branch need not exist yet. Threads of this process that all pass `wait` queue for it,
        and do not refuse one another.
        """
        with self._queue(name, wait), ExitStack() as stack:
            try:
                lock = stack.enter_context(self._try(name))
            except BusyError:
                with self._briefly(name):
                    lock = stack.enter_context(self._try(name))
            yield lock

    @contextmanager
    def hold_briefly(self, name: str, *, wait: bool = False) -> Iterator[BranchLock]:
        """Lock a branch just to record a step, which must never make another writer fail.

        Others wait for this holder, so it must not lock the workspace.
        """
        with self._queue(name, wait), self._briefly(name), self._try(name) as lock:
            yield lock

    def _queue(self, name: str, wait: bool) -> AbstractContextManager[object]:
        with self._guard:
            return self._queues.setdefault(name, threading.Lock()) if wait else nullcontext()

    @contextmanager
    def _briefly(self, name: str) -> Iterator[None]:
        """The lock at which all wait for a brief holder of the branch's own."""
        with self._store.locks.hold(brief := f"{branch_lock(name)}-brief"):
            try:
                yield
            finally:
                self._store.locks.remove(brief)

    @contextmanager
    def _try(self, name: str) -> Iterator[BranchLock]:
        with ExitStack() as stack:
            with self._guard:
                if name in self._held:
                    raise _busy(name)
                self._held.add(name)
            stack.callback(self._held.remove, name)
            try:
                stack.enter_context(self._store.locks.hold(branch_lock(name), wait=False))
            except BlockingIOError:
                raise _busy(name) from None
            stack.callback(self._remove_if_gone, name)
            yield BranchLock(name)

    def _remove_if_gone(self, name: str) -> None:
        with suppress(ForkbackError):  # The Repo may have been closed meanwhile.
            if not self._exists(name):
                self._store.locks.remove(branch_lock(name))


def _busy(name: str) -> BusyError:
    return BusyError(
        f"Branch {name!r} already has a writer. Wait for it to finish, or work on a fork: "
        f"forkback fork {name} NAME"
    )
