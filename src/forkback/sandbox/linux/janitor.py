"""A thread that does the daemon's chores in order, so that no caller waits for them."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import ParamSpec

_P = ParamSpec("_P")


class Janitor:
    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1)
        self._clean_ups: deque[Callable[[], None]] = deque()
        self._cleaning = threading.Lock()

    def later(self, chore: Callable[_P, object], *args: _P.args, **kwargs: _P.kwargs) -> None:
        with suppress(RuntimeError):  # It refuses after `close`, when the pool clears all away.
            self._worker.submit(chore, *args, **kwargs)

    def clean_up_later(
        self, chore: Callable[_P, None], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Queue a chore that never waits for `gc`, so that `gc` can have it done first."""
        self._clean_ups.append(partial(chore, *args, **kwargs))
        self.later(self.clean_up_now)

    def clean_up_now(self) -> None:
        """Do those in the calling thread, as the janitor's own may be waiting for `gc`."""
        with self._cleaning:
            while self._clean_ups:
                self._clean_ups.popleft()()

    def catch_up(self, patience: float) -> None:
        """Wait until the chores that are queued by now are done."""
        with suppress(RuntimeError):
            wait([self._worker.submit(lambda: None)], patience)

    def close(self) -> None:
        self._worker.shutdown()
