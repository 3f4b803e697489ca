"""A store's locks. Each is an `flock` on an empty file, so a process that dies lets go of it.

To rule out deadlock they are taken in one order: a branch's lock, the workspace's lock, a pin
(or the exclusive lock of `gc`), and last the SQL transaction. The locks for opening the database
and for starting the daemon may be taken under any of these, and their holders wait for none.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256

from forkback.errors import BusyError

DAEMON = "keeper"
"""The daemon holds this lock for as long as it lives."""
GC_QUEUE = "gate"
"""`gc` holds this lock from when it begins to wait, so that a stream of pins cannot starve it."""
OPENING = "open"
"""Whoever holds this lock may make the database, or upgrade it."""
_PINS = "pins"


def branch_lock(branch: str) -> str:
    """The name of a branch's lock. The branch's own name may not be fit for a file."""
    return sha256(branch.encode()).hexdigest()[:32]


class Locks:
    """A store in memory has no path, and no other process to exclude."""

    def __init__(self, store_path: str) -> None:
        self.directory = store_path and f"{store_path}/locks"

    @contextmanager
    def pinned(self, *, queue: bool = True, wait: bool = True) -> Iterator[None]:
        """Keep `gc` away from objects that are written, or read, but not yet named by a commit.

        It waits behind a `gc` that is waiting, so it must not nest. A helper that works for a
        caller who already holds a pin passes `queue=False`. With `wait=False` too, it raises
        `BlockingIOError` while `gc` runs.
        """
        if queue and self.directory:
            _release(self.take(GC_QUEUE, shared=True))
        with self.hold(_PINS, shared=True, wait=wait):
            yield

    @contextmanager
    def exclusive(self, patience: float = 30.0) -> Iterator[None]:
        """Wait until nothing is pinned, and let nothing be pinned until the block ends."""
        with self.hold(GC_QUEUE), ExitStack() as stack:
            deadline = time.monotonic() + patience
            while True:
                try:
                    stack.enter_context(self.hold(_PINS, wait=False))
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise BusyError("The store is busy with a long write. Try again.") from None
                    time.sleep(0.005)
            yield

    @contextmanager
    def hold(self, name: str, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
        """Hold a lock until the block ends. Without `wait`, it may raise `BlockingIOError`."""
        if not self.directory:
            yield
            return
        descriptor, owner = self.take(name, shared=shared, wait=wait), os.getpid()
        try:
            yield
        finally:
            # A forked child must not release the lock that its parent still relies on.
            (_release if os.getpid() == owner else os.close)(descriptor)

    def take(self, name: str, *, shared: bool = False, wait: bool = True) -> int:
        """Take a lock to hand on. It lasts while any process has the descriptor."""
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        while True:
            with ExitStack() as stack:
                descriptor = os.open(f"{self.directory}/{name}", os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, mode)
                if os.fstat(descriptor).st_nlink:  # Its last holder may have removed the file.
                    stack.pop_all()
                    return descriptor

    def is_held(self, name: str) -> bool:
        """Whether anyone holds a lock exclusively."""
        try:
            _release(self.take(name, shared=True, wait=False))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def remove(self, name: str) -> None:
        """Remove a lock's file. Only its holder may, as the last thing before it lets go."""
        if self.directory:
            os.unlink(f"{self.directory}/{name}")


def _release(descriptor: int) -> None:
    """Closing is not enough, as a child that any thread has started meanwhile shares the lock."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
