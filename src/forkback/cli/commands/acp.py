"""`acp`: the agent inside an editor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from forkback.cli.agents.options import ask_option
from forkback.cli.commands.mcp import open_served, trust_option
from forkback.cli.options import named_directory, named_image, named_permissions, sandbox_options
from forkback.repo.repo import Repo


@click.command()
@click.option(
    "-m",
    "--model",
    "models",
    metavar="MODEL",
    multiple=True,
    help="A model to offer in the editor. The first is the default.",
)
@click.option("--agent", "custom", metavar="MODULE:NAME", help="An agent of your own to serve.")
@ask_option
@trust_option
@sandbox_options
def acp(models: Sequence[str], custom: str | None, ask: Sequence[str], trust_project: bool) -> None:
    """Serve an editor over the Agent Client Protocol, on stdio."""
    from forkback.cli.agents.choice import choose_agent, load_agent
    from forkback.defaults import load_defaults
    from forkback.integrations.acp.server import Server
    from forkback.integrations.acp.setup import Setup
    from forkback.integrations.acp.stdio import claim_stdio, run_acp

    def coding(repo: Repo, name: str, model: str | None, defaults: Any, tools: Any) -> Any:
        return choose_agent(repo, name, model, None, defaults, tools=tools, ask=ask)

    if custom and ask:
        raise click.UsageError("--agent brings its own approval rules: drop --ask.")
    claim_stdio()  # This comes first, as the user's module may print when it loads.
    setup = Setup(
        load_agent(custom) if custom else coding,
        models,
        load_defaults,
        partial(open_served, named=named_permissions(), image=named_image()),
        trust_project,
        named_directory(),
    )
    run_acp(Server(setup))
