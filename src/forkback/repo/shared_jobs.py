"""The record of the jobs that run in a branch without holding its lock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from forkback.snapshot.store import Store
from forkback.store.tables import Table

Ending = Literal["moved", "stopped"]


class SharedJob(Struct, frozen=True):
    intent: str | None = None
    """The commit that began the step it is in the middle of. A shell at its prompt has none."""
    command: str = ""
    ended: Ending | None = None
    """What was done to the branch, if that ended the job. It may then record nothing more."""
    agent: str = ""
    """The name of the wrapped agent that it runs, if any."""


class SharedJobs(Table[str, SharedJob]):
    """Only the branch's writer changes a job's row. Its key names a lock that its owner holds."""

    def __init__(self, store: Store, branch: str) -> None:
        super().__init__(store.database, "shared_jobs", SharedJob, branch)
        self._locks = store.locks

    @contextmanager
    def new_key(self) -> Iterator[str]:
        with self._locks.hold(key := f"job-{os.urandom(8).hex()}"):
            try:
                yield key
            finally:
                self._locks.remove(key)

    def is_abandoned(self, key: str) -> bool:
        """Whether the job's owner has gone without removing its row, as after `kill -9`."""
        try:
            with self._locks.hold(key, wait=False):
                self._locks.remove(key)
        except BlockingIOError:
            return False
        return True

    def at_work(self) -> list[SharedJob]:
        """Those that are in the middle of a step."""
        return [job for job in self.all().values() if job.intent]
