"""Finding and opening the workspace and the branch that a command is for."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from forkback.cli.terminal import notify
from forkback.errors import ForkbackError
from forkback.repo.diff import unsynced
from forkback.repo.repo import Branch, Repo, core_of
from forkback.repo.report import count, listed
from forkback.repo.start import has_started
from forkback.trace.permissions import Permissions

_PROGRESS_DELAY = 1.0


class ImageChoice(NamedTuple):
    """What --image, --dockerfile and --workdir gave."""

    image: str | None = None
    dockerfile: str | None = None
    workdir: str | None = None


def open_workspace(directory: str | None) -> Repo:
    repo = Repo.open(directory or find_workspace(), on_progress=_Progress())
    notify(repo.notices)
    return repo


def open_branch(
    repo: Repo,
    name: str,
    permissions: Permissions | None = None,
    image: ImageChoice | None = None,
    *,
    if_cheap: bool = False,
) -> Branch:
    """The branch to work on. Says what a new one left out, or what an old one lacks."""
    is_new = not core_of(repo).exists(name)
    branch = start_branch(repo, name, permissions, image)
    notify(branch.notices + (() if is_new else behind(repo, name, if_cheap=if_cheap)))
    return branch


def start_branch(
    repo: Repo, name: str, permissions: Permissions | None, image: ImageChoice | None
) -> Branch:
    """`Repo.branch`, which first builds or fetches an image, and shows how far it has come."""
    if not image:
        return repo.branch(name, permissions=permissions)
    from forkback.cli.images import prepare

    reference = prepare(repo, image.image, image.dockerfile)
    return repo.branch(name, permissions=permissions, image=reference, workdir=image.workdir)


def behind(repo: Repo, revision: str, *, if_cheap: bool = False) -> tuple[str, ...]:
    """A notice if the workspace has edits that a revision lacks. It never fails a command."""
    core = core_of(repo)
    with suppress(ForkbackError):
        if paths := unsynced(core, [revision], if_cheap=if_cheap)[0]:
            name = core.locate(revision).branch
            return (
                f"The workspace has edits that {revision} lacks: {listed(paths)}. "
                f"`forkback sync {name}` brings them in.",
            )
    return ()


def from_here(repo: Repo, paths: Sequence[str]) -> list[str]:
    """Paths as typed start at the current directory, or at the workspace if that is outside it."""
    here = os.getcwd() if paths else repo.workspace
    is_inside = os.path.commonpath((here, repo.workspace)) == repo.workspace
    return [os.path.join(here if is_inside else repo.workspace, path) for path in paths]


def find_workspace() -> str:
    try:
        here = directory = os.getcwd()
    except FileNotFoundError:
        raise ForkbackError("The current directory is gone. Change to your project's.") from None
    while not (has_started(directory) or _is_git_root(directory)):
        if directory == "/":
            return here
        directory = os.path.dirname(directory)
    return directory


def _is_git_root(directory: str) -> bool:
    """An empty `.git` folder is no repository. Some sandboxes leave one behind, in /tmp too."""
    marker = os.path.join(directory, ".git")
    return os.path.isfile(marker) or os.path.lexists(os.path.join(marker, "HEAD"))


class _Progress:
    """Says how far a slow read of the workspace has come, ever less often."""

    def __init__(self) -> None:
        self._wait = _PROGRESS_DELAY
        self._due = 0.0
        self._read = (0, 0)

    def __call__(self, files: int, size: int) -> None:
        now = time.monotonic()
        if not self._due or (files, size) <= self._read:  # A chat reads it again for each message.
            self._wait, self._due = _PROGRESS_DELAY, now + _PROGRESS_DELAY
        self._read = (files, size)
        if now >= self._due:
            self._wait *= 1.5
            self._due = now + self._wait
            notify([f"Reading the workspace: {count(files, 'file')}, {size / 1e6:,.0f} MB so far."])
