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


def _price(text: str) -> list[float]:
    try:
        return [float(each) for each in text.split(",")]
    except ValueError:
        raise click.BadParameter("write it like 0.2,0.6 or 0.2,0.6,0.05.") from None


def budget_options(command: _Command) -> _Command:
    """Adds more options for `Setup`, for a command that does one task."""
    for name, kind, metavar, text in (
        ("--price", _price, "IN,OUT[,CACHED]", "The model's US dollars for a million tokens."),
        ("--budget-seconds", float, "SECONDS", "Stop after this long."),
        ("--budget-cost", float, "USD", "Stop once this much is spent."),
        ("--budget-tokens", int, "N", "Stop once N tokens were sent and received."),
        ("--budget-steps", int, "N", "Stop after N requests, with subagents' and all attempts'."),
    ):
        command = click.option(name, type=kind, metavar=metavar, help=text)(command)
    return command
