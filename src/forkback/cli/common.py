"""The options that the commands share."""

import click

from forkback.cli.opening import open_workspace
from forkback.repo.repo import Repo

_DIRECTORY = "forkback.directory"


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


def named_directory() -> str | None:
    """What -C gave, before or after the command's name."""
    return click.get_current_context().meta.get(_DIRECTORY)


def open_repo() -> Repo:
    """The workspace's Repo, which is closed when the command ends."""
    return click.get_current_context().with_resource(open_workspace(named_directory()))
