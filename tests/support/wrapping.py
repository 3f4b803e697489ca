"""A `forkback wrap` that a test can hold still while its agent works on."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from forkback.errors import BusyError
from forkback.repo.repo import core_of
from tests.support.waiting import wait_until


@contextmanager
def wrapping(workspace, *command):
    words = [Path(sys.executable).with_name("forkback"), "wrap", "--", *command]
    with psutil.Popen(words, cwd=workspace, stdin=subprocess.DEVNULL) as wrap:
        try:
            yield wrap
        finally:
            wrap.kill()


def suspend(wrap, repo):
    """Stop it at a moment when it holds no lock of the branch."""

    def has_stopped():
        with suppress(BusyError), core_of(repo).locked_briefly("main"):
            wrap.suspend()
            threads = Path(f"/proc/{wrap.pid}/task")
            return wait_until(lambda: all(map(_is_stopped, threads.iterdir())))

    wait_until(has_stopped)


def _is_stopped(thread):
    with suppress(OSError):
        return "State:\tT" in (thread / "status").read_text()
