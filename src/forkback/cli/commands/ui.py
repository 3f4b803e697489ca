"""`forkback ui`: the trace viewer."""

import signal
from contextlib import suppress

import click

from forkback.cli.options import open_repo, workspace_options
from forkback.cli.terminal import notify
from forkback.repo.repo import existing


@click.command()
@workspace_options
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, a free one."
)
@click.argument("branches", nargs=-1, metavar="[BRANCH]...")
def ui(port: int, branches: tuple[str, ...]) -> None:
    """Serve the trace viewer on loopback, until Ctrl-C.

    With BRANCHes, it opens on those side by side. The address that it prints holds a token, with
    which anyone can read the trace, move branches and apply them.
    """
    from forkback.web.app import comparing, serving

    repo = open_repo()
    names = [existing(repo, name).name for name in branches]
    # SIGTERM too must let an operation that is under way finish.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(repo, port) as address:
        click.echo(comparing(address, names) if names else address)
        notify(["Open that address in a browser. Ctrl-C ends the viewer."])
        while True:
            signal.pause()
