"""Branch names for the shell's completion. Click completes the commands and their flags."""

from contextlib import closing, suppress
from os.path import realpath

import click

from forkback.cli.common import named_directory
from forkback.cli.opening import _find_workspace
from forkback.errors import ForkbackError
from forkback.repo.start import has_started
from forkback.snapshot.store import Store, store_path
from forkback.trace.history import History

_TAKE_A_BRANCH = ("BRANCH", "REV", "INTO")


def offer_branches(command: click.Command) -> None:
    for parameter in command.params:
        if (parameter.metavar or parameter.name or "").strip("[]").upper() in _TAKE_A_BRANCH:
            parameter._custom_shell_complete = _branches


def _branches(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """It makes no store, starts no sandbox and never fails."""
    with suppress(ForkbackError, OSError), context.scope(cleanup=False):
        workspace = realpath(named_directory() or _find_workspace())
        if has_started(workspace):
            with closing(Store(store_path(workspace))) as store:
                return [name for name in History(store.database).tips() if name.startswith(typed)]
    return []
