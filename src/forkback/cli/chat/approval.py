"""Asking the person about the calls that wait for approval."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType

from forkback.cli.chat.drawing import indented, styled
from forkback.cli.chat.screen import Screen
from forkback.trace.conversation import Interrupt

Decision = dict[str, Any]
_CHOICES = (
    ("approve", "yes, run it"),
    ("edit", "edit its arguments first"),
    ("reject", "no, and say why"),
    ("approve", "always run this tool in this chat"),
)
_CHANGES = {"old_string": ("-", "red"), "new_string": ("+", "green"), "content": ("+", "green")}


class Approvals:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._always: set[str] = set()

    async def decide(self, calls: Sequence[Interrupt]) -> list[Decision] | None:
        """Give a decision for each call, or None if the person put it off."""
        decisions = []
        for call in calls:
            if call.name in self._always and "approve" in call.allowed_decisions:
                decisions.append({"type": "approve"})
                continue
            self._screen.show("", *_described(call))
            if not (decision := await self._decide(call)):
                return None
            decisions.append(decision)
        return decisions

    async def _decide(self, call: Interrupt) -> Decision | None:
        choices = [each for each in _CHOICES if each[0] in call.allowed_decisions]
        labels = [label for _, label in choices]
        question = f"Run {call.name}? Type a first letter or use the arrows, then Enter."
        while (index := await self._screen.choose(question, labels, preselect=False)) is not None:
            kind, label = choices[index]
            if kind == "approve":
                if label.startswith("always"):
                    self._always.add(call.name)
                return {"type": kind}
            if kind == "edit":
                if (args := await self._edited(call)) is not None:
                    return {"type": kind, "args": args}
            elif (why := await self._screen.ask("Tell the agent why, if you like.")) is not None:
                return {"type": kind, "message": why}
        return None

    async def _edited(self, call: Interrupt) -> dict[str, Any] | None:
        text: str | None = json.dumps(call.args, indent=2, ensure_ascii=False, default=repr)
        question = "Edit the arguments. Enter runs the call, and Ctrl-G opens your editor."
        while (text := await self._screen.ask(question, text or "")) is not None:
            try:
                if isinstance(args := json.loads(text), dict):
                    return args
                question = "The arguments must be one JSON object, in braces."
            except (ValueError, RecursionError) as error:
                question = f"That is not valid JSON: {error}."
        return None


def _described(call: Interrupt) -> Iterator[RenderableType]:
    """Nothing is cut short, as the person must see all that they approve."""
    who = f"The subagent {call.subagent}" if call.subagent else "The agent"
    yield styled(f"{who} asks to run {call.name}. {call.description}".strip(), "bold yellow")
    lines = []
    for name, value in call.args.items():
        if name in _CHANGES and isinstance(value, str) and call.name.endswith("_file"):
            sign, style = _CHANGES[name]
            lines += [styled(f"{sign}{line}", style) for line in value.split("\n")]
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=repr)
            lines.append(styled(f"{name}: {text}"))
    yield indented(Group(*lines))
