"""`wrap` and `rewind`. What they need is imported only once one runs."""

import os
import sys

import click
from click.core import ParameterSource

from forkback.cli.commands.operations import reporting
from forkback.cli.opening import open_branch, start_branch
from forkback.cli.options import (
    branch_option,
    named_image,
    named_permissions,
    open_repo,
    sandbox_options,
)
from forkback.errors import UsageError
from forkback.repo.repo import core_of, existing
from forkback.repo.report import Report


@click.command(context_settings={"allow_interspersed_args": False})
@sandbox_options
@branch_option
@click.option("--apply", is_flag=True, help="Apply the changes each time the agent is done.")
@click.argument("command", nargs=-1, required=True, metavar="-- AGENT [ARG]...")
def wrap(name: str, apply: bool, command: tuple[str, ...]) -> None:
    """Run Claude Code, Codex or any other agent in a branch.

    Each prompt and each tool call is a step, which `forkback rewind` or Ctrl-] can go back to.
    The agent goes on with the branch's conversation. Exits with the command's status.
    """
    from forkback.cli.wrap import run_wrapped
    from forkback.defaults import load_defaults
    from forkback.wrap.run import MissingProgramError

    repo, permissions, image = open_repo(), named_permissions(), named_image()
    existed = core_of(repo).exists(name)
    if existed:  # The user's edits are brought in, so no notice of them is due.
        branch = start_branch(repo, name, permissions, image)
    else:
        permissions = load_defaults(repo.workspace).permissions_with(permissions, repo.workspace)
        branch = open_branch(repo, name, permissions, image)
    start = branch.head
    try:
        sys.exit(run_wrapped(branch, command, applies=apply))
    except MissingProgramError:
        if not existed and branch.head == start:
            repo.discard(branch, logged=False)
        raise


@reporting
@click.option("-b", "--branch", "name", metavar="BRANCH", default="main", show_default=True)
@click.argument("rev", required=False)
def rewind(name: str, rev: str | None) -> Report:
    """Take a branch and its running agent back to a step.

    Without REV it offers the steps with their diffs. ~N means N steps back.
    """
    repo = open_repo()
    is_default = click.get_current_context().get_parameter_source("name") is ParameterSource.DEFAULT
    if rev and is_default and "~" in rev and core_of(repo).exists(named := rev.partition("~")[0]):
        name = named
    branch = existing(repo, name)
    if rev:
        return branch.revert(name * rev.startswith("~") + rev)
    if not (os.isatty(0) and os.isatty(1)):
        raise UsageError("The picker needs a terminal. Give a REV from `forkback log`, or ~N.")
    from forkback.cli.rewind import pick_and_rewind

    return pick_and_rewind(branch)
