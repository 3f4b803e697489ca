"""`forkback serve`: an agent behind HTTP."""

import os
import secrets
from contextlib import suppress

import click
from msgspec.structs import replace

from forkback.cli.options import named_permissions, open_repo, permission_options, workspace_options
from forkback.cli.terminal import notify
from forkback.trace.permissions import Permissions


@click.command()
@click.argument("reference", metavar="MODULE:NAME", required=False)
@click.option("--agent", "named", metavar="MODULE:NAME", help="The same as the argument.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8420,
    show_default=True,
    metavar="N",
    help="With 0, a free one.",
)
@click.option(
    "--tokens",
    "tokens_file",
    type=click.Path(exists=True, dir_okay=False),
    help="A file with a line of USER TOKEN for each user.",
)
@click.option("--max-runs", type=click.IntRange(1), metavar="N", help="The most at work at once.")
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Stop after N model turns.")
@permission_options
@workspace_options
def serve(
    reference: str | None,
    named: str | None,
    host: str,
    port: int,
    tokens_file: str | None,
    max_runs: int | None,
    max_steps: int | None,
) -> None:
    """Serve an agent over HTTP, and print the address.

    Without --tokens there is one user, whose token is in FORKBACK_TOKEN, or else made and shown.
    """
    from forkback.agent.run import MAX_STEPS
    from forkback.cli.agents.choice import load_agent
    from forkback.defaults import load_defaults
    from forkback.runs.client import LOOPBACK
    from forkback.server.app import MAX_RUNS, AgentServer
    from forkback.server.listening import listen
    from forkback.server.users import read_tokens

    if bool(reference) == bool(named):
        raise click.UsageError("Name one agent, as in `forkback serve my_app:agent`.")
    agent, repo = load_agent(reference or named or ""), open_repo()
    defaults = load_defaults(repo.workspace)
    permissions = defaults.permissions_with(named_permissions(), repo.workspace)
    if tokens_file:
        tokens, permissions = read_tokens(tokens_file), _hiding(tokens_file, permissions)
    else:
        tokens = {"owner": os.environ.get("FORKBACK_TOKEN", "").strip() or _new_token()}
    app = AgentServer(
        agent,
        repo,
        tokens=tokens,
        permissions=permissions,
        max_runs=max_runs or MAX_RUNS,
        max_steps=max_steps or defaults.max_steps or MAX_STEPS,
    )
    if host not in LOOPBACK:
        notify(["Tokens cross the network in the clear. Put a proxy with TLS in front."])
    with suppress(KeyboardInterrupt):
        listen(app, host, port, announce=click.echo)


def _new_token() -> str:
    token = secrets.token_hex(24)
    notify([f"Until it stops, the token is {token}. FORKBACK_TOKEN sets one that lasts."])
    return token


def _hiding(path: str, permissions: Permissions | None) -> Permissions:
    """Hide the file of tokens, or any user could have the agent read out the others'."""
    given = permissions or Permissions()
    if not os.path.isfile(path):  # A pipe, as from `<(...)`, cannot be read a second time.
        return given
    return replace(given, hidden=(*given.hidden, os.path.realpath(path)))
