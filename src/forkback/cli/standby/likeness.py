"""What a standby must have in common with a caller, so that its child is as the caller would be."""

import os
import sys

from forkback.store.location import forkback_home

PYTHON = [sys.executable, *sys.orig_argv[1 : -len(sys.argv)]]
"""The interpreter with its options."""
IMPORT_PATH = sys.path.copy()
KEY = b"FORKBACK_STANDBY_KEY"
"""This variable of a standby is what a caller must show. A confined process cannot read it."""

_START_UP_VARIABLES = {
    *(b"FORKBACK_STANDBY", b"HOME", b"TMPDIR", b"TZ"),
    *(b"LANG", b"LANGUAGE", b"LC_ALL", b"LC_CTYPE", b"LC_MESSAGES"),
    *(b"COLUMNS", b"LINES", b"NO_COLOR", b"FORCE_COLOR"),
    *(b"AZURE_OPENAI_ENDPOINT", b"OPENAI_API_VERSION"),
    *(b"LD_LIBRARY_PATH", b"LD_PRELOAD", b"GLIBC_TUNABLES"),
    *(b"OPENSSL_CONF", b"SSL_CERT_FILE", b"SSL_CERT_DIR"),
}
_STATUS = (
    *(b"Uid", b"Gid", b"Groups", b"Cap", b"NoNewPrivs", b"Seccomp", b"TracerPid"),
    *(b"Umask", b"SigBlk", b"Cpus_allowed:", b"Mems_allowed:"),
)
_FILES = ("limits", "cgroup", "oom_score_adj", "sessionid", "attr/current")
_ORDINARY_SIGNALS = (1 << 31) - 1
"""The C library keeps the next two for itself, and leaves them ignored in what it starts."""
_LARGE_PRIME = 2**128 - 159
"""A remainder serves as a digest, as hashlib is slow to load."""


def standby_folder() -> str:
    """It is among the stores, as no sandbox can see those."""
    return f"{forkback_home()}/stores/standby"


def address_of(kind: str) -> str:
    """The name of the socket of the standby that is like this process."""
    facts = (__file__, PYTHON, IMPORT_PATH, inheritance("self"))
    return f"{int.from_bytes(ascii(facts).encode()) % _LARGE_PRIME:x}.{kind}"


def is_like(address: str) -> bool:
    """Whether this process is still as it was, which it is not once its terminal has closed."""
    return address_of(kind_at(address)) == address


def kind_at(address: str) -> str:
    return address.rpartition(".")[2]


def inheritance(pid: int | str) -> list[object]:
    """What a child gets from a process, apart from what a caller hands over with its command."""
    proc = f"/proc/{pid}"
    status = _read(f"{proc}/status").splitlines()
    [ignored] = (int(line[7:], 16) for line in status if line.startswith(b"SigIgn:"))
    fields, root = _stat(pid), os.stat(f"{proc}/root")
    niceness, priority, policy = fields[16], fields[37], fields[38]
    return [
        [line for line in status if line.startswith(_STATUS)],
        [_read_if_any(f"{proc}/{name}") for name in _FILES],
        [os.readlink(f"{proc}/ns/{kind}") for kind in sorted(os.listdir(f"{proc}/ns"))],
        (root.st_dev, root.st_ino, niceness, priority, policy, ignored & _ORDINARY_SIGNALS),
        terminal_session(pid),
        sorted(start_up_variables(pid).items()),
    ]


def terminal_session(pid: int | str) -> int | None:
    """The session of a process that has a terminal. Only within it can a child join its job."""
    _, _, _, session, terminal, *_ = _stat(pid)
    return int(session) if int(terminal) else None


def start_up_variables(pid: int | str) -> dict[bytes, bytes]:
    """The only variables that a standby gets. They act as a process starts, and none is secret."""
    return {
        name: value
        for name, value in first_variables(pid).items()
        if name in _START_UP_VARIABLES or (name.startswith(b"PYTHON") and name.isalpha())
    }


def first_variables(pid: int | str) -> dict[bytes, bytes]:
    """The variables that a process was started with."""
    pairs = (pair.partition(b"=") for pair in _read(f"/proc/{pid}/environ").split(b"\0"))
    return {name: value for name, _, value in pairs}


def _stat(pid: int | str) -> list[bytes]:
    """The fields that follow the name of the program."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    with open(path, "rb", 0) as file:
        return file.read()


def _read_if_any(path: str) -> bytes:
    """A kernel may be built without auditing, or without a security module."""
    try:
        return _read(path)
    except OSError:
        return b""
