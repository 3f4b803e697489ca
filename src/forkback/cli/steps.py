"""How steps are shown, as text and as JSON."""

import os
import sys
import time
from collections.abc import Iterable
from textwrap import indent

import click

from forkback.cli.graph import draw
from forkback.cli.terminal import one_line, safe
from forkback.repo.repo import Repo
from forkback.snapshot.images import Images
from forkback.snapshot.objects import DamagedError
from forkback.trace.commit import Commit
from forkback.trace.events import Outcome

_PIPED_WIDTH = 200
_NARROWEST = 40


class Steps:
    def __init__(self, repo: Repo) -> None:
        self._history = repo._history
        self._store = repo._store
        self._images = Images(repo._store)
        self._names: dict[str, list[str]] = {}
        for name, tip in self._history.tips().items():
            self._names.setdefault(self._step_at(tip.head), []).append(name)

    def as_json(self, commit: Commit) -> dict[str, object]:
        return {
            "id": commit.id,
            "type": commit.type,
            "summary": commit.event.summary(),
            "time": commit.time,
            "parents": self._parents(commit),
            "branches": self._names.get(commit.id, []),
            "processes": self._processes(commit),
            "event": commit.event,
        }

    def print_list(self, steps: Iterable[Commit]) -> None:
        for step in steps:
            click.echo(self._line(step, 0))

    def print_graph(self, steps: Iterable[Commit]) -> None:
        for lanes, step in draw((step.id, self._parents(step), step) for step in steps):
            click.echo(f"{lanes} {self._line(step, len(lanes) + 1)}" if step else lanes)

    def print_in_full(self, commit: Commit) -> None:
        event = commit.event
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(commit.time))
        click.echo(f"{self._heading(commit)} {click.style(when, dim=True)}")
        click.echo(safe(event.summary()))
        if details := event.details():
            click.echo(indent(safe(details).removesuffix("\n"), "    "))
        for process in self._processes(commit):
            click.echo(f"  running  {one_line(process['command'], _PIPED_WIDTH)}")
            if process["restarted"]:
                click.echo(f"           restarted, as {safe(process['restarted'])}")
            if process["memory_lost"]:
                click.echo(f"           a fork would restart it, as {safe(process['memory_lost'])}")
        for remark in _remarks(commit):
            click.secho(f"  ! {safe(remark)}", fg="magenta")

    def _line(self, step: Commit, used: int) -> str:
        heading = self._heading(step) + self._process_mark(step) + _remark_mark(step)
        columns = os.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH
        room = max(columns - used - len(click.unstyle(heading)) - 1, _NARROWEST)
        return f"{heading} {one_line(step.event.summary(), room)}"

    def _process_mark(self, step: Commit) -> str:
        if not (processes := self._processes(step)):
            return ""
        mark = f"{len(processes)} running"
        if any(each["restarted"] for each in processes):
            mark += ", restarted"
        elif any(each["memory_lost"] for each in processes):
            mark += ", would restart"
        return click.style(f" [{mark}]", fg="cyan")

    def _processes(self, commit: Commit) -> list[dict[str, str]]:
        try:
            snapshot = self._store.snapshot(commit.snapshot)
        except DamagedError:
            return []  # The log must still lead to a sound step.
        lost = (self._images.why_lost(snapshot.image) if snapshot.image else None) or ""
        return [
            {"command": each.command, "restarted": each.restarted, "memory_lost": lost}
            for each in snapshot.processes
        ]

    def _heading(self, commit: Commit) -> str:
        heading = click.style(commit.short_id, fg="yellow")
        if names := self._names.get(commit.id):
            heading += click.style(f" ({', '.join(names)})", fg="green", bold=True)
        return heading

    def _parents(self, commit: Commit) -> list[str]:
        return [self._step_at(parent) for parent in commit.parents]

    def _step_at(self, commit_id: str) -> str:
        return next(self._history.steps(self._history.commit(commit_id))).id


def _remark_mark(step: Commit) -> str:
    if not _remarks(step):
        return ""
    irreversible = isinstance(step.event, Outcome) and step.event.effect == "irreversible"
    return click.style(" [irreversible]" if irreversible else " [notice]", fg="magenta")


def _remarks(commit: Commit) -> list[str]:
    """What could not be captured, and what cannot be taken back."""
    event = commit.event
    if not isinstance(event, Outcome):
        return []
    if event.connections:
        return [*event.notices, f"Irreversible: it connected to {', '.join(event.connections)}."]
    return [*event.notices, *["Irreversible."] * (event.effect == "irreversible")]
