"""Showing an agent's run as it happens."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import takewhile

from rich.console import Group, RenderableType
from rich.text import Text

from forkback.agent.stream import Chunk
from forkback.cli.chat.changes import changes_of
from forkback.cli.chat.drawing import excerpt, indented, styled
from forkback.cli.chat.markdown import markdown, split_finished
from forkback.cli.chat.output import LiveOutput
from forkback.cli.chat.screen import Screen
from forkback.cli.chat.steps import Todos, picture_of, todo_list
from forkback.cli.terminal import one_line
from forkback.repo.repo import Branch, core_of
from forkback.repo.report import count
from forkback.repo.steps import remarks
from forkback.threads import in_thread
from forkback.trace.commit import Commit
from forkback.trace.conversation import (
    Compacted,
    ModelSaid,
    SubagentActed,
    ToolOutcome,
    UserSaid,
    describe_call,
)
from forkback.trace.events import Merged

_COLOURS = ("magenta", "blue", "cyan", "yellow")
_WIDTH = 100
_STEPS_LISTED = 12
_UNFINISHED_LINES = 15
_LONGEST_LIVE = 4000
"""A longer block is shown plain until it ends, as it is drawn again for every frame."""


@dataclass
class _Subagent:
    name: str
    colour: str
    branch: str
    steps: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    doing: str = "thinking"


class RunView:
    """A subagent has a line of its own while it works, and its steps are printed together."""

    def __init__(
        self,
        screen: Screen,
        branch: Branch,
        todos: Todos,
        on_step: Callable[[Commit, bool], Awaitable[None]],
    ) -> None:
        self._screen = screen
        self._branch = branch
        self._todos = todos
        self._on_step = on_step
        self._start = branch.head.id
        self._words = ""
        self._streamed = False
        self._calls: dict[str, str] = {}
        self._subagents: dict[str, _Subagent] = {}
        self._started = 0
        self._after_call = False
        self._commands: dict[str, str] = {}
        """The shell line of each call that has one. A subagent's is under the call of its task."""
        self.output = LiveOutput()

    async def show(self, chunk: Chunk) -> None:
        data, namespace = chunk["data"], chunk["ns"]
        call_id = namespace[0].removeprefix("tools:") if namespace else None
        if chunk["type"] == "tool_calls" and isinstance(data["args"], dict):
            self._commands[call_id or data["id"]] = str(data["args"].get("command"))
        match chunk["type"]:
            case "messages" if not call_id:
                self._stream(data[0].text)
            case "tool_calls" if call_id:
                self._subagents[call_id].doing = describe_call(data["name"], data["args"])
            case "tool_calls":
                self._calls[data["id"]] = describe_call(data["name"], data["args"])
            case "custom":
                self._screen.show(indented(excerpt(str(data), 6)))
            case "updates":
                (update,) = data.values()
                await self._on_step(update["commit"], not call_id)
                if call_id:
                    self._subagent_step(call_id, update["agent"], update["commit"])
                else:
                    self._todos = update.get("todos", self._todos)
                    await self._step(update["commit"])

    @property
    def between_steps(self) -> bool:
        """Whether the last call has just ended, so that the model is about to be asked."""
        return self._after_call and not self._calls

    def close(self) -> None:
        """Print what a pause, a failure or Esc left unfinished."""
        self._print(self._words)
        for call_id, label in self._calls.items():
            if printed := self.output.take(self._commands.get(call_id, "")):
                heading = styled(f"○ {one_line(label, _WIDTH)}")
                self._screen.show("", heading, indented(excerpt(printed, _UNFINISHED_LINES)))
        for subagent in self._subagents.values():
            self._screen.show("", self._report(subagent))

    def picture(self) -> RenderableType:
        parts: list[RenderableType] = [""]
        if len(self._words) > _LONGEST_LIVE:
            parts += [styled(self._words[-_LONGEST_LIVE:]), ""]
        elif self._words.strip():
            parts += [markdown(self._words), ""]
        for call_id, label in self._calls.items():
            parts.append(styled(f"○ {one_line(label, _WIDTH)}", "dim"))
            if each := self._subagents.get(call_id):
                steps = count(len(each.steps), "step")
                parts.append(indented(_labelled(each, f"{steps} · {one_line(each.doing, 60)}")))
            parts.append(indented(self.output.picture(self._commands.get(call_id, ""))))
        if any(each["status"] != "completed" for each in self._todos):
            parts.append(todo_list(self._todos))
        return Group(*parts)

    def _stream(self, text: str) -> None:
        self._words += text
        self._streamed = True
        if "\n" in text:
            finished, self._words = split_finished(self._words)
            self._print(finished)

    def _print(self, words: str) -> None:
        if words.strip():
            self._screen.show("", markdown(words))

    async def _step(self, commit: Commit) -> None:
        event, repo = commit.event, self._branch.repo
        self._after_call = isinstance(event, ToolOutcome)
        if isinstance(event, ModelSaid):
            self._print(self._words if self._streamed else event.message.text)
            self._words, self._streamed = "", False
            self._screen.warn(event.notices)
        elif isinstance(event, ToolOutcome | UserSaid | Compacted):
            call_id = event.message.call_id if isinstance(event, ToolOutcome) else ""
            line = self._commands.pop(call_id, "")
            printed = "" if call_id in self._subagents else self.output.take(line)
            pictures = [await in_thread(picture_of, repo, commit, printed)]
            if isinstance(event, ToolOutcome):
                self._calls.pop(event.message.call_id, None)
                if subagent := self._subagents.pop(event.message.call_id, None):
                    pictures.append(await in_thread(self._report, subagent))
            self._screen.show(*pictures)

    def _subagent_step(self, call_id: str, name: str, commit: Commit) -> None:
        if call_id not in self._subagents:
            self._started += 1
            colour = _COLOURS[self._started % len(_COLOURS)]
            branch = core_of(self._branch).history.written_on(commit)
            self._subagents[call_id] = _Subagent(f"{name} {self._started}", colour, branch)
            self._calls.setdefault(call_id, "task")
        subagent = self._subagents[call_id]
        if isinstance(commit.event, ModelSaid | ToolOutcome):
            subagent.remarks += remarks(commit)
        if isinstance(commit.event, ToolOutcome):
            subagent.steps.append(one_line(commit.event.summary(), _WIDTH))
            subagent.doing = "thinking"
            self.output.take(self._commands.pop(call_id, ""))

    def _report(self, subagent: _Subagent) -> RenderableType:
        """Its changes are read from the parent's branch, as its own also holds other subagents'."""
        repo = self._branch.repo
        since = takewhile(
            lambda c: c.id != self._start, core_of(repo).history.ancestry(self._branch.head)
        )
        own = [commit for commit in since if _made_by(commit) == subagent.branch]
        lines = [_labelled(subagent, step) for step in subagent.steps[-_STEPS_LISTED:]]
        if (earlier := len(subagent.steps) - _STEPS_LISTED) > 0:
            lines.insert(0, _labelled(subagent, f"… {count(earlier, 'step')}"))
        lines += (styled(remark, "yellow") for remark in dict.fromkeys(subagent.remarks))
        return indented(Group(*lines, *(p for each in own[::-1] for p in changes_of(repo, each))))


def _labelled(subagent: _Subagent, text: str) -> Text:
    return Text.assemble((f"[{subagent.name}] ", subagent.colour), text)


def _made_by(commit: Commit) -> str | None:
    match commit.event:
        case SubagentActed(branch=name) | Merged(source=name):
            return name
    return None
