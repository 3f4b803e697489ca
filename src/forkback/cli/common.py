"""What the commands share: finding the workspace, and printing safely."""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import click
import msgspec

from forkback.errors import ForkbackError
from forkback.repo.branch import Branch
from forkback.repo.diff import unsynced
from forkback.repo.repo import Repo
from forkback.repo.report import count, listed
from forkback.repo.start import has_started

_DIRECTORY = "forkback.directory"
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PROGRESS_DELAY = 1.0


def _remember_directory(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[_DIRECTORY] = value


directory_option = click.option(
    "-C",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    expose_value=False,
    callback=_remember_directory,
    help="The workspace. By default, the nearest directory upward with a store or a .git.",
)
branch_option = click.option(
    "-b",
    "--branch",
    "name",
    metavar="BRANCH",
    default="main",
    show_default=True,
    help="One that does not exist yet is made from the workspace as it is now.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def open_repo() -> Repo:
    """The workspace's Repo, which is closed when the command ends."""
    context = click.get_current_context()
    workspace = context.meta.get(_DIRECTORY) or _find_workspace()
    repo = context.with_resource(Repo.open(workspace, on_progress=_Progress()))
    notify(repo.notices)
    return repo


def open_branch(repo: Repo, name: str) -> Branch:
    """The branch to work on. Says what a new one left out, or what an old one lacks."""
    is_new = repo._history.tip(name) is None
    branch = repo.branch(name)
    notify(branch.notices if is_new else behind(repo, name, if_cheap=True))
    return branch


def behind(repo: Repo, revision: str, *, if_cheap: bool = False) -> tuple[str, ...]:
    """A notice if the workspace has edits that a revision lacks. It never fails a command."""
    with suppress(ForkbackError):
        if paths := unsynced(repo, [revision], if_cheap=if_cheap)[0]:
            name = repo._locate(revision).branch
            return (
                f"The workspace has edits that {revision} lacks: {listed(paths)}. "
                f"`forkback sync {name}` brings them in.",
            )
    return ()


def safe(text: str) -> str:
    """Recorded text with its control codes spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    """Cut in the middle, as the end of a step's summary tells how it went."""
    line = safe(" ".join(text.split()))
    tail = width // 3
    return line if len(line) <= width else f"{line[: width - tail - 1]}…{line[-tail:]}"


def notify(notices: Iterable[str]) -> None:
    for notice in notices:
        with suppress(BrokenPipeError):
            click.echo(f"forkback: {safe(notice)}", err=True)


def fail(problem: object, status: int = 1) -> NoReturn:
    notify([str(problem)])
    sys.exit(status)


def print_json(value: object) -> None:
    import json

    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _find_workspace() -> str:
    try:
        here = directory = os.getcwd()
    except FileNotFoundError:
        raise ForkbackError("The current directory is gone. Change to your project's.") from None
    while not (has_started(directory) or os.path.lexists(os.path.join(directory, ".git"))):
        if directory == "/":
            return here
        directory = os.path.dirname(directory)
    return directory


class _Progress:
    """Says how far a slow read of the workspace has come, ever less often."""

    def __init__(self) -> None:
        self._wait = _PROGRESS_DELAY
        self._due = 0.0

    def __call__(self, files: int, size: int) -> None:
        now = time.monotonic()
        self._due = self._due or now + self._wait
        if now >= self._due:
            self._wait *= 1.5
            self._due = now + self._wait
            notify([f"Reading the workspace: {count(files, 'file')}, {size / 1e6:,.0f} MB so far."])
