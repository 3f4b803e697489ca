"""Showing a run as it happens: the answer on stdout, and the progress on stderr."""

import json
import sys
from contextlib import closing
from typing import Any

import click
from msgspec.structs import asdict
from pydantic_core import to_jsonable_python

from forkback.agent.agent import Agent, Prompt, Result
from forkback.agent.stream import Chunk
from forkback.cli.agents.setup import Setup
from forkback.cli.terminal import (
    INTERRUPTED,
    STOPPED,
    TODO_MARKS,
    fail,
    notify,
    one_line,
    print_json,
    safe,
)
from forkback.cli.views.warnings import warnings_shown_by
from forkback.meta.budget import BudgetError
from forkback.models.protocol import ModelError
from forkback.repo.repo import Branch
from forkback.trace.commit import Commit
from forkback.trace.conversation import (
    Compacted,
    ModelSaid,
    ToolOutcome,
    describe_call,
    describe_usage,
)

_WIDTH = 120
_COLOURS = ("cyan", "magenta", "blue", "green", "yellow")


def show_run(
    agent: Agent[Any], prompt: Prompt, branch: Branch, setup: Setup, as_json: bool
) -> None:
    view = _View(streams=sys.stdout.isatty() and not as_json)
    resume = f"forkback resume {branch.name}" + (f" --agent {setup.custom}" if setup.custom else "")
    if setup.budget:
        agent = agent.with_middleware(setup.budget)
    chunks = agent.stream(prompt, branch=branch, max_steps=setup.max_steps, subgraphs=True)
    try:
        with warnings_shown_by(lambda text: notify([text])), closing(chunks), closing(view):
            for chunk in chunks:
                view.show(chunk)
    except KeyboardInterrupt:
        fail(f"Interrupted. Every finished step is saved: `{resume}` goes on.", INTERRUPTED)
    except BudgetError as error:
        fail(f"{error}\nEvery finished step is saved: `{resume}` goes on.", STOPPED)
    except ModelError as error:
        fail(f"{error}\nEvery finished step is saved: `{resume}` tries again.")
    result: Result[Any] = chunk["data"]
    if as_json:
        print_json(_as_json(result))
    elif result.output is not None and not (isinstance(result.output, str) and view.spoke):
        click.echo(safe(_as_text(result.output)))
    notify(_closing_words(result, resume))
    if result.status != "done":
        sys.exit(STOPPED)
    if setup.applies:
        apply_changes(branch)
    else:
        name = branch.name
        notify(
            [f"Done. See any changes with `forkback diff {name}`, then `forkback apply {name}`."]
        )


def apply_changes(branch: Branch) -> None:
    report = branch.repo.apply(branch)
    notify([report.summary, *report.notices])


class _View:
    """A subagent's lines are whole, and each bears its label, so that parallel ones stay apart."""

    def __init__(self, *, streams: bool) -> None:
        self.spoke = False
        self._streams = streams
        self._mid_line = False
        self._labels: dict[tuple[str, ...], str] = {(): ""}

    def show(self, chunk: Chunk) -> None:
        data, namespace = chunk["data"], chunk["ns"]
        match chunk["type"]:
            case "messages" if self._streams and not namespace and data[0].text:
                click.echo(safe(data[0].text), nl=False)
                self.spoke, self._mid_line = True, not data[0].text.endswith("\n")
            case "tool_calls":
                self._line(namespace, f"> {describe_call(data['name'], data['args'])}")
            case "custom":
                self._line(namespace, f"  {data}")
            case "updates":
                (update,) = data.values()
                self._name(namespace, update["agent"])
                self._step(namespace, update["commit"])

    def close(self) -> None:
        if self._mid_line:
            click.echo()
            self._mid_line = False

    def _name(self, namespace: tuple[str, ...], agent: str) -> None:
        if namespace not in self._labels:
            number = len(self._labels)
            colour = _COLOURS[number % len(_COLOURS)]
            self._labels[namespace] = click.style(f"  [{agent} {number}] ", fg=colour)

    def _step(self, namespace: tuple[str, ...], commit: Commit) -> None:
        event = commit.event
        self.close()
        if isinstance(event, ToolOutcome):
            verdict = event.message.text.rpartition("\n")[2] if event.message.is_error else "done"
            self._line(namespace, f"  {commit.short_id} {event.message.name}: {verdict}")
            plan = dict(event.updates) if event.message.name == "write_todos" else {}
            for todo in plan.get("todos", ()):
                self._line(namespace, f"  {TODO_MARKS[todo['status']]} {todo['content']}")
        elif isinstance(event, Compacted) or (namespace and commit.type == "model"):
            self._line(namespace, f"  {commit.short_id} {event.summary()}")
        elif isinstance(event, ModelSaid) and not self._streams:
            said = event.message
            if said.tool_calls and said.text.strip():  # Piped stdout gets only the answer.
                click.echo(safe(said.text.strip()), err=True)
        notify(getattr(event, "notices", ()))

    def _line(self, namespace: tuple[str, ...], text: str) -> None:
        self.close()
        indent = " " * (len(text) - len(text.lstrip(" ")))
        click.echo(f"{self._labels.get(namespace, '')}{indent}{one_line(text, _WIDTH)}", err=True)


def _closing_words(result: Result[Any], resume: str) -> list[str]:
    lines = [f"Tokens: {describe_usage(result.usage)}."] if result.usage.input_tokens else []
    for each in result.interrupts:
        who = f" for {each.subagent}" if each.subagent else ""
        call = f"{each.name} {_as_text(each.args)} {each.description}".rstrip()
        lines.append(f"Waiting{who} ({each.id}): {call}")
    if result.status == "paused":
        lines.append(f"Paused. Go on with `{resume}` and --approve, --reject or --decide.")
    elif result.status == "limit":
        lines.append(f"Stopped at the step limit. `{resume}` goes on.")
    return lines


def _as_text(value: object) -> str:
    return (
        value
        if isinstance(value, str)
        else json.dumps(to_jsonable_python(value), ensure_ascii=False)
    )


def _as_json(result: Result[Any]) -> dict[str, object]:
    return {
        "status": result.status,
        "output": to_jsonable_python(result.output),
        "branch": result.branch.name,
        "head": result.branch.head.id,
        "usage": asdict(result.usage),
        "interrupts": [asdict(each) for each in result.interrupts],
    }
