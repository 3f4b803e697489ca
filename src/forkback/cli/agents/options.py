"""The options that the chat, `run` and `resume` share. They load no agent until one is needed."""

from collections.abc import Callable
from typing import TypeVar

import click

from forkback.cli.commands.mcp import trust_option

_Command = TypeVar("_Command", bound=Callable[..., object])
_OPTIONS = (
    click.option(
        "-m",
        "--model",
        metavar="MODEL",
        help="provider:model or script:FILE.json. By default the branch's last, else by your keys.",
    ),
    click.option(
        "--agent", "custom", metavar="MODULE:NAME", help="An agent from create_deep_agent to use."
    ),
    click.option(
        "--max-steps", type=click.IntRange(1), metavar="N", help="Stop after N model turns."
    ),
    click.option(
        "--apply/--no-apply",
        default=None,
        help="Write the changes to the workspace each time the agent is done.",
    ),
    trust_option,
)
ask_option = click.option(
    "--ask", multiple=True, metavar="TOOL", help="Pause for approval before this tool."
)


def agent_options(command: _Command) -> _Command:
    """Adds the options that `Setup` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
