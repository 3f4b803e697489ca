"""The commands for what runs in the background."""

import click

from forkback.cli.common import (
    directory_option,
    json_option,
    notify,
    one_line,
    open_repo,
    print_json,
    print_table,
)
from forkback.cli.operations import reporting
from forkback.repo.report import Report


@click.command()
@directory_option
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
    return open_repo().stop(branch)
