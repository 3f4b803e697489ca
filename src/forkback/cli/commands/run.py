"""`run` and `resume`. The agent is imported only once one runs, so that `--help` stays quick."""

import select
import sys
from typing import Any

import click

from forkback.cli.agents.options import agent_options, ask_option, budget_options
from forkback.cli.commands.meta import check_timeout_option, show_best_of
from forkback.cli.options import branch_option, json_option, sandbox_options, workspace_options
from forkback.cli.terminal import notify
from forkback.errors import UsageError
from forkback.repo.repo import existing

_AFTER_DASHES = "forkback.after_dashes"
_INPUT_WAIT = 3
_MAX_INPUT_BYTES = 4 << 20


class _Run(click.Command):
    """Notes which words follow `--`, since those may be an agent's command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_AFTER_DASHES] = args[args.index("--") + 1 :] if "--" in args else []
        return super().parse_args(ctx, args)


@click.command(cls=_Run)
@click.argument("words", metavar="[PROMPT] [-]", nargs=-1)
@branch_option
@agent_options
@budget_options
@ask_option
@click.option("--best-of", type=click.IntRange(1), metavar="N", help="Try N forks, keep the best.")
@click.option("--check", metavar="CMD", help="The shell line that a good attempt passes.")
@check_timeout_option
@json_option
@sandbox_options
def run(
    words: tuple[str, ...],
    name: str,
    best_of: int | None,
    check: str | None,
    check_timeout: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Have the agent work on one task.

    It continues the branch's conversation. What is piped in is added to PROMPT, or stands for it.
    With -, it is waited for however long it takes. Exits with 3 when paused or at a limit.

    With --best-of, the agent can be a command: forkback run ... PROMPT -- claude -p
    """
    from forkback.cli.agents.setup import Setup

    if (best_of is None) != (check is None):
        raise UsageError("--best-of and --check go together: --best-of 4 --check 'pytest -q'.")
    command, words = _split_command(words, options["custom"]) if best_of else ("", words)
    prompt = _prompt(words) if words or not command else None
    options["custom"] = command or options["custom"]
    setup = Setup(**options)
    from forkback.cli.views.run import apply_changes, show_run

    agent, branch = command or setup.agent(name), setup.branch(name)
    if best_of:
        limits = {
            "max_steps": setup.max_steps,
            "check_timeout": check_timeout,
            "budget": setup.budget,
        }
        show_best_of(agent, prompt, branch, as_json, n=best_of, check=check, **limits)
        if setup.applies:
            apply_changes(branch)
    elif not isinstance(agent, str):
        show_run(agent, prompt, branch, setup, as_json)


@click.command()
@click.argument("name", metavar="BRANCH")
@click.option("--approve", is_flag=True, help="Approve every call that waits.")
@click.option("--reject", is_flag=True, help="Reject every call that waits.")
@click.option(
    "--decide", metavar="JSON", help='Such as {"type": "edit", "args": {...}}, or a list.'
)
@agent_options
@budget_options
@json_option
@workspace_options
def resume(
    name: str,
    approve: bool,
    reject: bool,
    decide: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Go on after a crash, Ctrl-C, a step limit or a pause."""
    from forkback.agent.decisions import Command
    from forkback.cli.agents.setup import Setup
    from forkback.cli.views.run import show_run

    if approve + reject + (decide is not None) > 1:
        raise UsageError("Give only one of --approve, --reject and --decide.")
    decision = "approve" if approve else "reject" if reject else _parsed(decide)
    setup = Setup(**options)
    existing(setup.repo, name)
    agent = setup.agent(name, resuming=True, deciding=decision is not None)
    show_run(agent, Command(decision), setup.branch(name), setup, as_json)


def _split_command(words: tuple[str, ...], custom: str | None) -> tuple[str, tuple[str, ...]]:
    """The command that is to be the agent, if one is given, and the words of the prompt."""
    import shlex
    import shutil

    from forkback.wrap.adapters import adapter_for

    if custom and shutil.which(custom.strip().partition(" ")[0]):
        return custom, words
    after = click.get_current_context().meta[_AFTER_DASHES]
    before = words[: len(words) - len(after)]
    # A prompt can follow `--` too, and begin with a word such as "make".
    if after and shutil.which(after[0]) and (before or adapter_for(after, ".")):
        return shlex.join(after), before
    return "", words


def _parsed(decide: str | None) -> Any:
    import json

    try:
        return None if decide is None else json.loads(decide)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--decide is not valid JSON: {error}.") from None


def _prompt(words: tuple[str, ...]) -> str:
    typed = " ".join(word for word in words if word != "-")
    reads = sys.stdin and ("-" in words or _has_input(wait=not words))
    prompt = "\n\n".join(filter(str.strip, [typed, _read_standard_input() if reads else ""]))
    if not prompt:
        raise UsageError("The prompt is empty. Say what the agent should do.")
    return prompt


def _has_input(*, wait: bool) -> bool:
    """The wait is limited, as a caller may leave us a pipe that it never writes to or closes."""
    if sys.stdin.isatty():
        return False
    if wait or select.select([sys.stdin], [], [], _INPUT_WAIT)[0]:
        return True
    notify([f"Nothing was piped in within {_INPUT_WAIT} s. To wait for it, add - after PROMPT."])
    return False


def _read_standard_input() -> str:
    from forkback.backends.text import decode

    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise UsageError(
            "Standard input is over 4 MB. Save it in the workspace, and name the file."
        )
    if (document := decode(data)) is None:
        raise UsageError("Standard input is not text, so it cannot be the prompt.")
    return document.plain
