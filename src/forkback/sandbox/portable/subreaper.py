"""The program above a sandbox's commands. It is two processes, and imports little.

The subreaper itself is not confined. It adopts orphans, and ends them all if the daemon dies. Its
child, the spawner, is confined once and starts every command, so these can signal one another.
"""

import marshal
import os
import signal
import socket
import struct
import sys
from subprocess import Popen
from typing import Any, NoReturn

from forkback.sandbox.portable import landlock

NUMBER = struct.Struct("i")
"""All that the spawner ever sends, as commands could take it over."""
NOT_STARTED = 125
FOURTH = 9
"""The number under which a command gets a descriptor beyond its three standard ones."""
_SHRUGGED_OFF = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def main() -> NoReturn:
    """Standard input is the daemon's lifeline, and standard output a socket for requests."""
    for number in _SHRUGGED_OFF:  # A command may well end every Python that it finds.
        signal.signal(number, lambda *_: None)  # Ignoring it would pass on to commands.
    if sys.platform == "linux":
        landlock.adopt_orphans()
    if os.fork() == 0:
        os.close(0)
        _be_spawner(socket.socket(fileno=1))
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


def _be_spawner(link: socket.socket) -> NoReturn:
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
        process = _spawn(link, descriptors, **request)
        status = process.wait() if process else NOT_STARTED
    elif child := os.fork():
        _close(descriptors)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    else:
        os._exit(0 if _spawn(link, descriptors, **request) else NOT_STARTED)
    link.sendall(NUMBER.pack(status if status >= 0 else 128 - status))


def _spawn(
    link: socket.socket,
    descriptors: list[int],
    argv: list[bytes],
    cwd: bytes,
    env: dict[str, str],
    umask: int,
) -> Popen[bytes] | None:
    stdin, stdout, stderr, *more = descriptors
    passed = [os.dup2(each, FOURTH) for each in more]
    try:
        process = Popen(
            argv,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=passed,
            cwd=cwd,
            env=env,
            umask=umask,
            start_new_session=True,
        )
    except OSError as error:
        process, cause = None, os.fsdecode(error.filename or argv[0])
        os.write(stderr, os.fsencode(f"{cause}: {error.strerror}\n"))
    _close([*descriptors, *passed])
    link.sendall(NUMBER.pack(process.pid if process else 0))
    return process


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
