"""A standby's own life. It never reads a request, so it holds nothing of any command."""

import fcntl
import gc
import os
import socket
import threading
import time
from contextlib import suppress
from typing import NoReturn

from forkback.cli.entry import QuickExit
from forkback.cli.standby.child import Child
from forkback.cli.standby.control import (
    ALIVE,
    LOADING,
    LOCK,
    library_modules,
    start_standby,
    time_to_keep,
)
from forkback.cli.standby.likeness import inheritance, is_like, kind_at, terminal_session
from forkback.cli.standby.loaded import Loaded

_TICK = 1.0
_MOST_OF_A_KIND = 3
_WORTH_RELOADING = 30
"""How many modules a command must have had to import, for a new standby to be started with them."""


def main(folder: str, address: str, began: int, modules: list[str]) -> None:
    """It returns only in a child, once that has run its command."""
    gc.disable()
    quick_exit = QuickExit()
    _detach(folder)
    lock = os.open(LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.lockf(lock, fcntl.LOCK_SH, 1, ALIVE)
    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, LOADING)
    standby = _Standby(address, loaded := Loaded(modules, began))
    fcntl.lockf(lock, fcntl.LOCK_UN, 1, LOADING)
    child = standby.serve()
    os.close(lock)
    child.take_callers_place()

    def at_exit(status: int) -> None:
        if len(set(library_modules(address)) - loaded.modules) >= _WORTH_RELOADING:
            start_standby(address)
        child.report(status)

    quick_exit.run(at_exit)


def _detach(folder: str) -> None:
    """With a terminal it stays in the session, but in a process group that is no shell's job."""
    os.closerange(3, 1 << 20)
    os.chdir(folder)
    if os.fork():
        os._exit(0)
    if terminal_session("self") is None:
        os.setsid()


class _Standby:
    def __init__(self, address: str, loaded: Loaded) -> None:
        self._loaded = loaded
        self._inheritance = inheritance("self")
        self._address, kind = address, kind_at(address)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(unready := f"{os.getpid()}.{kind}")
        self._listener.listen(128)
        self._listener.settimeout(_TICK)
        self._inode = os.stat(unready).st_ino
        os.rename(unready, self._address)
        _dismiss_oldest(kind)

    def serve(self) -> Child:
        gc.freeze()  # A child's collections would otherwise copy every page that is loaded.
        while True:
            with self._next_caller() as connection:
                if self._loaded.has_changed() or threading.active_count() > 1:
                    self._leave()
                if os.fork() == 0:
                    self._listener.close()
                    return Child(connection.dup(), self._inheritance, self._loaded)

    def _next_caller(self) -> socket.socket:
        deadline = _now() + time_to_keep()
        while True:
            _reap()
            with suppress(TimeoutError):
                return self._listener.accept()[0]
            if _now() > deadline or not self._is_needed():
                self._leave()

    def _is_needed(self) -> bool:
        """Not once it has been replaced or dismissed, or its terminal has closed."""
        return self._has_address() and is_like(self._address)

    def _has_address(self) -> bool:
        with suppress(FileNotFoundError):
            return os.stat(self._address).st_ino == self._inode
        return False

    def _leave(self) -> NoReturn:
        if self._has_address():
            os.unlink(self._address)
        os._exit(0)


def _dismiss_oldest(kind: str) -> None:
    """Each standby leaves when its socket is gone."""
    sockets = [entry for entry in os.scandir() if entry.name.endswith(kind)]
    with suppress(FileNotFoundError):
        for entry in sorted(sockets, key=lambda each: each.stat().st_mtime_ns)[:-_MOST_OF_A_KIND]:
            os.unlink(entry)


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _now() -> float:
    """This clock runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
