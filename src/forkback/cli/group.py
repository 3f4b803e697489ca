"""The command line as click parses it."""

import io
import os
import sys
from importlib import import_module
from typing import Any

import click
from click.core import ParameterSource

from forkback.cli.agents.options import agent_options, ask_option
from forkback.cli.options import branch_option, sandbox_options
from forkback.cli.terminal import INTERRUPTED, fail
from forkback.errors import ForkbackError, UsageError
from forkback.repo.report import explained

# Each module is loaded when one of its commands is, so that none pays for the others.
_MODULES = {
    "wrap": ("wrap", "rewind"),
    "run": ("run", "resume"),
    "processes": ("exec", "shell", "ps", "stop", "forward"),
    "history": ("log", "branches", "show", "diff", "replay"),
    "operations": ("fork", "revert", "merge", "discard", "undo", "redo", "apply", "sync"),
    "allow": ("allow",),
    "meta": ("bisect", "export"),
    "mcp": ("mcp",),
    "acp": ("acp",),
    "transfer": ("push", "pull", "worker"),
    "ui": ("ui",),
    "serve": ("serve",),
    "upkeep": ("gc", "fsck", "doctor"),
    "setup": ("setup",),
    "demo": ("demo",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_HOMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _HOMES:
            return None
        module = import_module(f"forkback.cli.commands.{_HOMES[cmd_name]}")
        return _completing(vars(module)[cmd_name])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (name := args[0]) in _HOMES or name.startswith("-") or ctx.resilient_parsing:
            return super().resolve_command(ctx, args)
        from difflib import get_close_matches

        near = get_close_matches(name, _HOMES, n=1, cutoff=0.65)
        hint = (
            f"Did you mean {near[0]}?" if near else "`forkback run PROMPT` gives the agent a task."
        )
        raise UsageError(f"There is no command {name[:80]!r}. `forkback --help` lists them. {hint}")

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


def _completing(command: click.Command) -> click.Command:
    if "_FORKBACK_COMPLETE" in os.environ:
        from forkback.cli.completion import add_completions

        add_completions(command)
    return command


@_completing
@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="forkback", message="%(prog)s %(version)s")
@branch_option
@agent_options
@ask_option
@sandbox_options
@click.pass_context
def commands(context: click.Context, /, **options: Any) -> None:
    """Run AI agents so that any step can be forked, reverted or replayed.

    With no command it opens the chat, which the options below are for.

    A REV is a branch or the start of a commit id, either with ~N for N steps back.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get("NO_COLOR"):
        context.color = False
    if not (command := context.invoked_subcommand):
        from forkback.cli.chat import open_chat

        return open_chat(**options)
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if given and (flag := option.opts[0]) not in ("-C", "--driver"):
            raise UsageError(f"Put {flag} after the command's name: forkback {command} {flag}.")
    return None
