"""Starting the daemon of a store."""

import fcntl
import os
import signal
import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from forkback.errors import ForkbackError
from forkback.sandbox.apparmor import python_command
from forkback.sandbox.daemon.freshness import daemon_variables
from forkback.sandbox.daemon.wire import KEY, KEY_SIZE, socket_address
from forkback.snapshot.store import Store
from forkback.store.locks import DAEMON

_LAUNCH = (
    "import sys; sys.path += sys.argv[1:-2]; from forkback.sandbox.{}.launch import main; main()"
)


def start_daemon(store: Store, workspace: str, driver: str, packages: Iterable[str]) -> None:
    """Its socket takes connections once this returns. `packages` are those that it imports."""
    homes = map(os.path.abspath, dict.fromkeys(map(_home_of, packages)))
    command = [*python_command(), "-IS", "-c", _LAUNCH.format(driver), *homes]
    lock = store.locks.take(DAEMON)  # This waits until the last daemon has exited.
    try:
        with open(f"{store.path}/{KEY}", "wb") as key:
            key.write(os.urandom(KEY_SIZE))
        with socket.socket(socket.AF_UNIX) as listener, socket_address(store.path) as address:
            with suppress(FileNotFoundError):
                os.unlink(address)
            listener.bind(address)
            listener.listen(1024)
            log = f"{store.path}/daemon.log"
            _spawn([*command, store.path, workspace], log, listener.fileno(), lock)
    finally:
        os.close(lock)


def _home_of(module: str) -> str:
    """The entry of `sys.path` that holds a module. It is not imported, as some are slow to."""
    from importlib.util import find_spec

    spec = find_spec(module)
    if not (spec and spec.origin):
        raise ForkbackError(f"The package {module} is missing. Install Forkback again.")
    folder = os.path.dirname(spec.origin)
    return os.path.dirname(folder) if spec.submodule_search_locations else folder


def _spawn(command: list[str], log: str, listener: int, lock: int) -> None:
    with ExitStack() as stack:
        moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 5) for each in (listener, lock)]
        for each in moved:
            stack.callback(os.close, each)
        pid = os.posix_spawn(
            command[0],
            command,
            daemon_variables(),
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 1),
                (os.POSIX_SPAWN_OPEN, 2, log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600),
                (os.POSIX_SPAWN_DUP2, moved[0], 3),
                (os.POSIX_SPAWN_DUP2, moved[1], 4),
            ],
            setpgroup=0,  # It makes its own session: conda's and uv's Pythons lack `setsid=`.
            setsigmask=(),
            setsigdef=set(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP},
        )
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
