"""The program above a sandbox's commands. It is two processes, and imports little.

The subreaper itself is not confined. It adopts orphans, and ends them all if the daemon dies. Its
child, the spawner, is confined once and starts every command, so these can signal one another.
"""

import errno
import marshal
import os
import signal
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn, TypeVar

from forkback.sandbox import file_server
from forkback.sandbox.child import readable
from forkback.sandbox.host import shell_status, start
from forkback.sandbox.libc import adopt_orphans
from forkback.sandbox.portable import landlock
from forkback.sandbox.process import NOT_STARTED_STATUS

VERSION = 1
"""Of the messages below. An upgrade can put a newer spawner under a daemon that is running."""
NUMBER = struct.Struct("i")
"""The spawner sends nothing but numbers, since a command could take it over."""
FOURTH = 9
"""The number under which a command gets a descriptor beyond its three standard ones."""
_SHRUGGED_OFF = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class Confinement(NamedTuple):
    """The first message that a spawner gets."""

    seatbelt_profile: str
    rules: dict[str, int]
    landlock_version: int
    offline: bool


class Command(NamedTuple):
    """Every later message. With no arguments, it starts the file server."""

    argv: Sequence[bytes]
    cwd: bytes
    env: dict[str, str]
    umask: int


_Message = TypeVar("_Message", Confinement, Command)


def main() -> NoReturn:
    """Standard input is the daemon's lifeline, and standard output a socket for requests."""
    for number in _SHRUGGED_OFF:  # A command may well end every Python that it finds.
        signal.signal(number, lambda *_: None)  # Ignoring it would pass on to commands.
    if sys.platform == "linux":
        adopt_orphans()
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
        # These keep a descriptor that arrives from taking a number that has a meaning.
        os.dup2(os.open(os.devnull, os.O_RDONLY), FOURTH)
        _confine(*_receive(link, Confinement)[0])
        os.dup2(0, 2)
        link.sendall(NUMBER.pack(os.getpid()))
        _serve(link)
    except EOFError:
        pass
    except OSError as error:
        print(f"Cannot confine a sandbox: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(0)


def _serve(link: socket.socket) -> NoReturn:
    """Answer each request with the new process's id, or 0. Its status follows on its own pipe."""
    status_pipes: dict[int, int] = {}
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if woken in readable([woken, link.fileno()], None):
            os.read(woken, 1024)
            with suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if pipe := status_pipes.pop(ended[0], None):
                        _report(pipe, shell_status(os.waitstatus_to_exitcode(ended[1])))
            continue
        command, (status_pipe, *descriptors) = _receive(link, Command)
        if pid := _start(descriptors, command):
            status_pipes[pid] = status_pipe
        else:
            _report(status_pipe, NOT_STARTED_STATUS)
        link.sendall(NUMBER.pack(pid))


def _report(status_pipe: int, status: int) -> None:
    with suppress(BrokenPipeError):
        os.write(status_pipe, b"%d" % status)
    os.close(status_pipe)


def _confine(profile: str, rules: dict[str, int], interface: int, offline: bool) -> None:
    if profile:
        from forkback.sandbox.portable import seatbelt

        seatbelt.confine(profile)
    elif interface:
        landlock.confine(rules, interface, offline=offline)


def _receive(link: socket.socket, kind: type[_Message]) -> tuple[_Message, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(link, NUMBER.size, 5)
    if not header:
        raise EOFError
    data, (size,) = b"", NUMBER.unpack(header)
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise EOFError
        data += more
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    version, *fields = marshal.loads(data)
    if version != VERSION:
        raise OSError("Forkback has been upgraded since its daemon began. Run `forkback stop`.")
    return kind(*fields), descriptors


def _start(descriptors: list[int], command: Command) -> int:
    argv, cwd, env, umask = command
    streams = descriptors[:3]
    passed = [os.dup2(each, FOURTH) for each in descriptors[3:]]
    if not argv:
        pid = _fork_file_server(streams, umask)
    elif process := start(argv, cwd, env, streams, passed, umask):
        pid, process.returncode = process.pid, 0  # This stops `subprocess` from reaping it.
    else:
        pid = 0
    for descriptor in descriptors:
        os.close(descriptor)
    if passed:
        os.dup2(0, FOURTH)
    return pid


def _fork_file_server(streams: list[int], umask: int) -> int:
    if pid := os.fork():
        return pid
    status = errno.EIO
    try:
        os.setsid()
        os.umask(umask)
        status = file_server.serve(streams[0], streams[1])
    finally:
        os._exit(status)
