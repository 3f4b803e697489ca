"""Decides when restores and dumps begin. Someone waits for every restore, but seldom for a dump."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PROCESSORS = os.cpu_count() or 1
_MOST_RESTORES = 2 * _PROCESSORS
"""More at once would end no sooner, and would hold up the forks that are ready to run."""
_MOST_UNSAVED = 3
_LONGEST_DELAY_SECONDS = 2.0
"""How long anything gives way to restores. Until their dump, the processes stay frozen."""
_LULL_SECONDS = 0.03
"""A restore counts for this much longer, which bridges the gap to the next of a series."""
_RESTORES_THAT_FILL_THE_MACHINE = _PROCESSORS / 2
"""A restore keeps two processors busy, as the next container is built meanwhile."""


class Schedule:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._places = threading.Semaphore(_MOST_RESTORES)
        self._restores = self._unfinished = self._unsaved = 0
        self._deadlines: dict[bytes, float] = {}
        """For each dump that has not had its turn, the time until which it gives way."""
        self._turns: dict[bytes, threading.Event] = {}

    @property
    def is_crowded(self) -> bool:
        """Whether forks wait for a processor, so that any work ahead would only delay them."""
        return self._unfinished > _PROCESSORS

    @contextmanager
    def restoring(self) -> Iterator[None]:
        with self._changing():
            self._restores += 1
            self._unfinished += 1
        has_place = self._places.acquire(timeout=_LONGEST_DELAY_SECONDS)
        try:
            yield
        finally:
            if has_place:
                self._places.release()
            with self._lock:
                self._unfinished -= 1
            threading.Timer(_LULL_SECONDS, self._end_restore).start()

    def join(self, key: bytes) -> None:
        with self._changing():
            self._deadlines[key] = time.monotonic() + _LONGEST_DELAY_SECONDS
            self._turns[key] = threading.Event()

    def wait_for_turn(self, key: bytes) -> None:
        """Call `leave` afterwards, once the checkpoint has been stored or has failed."""
        if not self._turns[key].wait(_LONGEST_DELAY_SECONDS):
            with self._lock:
                self._give_turns()
            self._turns[key].wait()
        del self._turns[key]

    def hurry(self, key: bytes) -> None:
        """Put a dump first, because someone waits for it."""
        with self._changing():
            if key in self._deadlines:
                self._deadlines[key] = 0

    def leave(self) -> None:
        with self._changing():
            self._unsaved -= 1

    def _end_restore(self) -> None:
        with self._changing():
            self._restores -= 1

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._give_turns()

    def _give_turns(self) -> None:
        is_busy = self._restores >= _RESTORES_THAT_FILL_THE_MACHINE
        while self._deadlines and self._unsaved < _MOST_UNSAVED:
            key = min(self._deadlines, key=self._deadlines.__getitem__)
            if is_busy and self._deadlines[key] > time.monotonic():
                return
            del self._deadlines[key]
            self._unsaved += 1
            self._turns[key].set()
