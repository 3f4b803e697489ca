"""A task's project in a sandbox, in place of its Docker image."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.cooperbench.dataset import Task
from forkback import Branch, ForkbackError, Permissions, Repo

PYTHON = ".venv/bin/python"


@contextmanager
def installed(task: Task, folder: Path, install: str, hidden: list[Path]) -> Iterator[Branch]:
    """A branch with the project installed, and then cut off from the network and `hidden`."""
    if not (folder / ".git/index").exists():
        _check_out(task, folder)
    with Repo.open(folder) as repo:
        try:
            base = repo.branch(f"base-{os.urandom(3).hex()}")
            if (done := base.exec(install, timeout=1200)).exit_code:
                raise ForkbackError(f"Installing {task.name} failed:\n{done.output[-2000:]}")
            unseen = [str(each) for each in hidden]
            base.restrict(Permissions(network="none", hidden=unseen, read_write=["."]))
            yield base
        finally:
            repo.stop()


def _check_out(task: Task, folder: Path) -> None:
    """Only the one commit, as a later one holds the feature."""
    folder.mkdir(parents=True, exist_ok=True)
    for command in (["init"], ["fetch", "--depth=1", task.url, task.commit]):
        _git(folder, *command)
    (folder / ".git/info").mkdir(exist_ok=True)
    (folder / ".git/info/exclude").write_text(".venv/\n")
    _git(folder, "checkout", task.commit)


def _git(folder: Path, *arguments: str) -> None:
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise ForkbackError(f"git {' '.join(arguments)} failed: {done.stderr.strip()}")


@contextmanager
def throwaway(base: Branch) -> Iterator[Branch]:
    fork = base.repo.fork(base, f"{base.name}/{os.urandom(3).hex()}", logged=False)
    try:
        yield fork
    finally:
        base.repo.discard(fork, logged=False)
