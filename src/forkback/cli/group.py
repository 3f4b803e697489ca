"""The command line as click parses it."""

import io
import sys
from importlib import import_module

import click

from forkback.cli.common import directory_option
from forkback.cli.terminal import INTERRUPTED, fail
from forkback.errors import ForkbackError, UsageError
from forkback.repo.report import explained

# Each module is loaded when one of its commands is, so that none pays for the others.
_MODULES = {
    "agent": ("run", "resume"),
    "processes": ("exec", "ps", "stop", "forward"),
    "history": ("log", "branches", "show", "diff", "replay"),
    "operations": ("fork", "revert", "merge", "discard", "undo", "redo", "apply", "sync"),
    "meta": ("bisect", "export"),
    "protocols": ("mcp",),
    "upkeep": ("gc", "fsck", "doctor"),
    "demo": ("demo",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        command: click.Command = vars(import_module(f"forkback.cli.{_HOMES[cmd_name]}"))[cmd_name]
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            with explained():
                return super().invoke(ctx)
        except ForkbackError as error:
            if isinstance(error.__cause__, BrokenPipeError):
                raise error.__cause__ from None  # The reader has left, and click ends quietly.
            fail(error, 2 if isinstance(error, UsageError) else 1)
        except KeyboardInterrupt:
            fail("Interrupted.", INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="forkback", message="%(prog)s %(version)s")
@directory_option
def commands() -> None:
    """Run AI agents so that any step can be forked, reverted or replayed.

    A REV is a branch or the start of a commit id, either with ~N for N steps back.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
