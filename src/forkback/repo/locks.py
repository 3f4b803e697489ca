"""The lock that gives a branch one writer at a time, among threads and processes alike."""

import fcntl
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from typing import NamedTuple
from weakref import WeakValueDictionary

from forkback.errors import BusyError
from forkback.snapshot.store import Store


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
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def turn(self, name: str) -> threading.Lock:
        """The lock at which this process's threads queue for a branch."""
        with self._guard:
            return self._turns.setdefault(name, threading.Lock())

    @contextmanager
    def hold(self, name: str) -> Iterator[BranchLock]:
        with ExitStack() as stack:
            with self._guard:
                if name in self._held:
                    raise _busy(name)
                self._held.add(name)
            stack.callback(self._held.remove, name)
            if self._store.path:
                file = sha256(name.encode()).hexdigest()[:32]
                try:
                    stack.enter_context(self._store.holding(file, fcntl.LOCK_EX | fcntl.LOCK_NB))
                except BlockingIOError:
                    raise _busy(name) from None
                stack.callback(self._remove_if_gone, name, file)
            yield BranchLock(name)

    def _remove_if_gone(self, name: str, file: str) -> None:
        if not self._exists(name):
            self._store.remove_lock(file)


def _busy(name: str) -> BusyError:
    return BusyError(
        f"Branch {name!r} already has a writer. Wait for it to finish, or work on a fork: "
        f"forkback fork {name} NAME"
    )
