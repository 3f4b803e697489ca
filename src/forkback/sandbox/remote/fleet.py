"""The machines that this process has rented. None outlives it, however it ends."""

import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from forkback.errors import ForkbackError
from forkback.sandbox.remote.vendor import Machine, Order, Vendor, begin, connect

_Result = TypeVar("_Result")


class Fleet:
    def __init__(self, name: str) -> None:
        self.name = name
        self._lock = threading.Lock()
        self._vendor: Vendor | None = None
        self._reaper: subprocess.Popen[bytes] | None = None
        self._rented: set[str] = set()

    def call(self, work: Callable[[], _Result]) -> _Result:
        return begin(self.name, work).result()

    def ask(self, work: Callable[[Vendor], _Result]) -> _Result:
        return self.call(lambda: work(self._connected()))

    def rent(self, order: Order) -> Machine:
        def create() -> Machine:
            vendor = self._connected()
            self._tell_reaper("")
            machine = vendor.create(order)
            self._rented.add(machine.id)
            self._tell_reaper(f"+{machine.id}")
            return machine

        creating = begin(self.name, create, delays_exit=True)
        try:
            return creating.result()
        except BaseException:
            if creating.exception() is None:  # It was Ctrl-C, and the machine has come since.
                self.end(creating.result().id)
            raise

    def end(self, machine_id: str) -> None:
        """If the vendor cannot be reached, `close` tries again, and then the reaper."""
        with suppress(ForkbackError):
            self.ask(lambda vendor: vendor.end(machine_id))
            self._rented.discard(machine_id)
            self._tell_reaper(f"-{machine_id}")

    def close(self) -> None:
        for machine_id in list(self._rented):
            self.end(machine_id)
        with self._lock:
            vendor, reaper, self._vendor, self._reaper = self._vendor, self._reaper, None, None
        if reaper and reaper.stdin:
            reaper.stdin.close()
            if not self._rented:
                reaper.kill()
            threading.Thread(target=reaper.wait, daemon=True).start()
        if vendor:
            self.call(vendor.close)

    def _connected(self) -> Vendor:
        with self._lock:
            self._vendor = self._vendor or connect(self.name)
            return self._vendor

    def _tell_reaper(self, news: str) -> None:
        with self._lock:
            self._reaper = self._reaper or subprocess.Popen(
                [sys.executable, "-Pm", "forkback.sandbox.remote.reaper", self.name],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            assert self._reaper.stdin
            with suppress(BrokenPipeError):  # The vendor's idle timeout still holds.
                self._reaper.stdin.write(f"{news}\n".encode())
