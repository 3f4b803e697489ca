"""Starting and stopping standbys."""

import fcntl
import marshal
import os
import signal
import struct
import sys
import time
from contextlib import suppress

from forkback.cli.standby.likeness import (
    IMPORT_PATH,
    KEY,
    PYTHON,
    is_like,
    kind_at,
    standby_folder,
    start_up_variables,
    terminal_session,
)
from forkback.errors import UsageError
from forkback.settings import STANDBY

LOCK = "lock"
ALIVE, LOADING = 0, 1
"""Bytes of the lock file. Every standby shares the first, and one at a time holds the second."""

_LAUNCH = (
    "'forkback standby'; import marshal, sys; "  # The first words are for those who read `ps`.
    "sys.orig_argv, sys.path[:], *given = marshal.load(sys.stdin.buffer); "
    "from forkback.cli.standby.server import main; main(*given)"
)
_LIBRARIES = {
    "plain": {"forkback"},
    "agent": {
        *("forkback", "pydantic", "pydantic_ai", "genai_prices", "openai", "anthropic", "google"),
        *("mcp", "httpcore2", "anyio", "rich", "prompt_toolkit"),
    },
}
"""No other package is loaded ahead, as a user's own code may read keys when it is imported."""
_CLOUD_DRIVERS = "forkback.sandbox.remote."
"""These are left out, as they import their vendors' libraries, and Modal's reads its keys then."""
_FILE_LOCK = struct.Struct("hhqqi")


def time_to_keep() -> float:
    """The seconds for which a standby waits for a command."""
    try:
        return STANDBY.read()
    except UsageError as error:
        sys.stderr.write(f"forkback: {error}\n")
        sys.exit(2)


def library_modules(address: str) -> list[str]:
    """Those that this process has loaded, and that the standby at an address may load."""
    libraries = _LIBRARIES[kind_at(address)]
    loaded = (name for name in list(sys.modules) if name.partition(".")[0] in libraries)
    return [name for name in loaded if not name.startswith(_CLOUD_DRIVERS)]


def start_standby(address: str) -> None:
    """It loads what this process has loaded, and then takes over from any at that address."""
    with suppress(OSError):  # Commands work without one.
        if terminal_session("self") == os.getpid() or not is_like(address):
            return  # The terminal closes when we exit, or has closed already.
        with suppress(FileExistsError):
            os.mkdir(folder := standby_folder(), 0o700)
        with open(f"{folder}/start-{os.getpid()}", "w+b", 0) as given:
            os.unlink(given.name)
            arguments = (folder, address, time.time_ns(), library_modules(address))
            marshal.dump(([*PYTHON, "forkback"], IMPORT_PATH, *arguments), given)
            given.seek(0)
            os.posix_spawn(
                PYTHON[0],
                [*PYTHON, "-c", _LAUNCH],
                start_up_variables("self") | {KEY: os.urandom(16).hex().encode()},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, given.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setpgroup=0,
            )


def stop_standbys() -> None:
    """Commands that they have started go on."""
    from shutil import rmtree

    folder = standby_folder()
    with suppress(FileNotFoundError), open(f"{folder}/{LOCK}", "r+b") as lock:
        while pid := _holder(lock.fileno()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            os.sched_yield()
    # This ends those that are just starting, and those whose process ids we cannot see.
    rmtree(folder, ignore_errors=True)


def _holder(lock: int) -> int:
    """A process that holds the lock of the living, or 0."""
    question = _FILE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, ALIVE, 1, 0)
    kind, *_, pid = _FILE_LOCK.unpack(fcntl.fcntl(lock, fcntl.F_GETLK, question))
    return 0 if kind == fcntl.F_UNLCK else max(int(pid), 0)
