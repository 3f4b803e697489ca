"""`bisect`, `export` and `run --best-of`. Each imports its work only once it runs."""

import shlex
import signal
import sys
from typing import TYPE_CHECKING, Any, Literal

import click
from msgspec.structs import asdict

from forkback.cli.execute import callers_directory
from forkback.cli.options import directory_option, json_option, open_repo, workspace_options
from forkback.cli.terminal import STOPPED, fail, notify, one_line, print_json, safe
from forkback.cli.views.steps import Steps
from forkback.repo.repo import Branch, existing
from forkback.repo.report import count
from forkback.trace.commit import Commit

if TYPE_CHECKING:
    from forkback.agent.agent import Agent

_WIDTH = 100

check_timeout_option = click.option(
    "--check-timeout",
    type=float,
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="A check that takes longer fails.",
)


@click.command()
@click.argument("name", metavar="BRANCH")
@click.option("--good", metavar="REV", help="A step where CMD passes. By default one is sought.")
@check_timeout_option
@json_option
@workspace_options
@click.argument("command", nargs=-1, required=True, metavar="-- CMD [ARG]...")
def bisect(
    name: str, good: str | None, check_timeout: float, as_json: bool, command: tuple[str, ...]
) -> None:
    """Find the step of BRANCH that made CMD fail.

    CMD runs in throwaway forks, with the files and processes of each step that is tried.
    """
    from forkback import meta

    def show(step: Commit, passed: bool) -> None:
        notify([f"{'passes' if passed else 'fails '} at {_describe(step)}"])

    repo, line = open_repo(), shlex.join(command)
    branch = existing(repo, name)
    if here := callers_directory(branch):
        line = f"cd {shlex.quote(here)} && {line}"
    _clean_up_on_sigterm()
    found = meta.bisect(branch, line, good=good, check_timeout=check_timeout, on_probe=show)
    notify(found.notices)
    if as_json:
        probes = [{"id": step.id, "passed": passed} for step, passed in found.probes.items()]
        search = {"good": found.good.id, "record": found.record.name, "probes": probes}
        print_json(Steps(repo).as_json(found.bad) | search | {"output": found.output})
        return
    click.echo(f"The first bad step is {_describe(found.bad)}")
    click.echo(safe(found.output), nl=False)
    notify(
        [
            f"`forkback revert {name} {found.good.short_id}` goes back to just before it. "
            f"The search is recorded on {found.record.name}."
        ]
    )


@click.command()
@click.argument("rev")
@click.option(
    "--format",
    type=click.Choice(["atif", "jsonl"]),
    help="atif by default, unless FILE ends in .jsonl.",
)
@click.option("-o", "--output", default="-", metavar="FILE", help="Write there, not to stdout.")
@directory_option
def export(rev: str, format: Literal["atif", "jsonl"] | None, output: str) -> None:
    """Write the run that leads to REV, for Harbor or for a trainer.

    For the branch of a tree of rollouts, the lines cover the tree, each with its advantage.
    """
    from forkback import meta

    to = sys.stdout.buffer if output == "-" else output
    notify(meta.export(open_repo(), rev, to, format=format))
    sys.stdout.flush()


def show_best_of(
    agent: "Agent[Any] | str", prompt: str | None, branch: Branch, as_json: bool, **options: Any
) -> None:
    from pydantic_core import to_json, to_jsonable_python

    from forkback.meta import Attempt, best_of
    from forkback.meta.recording import Spent
    from forkback.trace.conversation import describe_usage

    def show(attempt: Attempt) -> None:
        notify([f"{attempt.branch}: {attempt}"])

    def plain(attempt: Attempt) -> Any:
        return to_jsonable_python(attempt, exclude={"tools"}, fallback=asdict)

    _clean_up_on_sigterm()
    notify([f"Trying it {count(options['n'], 'time')}, in forks of {branch.name}."])
    found = best_of(agent, prompt, branch=branch, on_attempt=show, **options)
    best, name = found.best, branch.name
    usage = sum((each.spent for each in found.attempts), Spent()).usage
    if as_json:
        run = {"branch": name, "head": branch.head.id, "usage": asdict(usage), "best": best.branch}
        search = {"notices": found.notices, "attempts": [*map(plain, found.attempts)]}
        print_json(plain(best) | run | search)
    elif best.output is not None:
        text = best.output if isinstance(best.output, str) else to_json(best.output).decode()
        click.echo(safe(text))
    notify(found.notices)
    if usage.input_tokens:
        notify([f"Tokens: {describe_usage(usage)}."])
    kept = f"Kept {best.branch} as {name}; `forkback undo` takes that back."
    if best.status != "done":
        fail(f"{kept} It has not finished: `forkback resume {name}` goes on.", STOPPED)
    if not best.score:
        fail(f"No attempt passed the check. {kept}\n{best.check_output}".rstrip())
    notify([f"{kept} See its changes with `forkback diff {name}`, then `forkback apply {name}`."])


def _clean_up_on_sigterm() -> None:
    """Forks outlive this process, so it must end them as it does for Ctrl-C."""
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def _describe(step: Commit) -> str:
    return f"{step.short_id} {one_line(step.event.summary(), _WIDTH)}"
