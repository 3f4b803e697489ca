"""The program above a sandbox's commands. It is two processes, and imports little.

The warden itself is not confined. It adopts orphans, and ends them all if the keeper dies. Its
child, the starter, is confined once and starts every command, so these can signal one another.
"""

import marshal
import os
import signal
import socket
import struct
import sys
from typing import Any, NoReturn

from forkback.sandbox.portable import landlock

NUMBER = struct.Struct("i")
"""All that the starter ever sends, as commands could take it over."""
NOT_STARTED = 125
_SHRUGGED_OFF = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def main() -> NoReturn:
    """Standard input is the keeper's lifeline, and standard output a socket for requests."""
    for number in _SHRUGGED_OFF:  # A command may well end every Python that it finds.
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        landlock.adopt_orphans()
    if os.fork() == 0:
        os.close(0)
        _be_starter(socket.socket(fileno=1))
    os.close(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    sessions = b""
    for line in sys.stdin.buffer:
        sessions = line
    from forkback.sandbox.portable.processes import ProcessTable

    table = ProcessTable(os.getpid(), sys.argv[-1], adopts=sys.platform == "linux")
    table.sessions.update(map(int, sessions.split()))
    table.kill(list)
    os._exit(0)


def _be_starter(link: socket.socket) -> NoReturn:
    try:
        os.open(os.devnull, os.O_RDONLY)  # So that no descriptor that arrives is a standard one.
        _confine(**_receive(link)[0])
        os.dup2(0, 2)
        link.sendall(NUMBER.pack(os.getpid()))
        while True:
            _start(link, *_receive(link))
    except EOFError:
        pass
    except OSError as error:
        print(f"Cannot confine a sandbox: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)


def _confine(profile: str, rules: dict[str, int], interface: int, offline: bool) -> None:
    if profile:
        from forkback.sandbox.portable import seatbelt

        seatbelt.confine(profile)
    elif interface:
        landlock.confine(rules, interface, offline=offline)


def _receive(link: socket.socket) -> tuple[Any, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(link, NUMBER.size, 4)
    if not header:
        raise EOFError
    data, (size,) = b"", NUMBER.unpack(header)
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise EOFError
        data += more
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return marshal.loads(data), descriptors


def _start(link: socket.socket, request: dict[str, Any], descriptors: list[int]) -> None:
    """Send the new process's id, or 0, and then its status. One in the background has 0 at once."""
    if not request.pop("background"):
        child = _spawn(link, descriptors, **request)
    elif (child := os.fork()) == 0:
        os._exit(0 if _spawn(link, descriptors, **request) else NOT_STARTED)
    for descriptor in descriptors:
        os.close(descriptor)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else NOT_STARTED
    link.sendall(NUMBER.pack(status if status >= 0 else 128 - status))


def _spawn(
    link: socket.socket,
    descriptors: list[int],
    argv: list[bytes],
    cwd: bytes,
    env: dict[str, str],
    umask: int,
) -> int:
    pid = 0
    try:
        os.umask(umask)
        os.chdir(cwd)
        pid = os.posix_spawn(
            argv[0],
            argv,
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, each, n) for n, each in enumerate(descriptors)],
            setsid=True,
            setsigdef=(*_SHRUGGED_OFF, signal.SIGPIPE, signal.SIGXFSZ),
        )
    except OSError as error:
        os.write(descriptors[2], os.fsencode(f"{os.fsdecode(error.filename)}: {error.strerror}\n"))
    os.chdir("/")
    link.sendall(NUMBER.pack(pid))
    return pid
