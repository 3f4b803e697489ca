"""Keeping sight of every process that a trial starts, even one that has left its parent."""

import ctypes
import os
from contextlib import contextmanager, suppress

import psutil

_SET_CHILD_SUBREAPER = 36


class Family:
    """The descendants of this process, apart from those that it had before."""

    def __init__(self):
        self._earlier = set(psutil.Process().children(recursive=True))

    def living(self, but=None) -> list[psutil.Process]:
        """Oldest first. It collects those that have ended."""
        found = []
        for each in set(psutil.Process().children(recursive=True)) - self._earlier - {but}:
            with suppress(psutil.NoSuchProcess, ChildProcessError):
                if each.ppid() != os.getpid() or not os.waitpid(each.pid, os.WNOHANG)[0]:
                    found.append(each)
        return sorted(found, key=lambda each: (each.create_time(), each.pid))


def kill(processes) -> None:
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()


@contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    family = Family()
    try:
        yield family
    finally:
        kill(family.living())
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
