"""The commands that look after the store and the machine."""

import sys

import click

from forkback.cli.commands.operations import reporting
from forkback.cli.options import directory_option, json_option, open_repo, workspace_options
from forkback.cli.terminal import notify, print_json, safe
from forkback.repo.report import Report
from forkback.sandbox.protocol import Check
from forkback.trace.operations import KEEP_DAYS

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
_AFTER_DAMAGE = (
    "All other steps and files are sound. Fork from a step that is not listed, or start a new "
    "branch; then discard the damaged ones and run `forkback gc --keep-days 0`."
)


@reporting
@click.option(
    "--keep-days",
    type=float,
    default=KEEP_DAYS,
    show_default=True,
    help="Older operations can no longer be undone, and what only they reach is freed.",
)
def gc(keep_days: float) -> Report:
    """Free what no branch and no recent operation can reach."""
    return open_repo().gc(keep_days=keep_days)


@click.command()
@directory_option
@json_option
def fsck(as_json: bool) -> None:
    """Check every commit and object, and name what any damage affects."""
    checkup = open_repo().fsck()
    if as_json:
        print_json(checkup)
    else:
        click.echo(safe("\n".join((*checkup.problems, checkup.summary))))
    if checkup.problems:
        notify([_AFTER_DAMAGE])
        sys.exit(1)


@click.command()
@workspace_options
@json_option
def doctor(as_json: bool) -> None:
    """Try out what Forkback needs from this machine."""
    checks = open_repo().doctor()
    if as_json:
        print_json(checks)
    else:
        print_checks(checks)
    sys.exit(1 if any(check.status == "failed" for check in checks) else 0)


def print_checks(checks: list[Check]) -> None:
    for check in checks:
        status = click.style(f"{check.status:8}", fg=_COLOURS[check.status])
        click.echo(f"{status} {check.name}: {safe(check.detail)}")
