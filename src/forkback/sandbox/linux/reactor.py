"""One thread that waits on every sandbox's network and background output."""

import select
import threading
from collections.abc import Callable
from contextlib import suppress


class Reactor:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self.lock = threading.RLock()
        """Held while a handler runs."""
        threading.Thread(target=self._run, daemon=True).start()

    def watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        """Call a handler, which must not block, whenever a descriptor can be read."""
        with self.lock:
            self._handlers[descriptor] = handler
            self._epoll.register(descriptor, select.EPOLLIN)

    def forget(self, descriptor: int) -> None:
        with self.lock:
            if self._handlers.pop(descriptor, None):
                self._epoll.unregister(descriptor)

    def _run(self) -> None:
        pause = threading.Event()
        while True:
            for descriptor, _ in self._epoll.poll():
                with self.lock, suppress(OSError):
                    if handler := self._handlers.get(descriptor):
                        handler()
            pause.wait(0.001)  # Without a pause, a background `yes` would take over the daemon.
