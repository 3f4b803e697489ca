"""`forkback ui`: the trace viewer."""

import signal
from contextlib import suppress

import click

from forkback.cli.options import open_repo, workspace_options
from forkback.cli.terminal import notify


@click.command()
@workspace_options
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, a free one."
)
def ui(port: int) -> None:
    """Serve the trace viewer on loopback, until Ctrl-C.

    The address that it prints holds a token, with which anyone can read, fork and revert.
    """
    from forkback.web.app import serving

    # SIGTERM too must let an operation that is under way finish.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(open_repo(), port) as address:
        click.echo(address)
        notify(["Open that address in a browser. Ctrl-C ends the viewer."])
        while True:
            signal.pause()
