"""A project whose steps vouch for themselves: each ends by printing a checksum of all its files.

So the oracle is the shell, and owes nothing to the store.
"""

import subprocess
from itertools import count
from pathlib import Path

from forkback import Repo
from tests.support.files import sh, write

CHECKSUM = "find . -type f | LC_ALL=C sort | xargs md5sum | md5sum"
_numbers = count()


def make_project(workspace: Path) -> Path:
    write(workspace, {f"{folder}/{n}": "first\n" for folder in "ab" for n in range(12)})
    return workspace


def change(number: int, folder: str = "a") -> str:
    """A line that rewrites, adds and removes files. Every other one needs a pack."""
    first = (number + 10) * 10**6
    last = first + (130_000 if number % 2 else 10)
    return (
        f"for n in 0 1 2 3 4 5 6 7 8 9; do echo {number} $n > {folder}/$n; done; "
        f"rm -rf {folder}/new*; mkdir {folder}/new{number}; "
        f"seq {first} {last} > {folder}/new{number}/rows; {CHECKSUM}"
    )


def step(branch, number: int, folder: str = "a") -> str:
    return sh(branch, change(number, folder))


def on_host(directory: Path, line: str = CHECKSUM) -> str:
    return subprocess.check_output(line, shell=True, cwd=directory, text=True)


def checksum_at(repo: Repo, revision) -> str:
    """What a fork of a revision really holds."""
    fork = repo.fork(revision, f"check{next(_numbers)}", logged=False)
    try:
        return sh(fork, CHECKSUM)
    finally:
        repo.discard(fork, logged=False)


def promised(commit) -> str | None:
    """The checksum that a step printed, if it ran to its end."""
    text = commit.event.details() if commit.type in ("exec", "tool") else ""
    return next((line for line in text.splitlines(True) if line.endswith("  -\n")), None)


def check_step(repo: Repo, commit) -> None:
    assert checksum_at(repo, commit) == promised(commit), f"{commit.short_id} holds other bytes"
