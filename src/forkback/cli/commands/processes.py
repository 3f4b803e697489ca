"""The commands that start, list, stop and reach processes."""

import re
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial

import click

from forkback.cli.commands.operations import reporting
from forkback.cli.execute import execute, variable
from forkback.cli.opening import open_branch
from forkback.cli.options import (
    branch_option,
    json_option,
    named_directory,
    named_image,
    named_permissions,
    open_repo,
    sandbox_options,
    workspace_options,
)
from forkback.cli.standby.control import stop_standbys
from forkback.cli.terminal import notify, one_line, print_json, print_table
from forkback.errors import BusyError, UsageError
from forkback.repo.repo import Branch, existing
from forkback.repo.report import Report

_env_option = click.option(
    "-e",
    "--env",
    "variables",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable, or pass yours in. The trace records it.",
)


@click.command(context_settings={"allow_interspersed_args": False})
@branch_option
@click.option("--timeout", type=float, metavar="SECONDS", help="End the command after this long.")
@click.option("-i", "--interactive", is_flag=True, help="Pass standard input to the command.")
@click.option("-t", "--tty", is_flag=True, help="Run it on a terminal, which gets your keys.")
@_env_option
@sandbox_options
@click.argument("command", nargs=-1, required=True, metavar="-- CMD [ARG]...")
def exec(
    name: str,
    timeout: float | None,
    interactive: bool,
    tty: bool,
    variables: tuple[str, ...],
    command: tuple[str, ...],
) -> None:
    """Run one command in a branch, as one step.

    Exits with the command's status, 124 after a timeout, or 125 if Forkback itself failed.
    """
    directory, permissions = named_directory(), named_permissions()
    sys.exit(
        execute(
            directory,
            name,
            command,
            timeout,
            variables,
            permissions,
            named_image(),
            interactive=interactive,
            terminal=tty,
        )
    )


@click.command()
@branch_option
@_env_option
@sandbox_options
def shell(name: str, variables: tuple[str, ...]) -> None:
    """Open your shell in a branch. Each command line is a step.

    Other terminals can work in the branch meanwhile. After a revert, the shell starts again there.
    """
    from forkback.cli.shell import open_shell

    env, repo = dict(map(variable, variables)), open_repo()
    sys.exit(open_shell(open_branch(repo, name, named_permissions(), named_image()), env))


@click.command()
@workspace_options
@json_option
def ps(as_json: bool) -> None:
    """List the background processes of every branch."""
    found = open_repo().ps()
    if as_json:
        print_json(found)
        return
    rows = [("BRANCH", "PID", "STATE", "COMMAND")]
    for each in found:
        state = f"{each.state}, restarted" if each.restarted else each.state
        rows.append((each.branch, str(each.pid), state, one_line(each.command, 120)))
    print_table(rows)
    reasons = (f"Restarted in {each.branch}: {each.restarted}" for each in found if each.restarted)
    notify(dict.fromkeys(reasons))


@reporting
@click.argument("branch", required=False)
def stop(branch: str | None) -> Report:
    """Park the processes of BRANCH, or of all, until its next command."""
    if branch is None:
        stop_standbys()
    return open_repo().stop(branch)


@click.command()
@workspace_options
@click.argument("branch")
@click.argument("ports", metavar="[HOSTPORT:]PORT")
def forward(branch: str, ports: str) -> None:
    """Make a port of BRANCH reachable on 127.0.0.1, until Ctrl-C.

    Without HOSTPORT it takes the same number if that is free, and else any free port.
    """
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        host_port, port = open_forward(stack, existing(open_repo(), branch), ports)
        click.echo(f"http://127.0.0.1:{host_port} leads to port {port} of {branch}.")
        while True:
            signal.pause()


def open_forward(stack: ExitStack, branch: Branch, ports: str) -> tuple[int, int]:
    """Forward `[HOSTPORT:]PORT` until the stack is closed. Gives the two ports."""
    if not (match := re.fullmatch(r"(?:(\d{1,5}):)?(\d{1,5})", ports)):
        raise UsageError(f"{ports[:40]!r} is not a port. Use a form such as 8000 or 8080:8000.")
    port = int(match[2])
    forward = partial(branch.forward, port, on_error=lambda error: notify([str(error)]))
    try:
        return stack.enter_context(forward(int(match[1] or port))), port
    except BusyError:
        if match[1]:
            raise
        return stack.enter_context(forward()), port
