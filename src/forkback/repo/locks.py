"""The lock that gives a branch one writer at a time, among threads and processes alike."""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from weakref import WeakValueDictionary

from forkback.errors import BusyError
from forkback.snapshot.store import Store


class BranchLock:
    """Proof that its holder has locked the branch."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self.name = name
        self.file = sha256(name.encode()).hexdigest()[:32]

    def remove(self) -> None:
        """Leave no lock file behind for a branch that is gone. Do nothing under the lock after."""
        if self._store.path:
            self._store.remove_lock(self.file)


class BranchLocks:
    """It keeps nothing for a branch that nobody holds or waits for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._guard = threading.Lock()
        self._held: set[str] = set()
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def turn(self, name: str) -> threading.Lock:
        """The lock at which this process's threads queue for a branch."""
        with self._guard:
            return self._turns.setdefault(name, threading.Lock())

    @contextmanager
    def hold(self, name: str) -> Iterator[BranchLock]:
        lock = BranchLock(self._store, name)
        with ExitStack() as stack:
            with self._guard:
                if name in self._held:
                    raise _busy(name)
                self._held.add(name)
            stack.callback(self._held.remove, name)
            if self._store.path:
                try:
                    stack.enter_context(
                        self._store.holding(lock.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    )
                except BlockingIOError:
                    raise _busy(name) from None
            yield lock


def _busy(name: str) -> BusyError:
    return BusyError(
        f"Branch {name!r} already has a writer. Wait for it to finish, or work on a fork: "
        f"forkback fork {name} NAME"
    )
