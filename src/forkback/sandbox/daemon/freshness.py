"""Whether a daemon still serves as a new one would, so that keeping it changes no result."""

import os
import resource
import sys
from collections.abc import Iterable
from hashlib import sha256

from forkback.sandbox.apparmor import python_command

ORIGIN_SIZE = 16
_VARIABLES = ("HOME", "TMPDIR", "PATH", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
_NAMESPACES = ("/proc/self/ns/mnt", "/proc/self/ns/net", "/proc/self/ns/user")


def daemon_variables() -> dict[str, str]:
    """The only variables that a daemon gets from the caller who starts it."""
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def origin() -> bytes:
    """A digest of what a daemon would inherit from this process.

    The folders on PATH count, since a daemon looks for programs such as `cc` only once.
    """
    programs = versions(os.environ.get("PATH", "").split(":"))
    namespaces = [os.readlink(path) for path in _NAMESPACES if os.path.islink(path)]
    facts = (__file__, python_command(), daemon_variables(), programs, namespaces, os.getgroups())
    return sha256(ascii((facts, _resources())).encode()).digest()[:ORIGIN_SIZE]


def _resources() -> object:
    """What `ulimit`, `nice` and `taskset` have set, which a daemon passes on to every command."""
    kinds = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")
    limits = [resource.getrlimit(getattr(resource, f"RLIMIT_{kind}")) for kind in kinds]
    processors = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    return limits, os.getpriority(os.PRIO_PROCESS, 0), processors


class LoadedCode:
    """The files of Forkback that this process has loaded so far."""

    def __init__(self) -> None:
        ours = (each for name, each in sys.modules.copy().items() if name.startswith("forkback"))
        self._paths = [module.__file__ for module in ours if module.__file__]
        self._versions = versions(self._paths)

    def has_changed(self) -> bool:
        return versions(self._paths) != self._versions


def versions(paths: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    """The change time would not do, as uv changes it whenever it links a file into another venv."""
    found = {}
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        found[path] = status.st_ino, status.st_mtime_ns, status.st_size
    return found
