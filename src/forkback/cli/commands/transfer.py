"""The commands that reach other machines."""

import sys
from typing import Any

import click

from forkback.cli.commands.operations import reporting
from forkback.cli.options import open_repo, workspace_options
from forkback.cli.terminal import notify, print_json
from forkback.errors import ConsentError, ForkbackError
from forkback.repo.report import Report

_trust_option = click.option(
    "--trust",
    is_flag=True,
    help="Keep the recorded permissions and process memory. Only where no stranger can push.",
)


@reporting
@click.argument("url")
@click.argument("name", metavar="[BRANCH]", required=False)
@click.option("-y", "--yes", is_flag=True, help="Send what may hold secrets, without asking.")
def push(url: str, name: str | None, yes: bool) -> Report:
    """Send BRANCH, or all, to a directory or s3://BUCKET/PREFIX."""
    repo = open_repo()
    try:
        return repo.push(url, name, yes=yes)
    except ConsentError as error:
        if click.get_current_context().params["as_json"]:
            print_json({"needs_consent": error.items})
            raise
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            raise
        notify([str(error).rpartition("\n")[0]])
    if not click.confirm("Send them?", err=True):
        raise ForkbackError("Nothing was sent.")
    return repo.push(url, name, yes=True)


@reporting
@click.argument("url")
@click.argument("name", metavar="[BRANCH]", required=False)
@_trust_option
def pull(url: str, name: str | None, trust: bool) -> Report:
    """Bring BRANCH, or all, from a directory or s3://BUCKET/PREFIX."""
    return open_repo().pull(url, name, trust=trust)


@click.command()
@click.argument("url")
@click.argument("served", nargs=-1, required=True, metavar="MODULE:NAME...")
@click.option("--address", metavar="HOST:PORT", help="Temporal's. By default, $TEMPORAL_ADDRESS.")
@click.option("--queue", default="forkback", show_default=True, help="Temporal's task queue.")
@click.option(
    "--parallel",
    type=click.IntRange(min=1),
    default=8,
    show_default=True,
    metavar="N",
    help="How many jobs to run at once.",
)
@_trust_option
@workspace_options
def worker(url: str, served: tuple[str, ...], **options: Any) -> None:
    """Run attempts for a TemporalExecutor.

    It serves the agents and checks named. It pulls from URL, and pushes every step there without
    asking.
    """
    import asyncio

    from forkback.integrations.temporal.worker import serve

    workspace = open_repo().workspace
    asyncio.run(serve(workspace, url, served, say=lambda text: notify([text]), **options))
