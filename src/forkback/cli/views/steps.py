"""How steps are shown, as text and as JSON."""

import os
import sys
import time
from collections.abc import Iterable
from textwrap import indent

import click

from forkback.cli.terminal import one_line, safe, safe_in_colour
from forkback.cli.views.graph import draw
from forkback.repo.repo import Repo, core_of
from forkback.repo.steps import parent_steps, processes_at, remarks, step_at, warning
from forkback.trace.commit import Commit

_PIPED_WIDTH = 200
_NARROWEST = 40


class Steps:
    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self._names: dict[str, list[str]] = {}
        core = core_of(repo)
        for name, tip in core.history.tips().items():
            self._names.setdefault(step_at(core, tip.head), []).append(name)

    def as_json(self, commit: Commit) -> dict[str, object]:
        return {
            "id": commit.id,
            "type": commit.type,
            "summary": commit.event.summary(),
            "time": commit.time,
            "parents": parent_steps(core_of(self._repo), commit),
            "branches": self._names.get(commit.id, []),
            "processes": processes_at(core_of(self._repo), commit),
            "event": commit.event,
        }

    def print_list(self, steps: Iterable[Commit]) -> None:
        for step in steps:
            click.echo(self._line(step, 0))

    def print_graph(self, steps: Iterable[Commit]) -> None:
        for lanes, step in draw(
            (step.id, parent_steps(core_of(self._repo), step), step) for step in steps
        ):
            click.echo(f"{lanes} {self._line(step, len(lanes) + 1)}" if step else lanes)

    def print_in_full(self, commit: Commit) -> None:
        event = commit.event
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(commit.time))
        click.echo(f"{self._heading(commit)} {click.style(when, dim=True)}")
        click.echo(safe(event.summary()))
        if details := event.details():
            click.echo(indent(_details(details).removesuffix("\n"), "    "))
        for process in processes_at(core_of(self._repo), commit):
            click.echo(f"  running  {safe(process['command'])}")
            if process["restarted"]:
                click.echo(f"           restarted, as {safe(process['restarted'])}")
            if process["memory_lost"]:
                click.echo(f"           a fork would restart it, as {safe(process['memory_lost'])}")
        for remark in remarks(commit):
            click.secho(f"  ! {safe(remark)}", fg="magenta")

    def _line(self, step: Commit, used: int) -> str:
        heading = self._heading(step) + self._process_mark(step) + _remark_mark(step)
        columns = os.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH
        room = max(columns - used - len(click.unstyle(heading)) - 1, _NARROWEST)
        return f"{heading} {one_line(step.event.summary(), room)}"

    def _process_mark(self, step: Commit) -> str:
        if not (processes := processes_at(core_of(self._repo), step)):
            return ""
        mark = f"{len(processes)} running"
        if any(each["restarted"] for each in processes):
            mark += ", restarted"
        elif any(each["memory_lost"] for each in processes):
            mark += ", would restart"
        return click.style(f" [{mark}]", fg="cyan")

    def _heading(self, commit: Commit) -> str:
        heading = click.style(commit.short_id, fg="yellow")
        if names := self._names.get(commit.id):
            heading += click.style(f" ({', '.join(names)})", fg="green", bold=True)
        return heading


def _remark_mark(step: Commit) -> str:
    return click.style(f" [{word}]", fg="magenta") if (word := warning(step)) else ""


def _details(text: str) -> str:
    """A colour that is left on is turned off. click drops them all for a pipe or for NO_COLOR."""
    shown = safe_in_colour(text)
    return shown.removesuffix("\n") + click.style("") if "\x1b" in shown else shown
