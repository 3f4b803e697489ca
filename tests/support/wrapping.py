"""A `forkback wrap` that a test can hold still while its agent works on."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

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
    """Stop it at a moment when it does not hold the branch."""
    with core_of(repo).locked("main", wait=True):
        wrap.suspend()
        wait_until(lambda: wrap.status() == psutil.STATUS_STOPPED)
