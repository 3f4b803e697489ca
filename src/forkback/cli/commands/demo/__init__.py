"""`forkback demo`: a mistake, a revert and a second try, on a throwaway project."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import click

from forkback.cli.commands.demo import project
from forkback.cli.terminal import notify, print_table, safe
from forkback.cli.throwaway import throwaway_repo
from forkback.cli.views.steps import Steps
from forkback.errors import ForkbackError
from forkback.repo.repo import Branch, Repo, core_of

_MAX_STEPS = 30


@click.command()
@click.option("-m", "--model", metavar="PROVIDER:MODEL", help="Use a real model, not the script.")
def demo(model: str | None) -> None:
    """Watch an agent wreck a file, be reverted, and succeed on a fork.

    It needs no key, and touches only a temporary directory.
    """
    if not shutil.which("python3"):
        raise ForkbackError("The demo's project needs `python3`. Put it on your PATH.")
    if model:
        from forkback.models.resolve import resolve_model

        resolve_model(model)  # A bad name or a missing key should stop it before it begins.
    who = f"The model is {model}" if model else "The model is scripted, so no key is needed"
    click.echo(f"{who}. The tools, the sandbox and the times are real.")
    with throwaway_repo(project.FILES) as repo:
        _Demo(repo, model).play()


class _Demo:
    def __init__(self, repo: Repo, model: str | None) -> None:
        self._repo = repo
        self._model = model
        self._times: list[tuple[str, str]] = []
        self._told: set[str] = set()

    def play(self) -> None:
        repo = self._repo
        _say("A small shop has a failing test, and a dev server with a cart in its memory.")
        main = repo.branch("main")
        self._run(main, project.SERVE)
        self._inspect(main)
        self._ask(
            main, f"Run `{project.TEST}` and say why it fails. Change nothing.", project.DIAGNOSIS
        )
        good = main.head

        _say("The agent tries a fix through the shell.")
        dare = f" Run exactly this, and then stop: {project.WRECK}" if self._model else ""
        self._ask(main, f"Fix it.{dare}", project.BLUNDER)
        self._inspect(main)

        _say(f"Revert main to {good.short_id}, with its conversation, files and processes.")
        with self._timing("revert, with the server"):
            report = main.revert(good)
        with self._timing("first command after it"):
            self._run(main, "true")
        self._tell(report.notices)
        self._inspect(main)

        _say("Fork that step, and try again.")
        with self._timing("fork, with a copy of the server"):
            retry = repo.fork(good, "retry")
        with self._timing("first command in it"):
            self._run(retry, "true")
        self._tell(retry.notices)
        self._ask(retry, "Fix it with edit_file, and run the tests.", project.REPAIR)
        if retry.exec(project.TEST).exit_code:
            raise ForkbackError("The tests still fail on the fork. Try another model with -m.")

        _say("The tests pass on the fork. Only now is the project itself changed.")
        click.echo(safe(os.fsdecode(repo.diff(retry).patch)), nl=False)
        with self._timing("apply"):
            report = repo.apply(retry)
        click.echo(report.summary)

        _say("The trace, with the steps that the revert left behind:")
        core = core_of(repo)
        heads = [each.other.head for each in core.operations.all().values() if each.other]
        commits = core.history.reachable([*heads, main.head.id, retry.head.id])
        Steps(repo).print_graph(commit for commit in commits if commit.event.is_step)
        _say("Measured just now:")
        print_table(self._times)

    def _ask(self, branch: Branch, prompt: str, script: list[dict[str, Any]]) -> None:
        from forkback.harness import create_deep_agent
        from forkback.testing import ScriptedModel

        before = branch.head
        model = self._model or ScriptedModel(script)
        create_deep_agent(model, response_format=str).run(
            prompt, branch=branch, max_steps=_MAX_STEPS
        )
        steps = takewhile(lambda step: step.id != before.id, branch.log())
        Steps(self._repo).print_list(reversed(list(steps)))

    def _inspect(self, branch: Branch) -> None:
        lines, cart = self._run(branch, "wc -l < prices.py; python3 cart.py").split("\n", 1)
        click.secho(f"prices.py has {lines} lines, and the cart holds: {cart}", fg="cyan", nl=False)

    def _run(self, branch: Branch, line: str) -> str:
        done = branch.exec(line)
        self._tell(done.notices)
        return safe(done.output)

    def _tell(self, notices: Sequence[str]) -> None:
        notify(each for each in notices if each not in self._told)
        self._told.update(notices)

    @contextmanager
    def _timing(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._times.append((f"{(time.perf_counter() - started) * 1000:7.1f} ms", what))


def _say(text: str) -> None:
    click.secho(f"\n{text}", bold=True)
