"""The commands that `undo` can take back, with `undo` and `redo` themselves."""

from collections.abc import Callable
from functools import wraps
from itertools import islice

import click
from msgspec.structs import replace

from forkback.cli.commands.history import all_option
from forkback.cli.opening import behind, from_here
from forkback.cli.options import (
    json_option,
    named_permissions,
    open_repo,
    permission_options,
    workspace_options,
)
from forkback.cli.terminal import notify, print_json, safe
from forkback.errors import ConflictError
from forkback.repo.repo import existing
from forkback.repo.report import Report, readable
from forkback.snapshot.resolution import OnConflict

_SHOWN_PATHS = 20

_strict_option = click.option(
    "--strict", is_flag=True, help="Fail, instead of restarting processes that cannot be restored."
)


def _conflict_options(
    ours: str, theirs: str
) -> Callable[[Callable[..., Report]], Callable[..., Report]]:
    """Add --ours, --theirs and --markers, which reach the command as `on_conflict`."""
    helps = {
        "markers": "Write both sides of each conflict, between markers.",
        "theirs": f"Settle each conflict in favour of {theirs}.",
        "ours": f"Settle each conflict in favour of {ours}.",
    }

    def decorate(command: Callable[..., Report]) -> Callable[..., Report]:
        @wraps(command)
        def run(**arguments: object) -> Report:
            chosen = [name for name in helps if arguments.pop(name)]
            if len(chosen) > 1:
                raise click.UsageError("Choose one of --ours, --theirs and --markers.")
            return command(on_conflict=chosen[0] if chosen else None, **arguments)

        for name, text in helps.items():
            click.option(f"--{name}", is_flag=True, help=text)(run)
        return run

    return decorate


def reporting(operation: Callable[..., Report]) -> click.Command:
    """Make a command, with -C and --json, of a function that gives a report."""

    def run(as_json: bool, **arguments: object) -> None:
        try:
            report = operation(**arguments)
        except ConflictError as error:
            if as_json:
                print_json({"conflicts": error.paths})
            raise
        if as_json:
            print_json(report)
        else:
            click.echo(safe(report.summary))
            for path in islice(report.paths, _SHOWN_PATHS):
                click.echo(f"  {safe(readable(path))}")
            if len(report.paths) > _SHOWN_PATHS:
                click.echo(f"  and {len(report.paths) - _SHOWN_PATHS:,} more, which --json lists")
        notify(report.notices)

    command = json_option(workspace_options(click.command()(operation)))
    command.callback = run
    return command


@reporting
@click.argument("rev")
@click.argument("name")
@_strict_option
@permission_options
def fork(rev: str, name: str, strict: bool) -> Report:
    """Branch off from REV, with its conversation, files and processes."""
    branch = open_repo().fork(rev, name, permissions=named_permissions(), strict=strict)
    return Report(f"Forked {name} from {branch.head.short_id}.", (), branch.notices)


@reporting
@click.argument("branch")
@click.argument("rev")
@_strict_option
def revert(branch: str, rev: str, strict: bool) -> Report:
    """Move BRANCH to REV, and list what cannot be taken back."""
    return existing(open_repo(), branch).revert(rev, strict=strict)


@reporting
@click.argument("rev")
@click.argument("into")
@_conflict_options("INTO", "REV")
def merge(rev: str, into: str, on_conflict: OnConflict | None) -> Report:
    """Bring the changes of REV into the branch INTO.

    By default, a conflict changes nothing, lists the paths and exits with 1.
    """
    return open_repo().merge(rev, into, on_conflict=on_conflict)


@reporting
@click.argument("branch")
def discard(branch: str) -> Report:
    """End the processes of BRANCH and remove it."""
    return open_repo().discard(branch)


@reporting
def undo() -> Report:
    """Take back the last fork, revert, merge, discard, sync or apply."""
    return open_repo().undo()


@reporting
def redo() -> Report:
    """Take back the latest undo."""
    return open_repo().redo()


@reporting
@click.argument("rev")
@click.argument("paths", nargs=-1, type=click.Path(readable=False), metavar="[PATH]...")
@all_option
@click.option("--commits", is_flag=True, help="Fast-forward your Git branch to its commits too.")
@_conflict_options("the workspace", "REV")
def apply(
    rev: str, paths: tuple[str, ...], ignored: bool, commits: bool, on_conflict: OnConflict | None
) -> Report:
    """Write the changes of REV to the workspace, around your edits.

    With PATHs it writes only those, and a later apply writes the rest.
    By default, a conflict changes nothing, lists the paths and exits with 1.
    """
    repo = open_repo()
    report = repo.apply(
        rev, all=ignored, paths=from_here(repo, paths), commits=commits, on_conflict=on_conflict
    )
    return replace(report, notices=report.notices + behind(repo, rev))


@reporting
@click.argument("branch", default="main")
@_conflict_options("BRANCH", "the workspace")
def sync(branch: str, on_conflict: OnConflict | None) -> Report:
    """Bring your own edits into BRANCH, by default main."""
    return existing(open_repo(), branch).sync(on_conflict=on_conflict)
