"""`run` and `resume`. The agent is imported only once one runs, so that `--help` stays quick."""

import sys
from typing import Any

import click

from forkback.cli.common import (
    branch_option,
    directory_option,
    json_option,
    named_permissions,
    open_repo,
    permission_options,
)
from forkback.cli.meta import check_timeout_option, show_best_of
from forkback.cli.opening import open_branch
from forkback.errors import UsageError

_model_option = click.option(
    "-m",
    "--model",
    metavar="MODEL",
    help="provider:model or script:FILE.json. By default the branch's last, else by your keys.",
)
_agent_option = click.option(
    "--agent", "custom", metavar="MODULE:NAME", help="An agent from create_deep_agent to use."
)
_steps_option = click.option(
    "--max-steps", type=click.IntRange(1), metavar="N", help="Stop after N model turns."
)


@click.command()
@click.argument("prompt")
@branch_option
@_model_option
@_agent_option
@click.option("--ask", multiple=True, metavar="TOOL", help="Pause for approval before this tool.")
@_steps_option
@click.option("--best-of", type=click.IntRange(1), metavar="N", help="Try N forks, keep the best.")
@click.option("--check", metavar="CMD", help="The shell line that a good attempt passes.")
@check_timeout_option
@permission_options
@json_option
@directory_option
def run(
    prompt: str,
    name: str,
    model: str | None,
    custom: str | None,
    ask: tuple[str, ...],
    max_steps: int | None,
    best_of: int | None,
    check: str | None,
    check_timeout: float,
    as_json: bool,
) -> None:
    """Have the agent work on one task, continuing the branch's conversation.

    A PROMPT of - is read from standard input. Exits with 3 when paused or at the step limit.
    """
    from forkback.agent.agent import MAX_STEPS
    from forkback.cli.agent_choice import choose_agent
    from forkback.cli.agent_view import show_run
    from forkback.defaults import load_defaults

    if (best_of is None) != (check is None):
        raise UsageError("--best-of and --check go together: --best-of 4 --check 'pytest -q'.")
    if prompt == "-":
        prompt = _read_standard_input()
    if not prompt.strip():
        raise UsageError("The prompt is empty. Say what the agent should do.")
    repo = open_repo()
    agent = choose_agent(repo, name, model, custom, load_defaults(repo.workspace), ask=ask)
    branch = open_branch(repo, name, named_permissions())
    if best_of:
        limits = {"max_steps": max_steps or MAX_STEPS, "check_timeout": check_timeout}
        show_best_of(agent, prompt, branch, as_json, n=best_of, check=check, **limits)
    else:
        show_run(agent, prompt, branch, max_steps, as_json, custom)


@click.command()
@click.argument("name", metavar="BRANCH")
@click.option("--approve", is_flag=True, help="Approve every call that waits.")
@click.option("--reject", is_flag=True, help="Reject every call that waits.")
@click.option(
    "--decide", metavar="JSON", help='Such as {"type": "edit", "args": {...}}, or a list.'
)
@_model_option
@_agent_option
@_steps_option
@json_option
@directory_option
def resume(
    name: str,
    approve: bool,
    reject: bool,
    decide: str | None,
    model: str | None,
    custom: str | None,
    max_steps: int | None,
    as_json: bool,
) -> None:
    """Go on after a crash, Ctrl-C, a step limit or a pause for approval."""
    from forkback.agent.decisions import Command
    from forkback.cli.agent_choice import choose_agent
    from forkback.cli.agent_view import show_run
    from forkback.defaults import load_defaults

    if approve + reject + (decide is not None) > 1:
        raise UsageError("Give only one of --approve, --reject and --decide.")
    decision = "approve" if approve else "reject" if reject else _parsed(decide)
    repo = open_repo()
    repo._existing(name)
    agent = choose_agent(
        repo,
        name,
        model,
        custom,
        load_defaults(repo.workspace),
        resuming=True,
        deciding=decision is not None,
    )
    show_run(agent, Command(decision), open_branch(repo, name), max_steps, as_json, custom)


def _parsed(decide: str | None) -> Any:
    import json

    try:
        return None if decide is None else json.loads(decide)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--decide is not valid JSON: {error}.") from None


def _read_standard_input() -> str:
    from forkback.backends.text import decode

    document = decode(sys.stdin.buffer.read())
    if document is None:
        raise UsageError("Standard input is not text, so it cannot be the prompt.")
    return document.plain
