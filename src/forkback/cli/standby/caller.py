"""Handing a command to a standby, and standing in for it until it ends.

A caller sends its descriptors and a request. The standby's child answers with its process id, or
with 0 if a new standby would not suit the command either, and at last with the exit status.
"""

import _socket
import fcntl
import marshal
import os
import sys

from forkback.cli.standby.likeness import (
    KEY,
    PYTHON,
    address_of,
    first_variables,
    standby_folder,
    terminal_session,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # `signal` and `socket` add only enums, which are slow to load.

MOST_DESCRIPTORS = 64

_AGENT_COMMANDS = ("run", "resume")
_PLAIN_COMMANDS = {
    *("exec", "ps", "log", "branches", "show", "diff"),
    *("fork", "revert", "merge", "discard", "undo", "redo", "apply", "sync"),
}
_FLAGS_BEFORE_COMMAND = ("-C", "--driver")
_COLD_FLAGS = {"--agent", "--help", "-h", "--version"}
"""A user's own agent may do anything before it imports a library, such as setting variables."""
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}
_FORWARDED = {*_FROM_KEYS, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80


def standby_kind() -> str | None:
    """Which standby may run this command, if any.

    Agents have their own, as a provider's libraries make a standby slow to check and to fork.
    """
    words = sys.argv[1:]
    while words and words[0] in _FLAGS_BEFORE_COMMAND:
        del words[:2]
    flags = words[: words.index("--")] if "--" in words else words
    if not _is_usual_process() or any(flag.partition("=")[0] in _COLD_FLAGS for flag in flags):
        return None
    is_chat = not words or words[0].startswith("-")
    if is_chat or words[0] in _AGENT_COMMANDS:
        return "agent"
    return "plain" if words[0] in _PLAIN_COMMANDS else None


def hand_over(kind: str) -> str | None:
    """Exit as the command does in a standby, or else give the address of one that is missing."""
    descriptors = _open_descriptors()
    if not 0 < len(descriptors) < MOST_DESCRIPTORS:
        return None
    connection, address = _socket.socket(_socket.AF_UNIX), None
    try:
        _connect(connection, address := address_of(kind))
        _send_request(connection, descriptors)
        answer = connection.recv(4, _socket.MSG_WAITALL)
    except OSError:
        answer = b""
    if child := int.from_bytes(answer):
        os._exit(_wait(connection, child))
    connection.close()
    return None if answer else address


def peer_of(connection: _socket.socket) -> int:
    """The id of the process at the other end, which must be our own user's."""
    found = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, user, _ = memoryview(found).cast("I")
    if user != os.geteuid():
        raise PermissionError
    return pid


def signal_on_input(connection: _socket.socket, number: int) -> None:
    """Have the kernel send us a signal when the other end writes or closes."""
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, number)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)


def _is_usual_process() -> bool:
    """Whether this is the installed command, run by neither a profiler nor a shell's completion."""
    return (
        sys.platform == "linux"
        and os.path.basename(sys.argv[0]) == "forkback"
        and all(option.startswith("-") for option in PYTHON[1:])
        and "_FORKBACK_COMPLETE" not in os.environ
        and None not in (sys.stdin, sys.stdout, sys.stderr)
    )


def _open_descriptors() -> list[int]:
    """Besides the usual three, a shell may have opened some, as for `<(...)`."""
    folder = "/proc/self/fd"
    names = os.listdir(folder) if os.path.isdir(folder) else ()
    return [int(name) for name in names if os.path.lexists(f"{folder}/{name}")]


def _connect(connection: _socket.socket, address: str) -> None:
    folder = os.open(standby_folder(), os.O_PATH)  # Its path may be too long for an address.
    try:
        connection.connect(f"/proc/self/fd/{folder}/{address}")
    finally:
        os.close(folder)


def _send_request(connection: _socket.socket, descriptors: list[int]) -> None:
    key = first_variables(peer_of(connection)).get(KEY)
    request = marshal.dumps((key, sys.argv, dict(os.environ), descriptors))
    here = os.open(".", os.O_PATH)
    try:
        rights = b"".join(each.to_bytes(4, sys.byteorder) for each in (here, *descriptors))
        size = len(request).to_bytes(4)
        connection.sendmsg([size], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
    finally:
        os.close(here)
    connection.sendall(request)


def _wait(connection: _socket.socket, child: int) -> int:
    """Pass signals on until the child ends. If a signal ended it, that ends us too."""
    awaited = {*_FORWARDED, signal.SIGIO}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signal_on_input(connection, signal.SIGIO)
    shares_job = terminal_session("self") is not None
    last: int = signal.SIGKILL
    while (status := _status(connection)) is None:
        sent = signal.sigwaitinfo(awaited)
        if sent.si_signo in _FORWARDED:
            last = sent.si_signo
            if not (shares_job and last in _FROM_KEYS and sent.si_code == _SENT_BY_KERNEL):
                _kill(child, last)
    if not status:
        _die_by(min(signal.sigpending() & _FORWARDED, default=last))
    return status[0]


def _status(connection: _socket.socket) -> bytes | None:
    """None while the child runs, and empty if it was killed."""
    try:
        return connection.recv(1, _socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None


def _kill(pid: int, number: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def _die_by(number: int) -> None:
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
