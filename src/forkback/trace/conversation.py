"""The events that an agent writes."""

import re
from typing import Any, ClassVar, Literal

from forkback.trace.events import Event, Intent, Noticed, Outcome, Record
from forkback.trace.messages import (
    AssistantMessage,
    Message,
    Tokens,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)

Verdict = Literal["approve", "edit", "reject"]
SUBAGENTS = "_subagents"
"""The key of the state that holds the `task` calls which are under way."""


def describe_call(name: str, args: dict[str, Any] | str) -> str:
    """A call in brief: its name and its first argument."""
    first = next(iter(args.values()), "") if isinstance(args, dict) else args
    return f"{name} {first if isinstance(first, str) else json_text(first)}".rstrip()


def spelled_out(message: Message) -> str:
    """Its text, and then a line for each of its calls."""
    calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
    lines = [message.text, *(f"{call.name} {json_text(call.args)}" for call in calls)]
    return "\n".join(filter(None, lines))


def describe_usage(usage: Usage) -> str:
    cost = "" if usage.cost is None else f", ${usage.cost:.4f}"
    return (
        f"{usage.input_tokens:,} in, {usage.cached_tokens:,} cached, "
        f"{usage.output_tokens:,} out{cost}"
    )


def json_text(value: object) -> str:
    import json  # It is slow to import, and `exec` has no need of it.

    return json.dumps(value, ensure_ascii=False, default=repr)


class Interrupt(Record, frozen=True):
    """A tool call that waits for a person's decision."""

    id: str
    name: str
    args: dict[str, Any]
    allowed_decisions: tuple[Verdict, ...]
    description: str = ""
    subagent: str | None = None
    """The name of the subagent that made the call, if one did."""


class Decision(Record, frozen=True):
    type: Verdict
    args: dict[str, Any] | None = None
    """The arguments to run with, for an edit."""
    message: str = ""
    """What the model is told, for a rejection."""


class Recipe(Record, frozen=True):
    """How to make an agent again in another process."""

    arguments: dict[str, Any] = {}  # noqa: RUF012
    """The arguments of `create_deep_agent` that are plain data."""
    complete: bool = False
    """False if it was also given Python objects, such as tools."""


class Configured(Event, frozen=True, kw_only=True, tag="configure"):
    """The agent that works here from now on. Written only when it differs from the last."""

    is_step: ClassVar[bool] = False

    model: str
    instructions: str
    guidance: dict[str, str]
    """What each middleware adds to the prompt, under its name."""
    tools: bytes
    """A digest of the tool schemas."""
    recipe: Recipe = Recipe()
    schemas: str = ""
    """The tool schemas themselves, as JSON."""


class UserSaid(Event, frozen=True, kw_only=True, tag="user"):
    message: UserMessage
    by: str = "user"
    """Who posted it to the inbox. The model is told so, unless it was the user."""

    def summary(self) -> str:
        return f"{self.by}: {self.message.text}"

    def details(self) -> str:
        text = self.message.text
        return text if "\n" in text or len(text) > 60 else ""


class HistoryGiven(Event, frozen=True, kw_only=True, tag="history"):
    """Messages that the caller brought along. No model was asked, and no call of theirs ran."""

    messages: tuple[Message, ...]

    def summary(self) -> str:
        return f"history of {len(self.messages)} message{'s' * (len(self.messages) != 1)}"

    def details(self) -> str:
        return "\n".join(f"{each.role}: {each.text}" for each in self.messages)


class Sent(Record, frozen=True):
    """How middleware made a model turn differ from its conversation. None means no change."""

    system: str | None = None
    messages: tuple[tuple[int, int] | Message, ...] | None = None
    """A pair of numbers stands for that slice of the conversation."""
    tools: str | None = None
    answer: AssistantMessage | None = None
    asked: bool = True
    """False if middleware replied without a request to the model."""


class ModelSaid(Noticed, frozen=True, kw_only=True, tag="model"):
    message: AssistantMessage
    sent: Sent | None = None
    delivery: bytes = b""
    tokens: Tokens | None = None
    shared_ids: tuple[int, int] | None = None
    """How many of the last prompt's ids come before those in `tokens`, and their checksum."""
    follow_up: str | None = None
    """What the model is told next, if this reply was empty or cut off and so is no answer."""
    discarded: Usage = Usage()
    """What was spent since the last turn on replies that could not be used."""

    @property
    def usage(self) -> Usage:
        return self.message.usage + self.discarded

    def summary(self) -> str:
        message = self.message
        gist = message.text.strip() or "calls " + ", ".join(c.name for c in message.tool_calls)
        # The figures come first, as a long line is cut at its end.
        figures = f" ({describe_usage(self.usage)})" if self.usage.input_tokens else ""
        return f"model{figures}{' (truncated)' if message.truncated else ''}: {gist}"

    def details(self) -> str:
        return spelled_out(self.message)


class RepliesDiscarded(Noticed, frozen=True, kw_only=True, tag="discarded"):
    """A run ended after replies that could not be used, with no later turn to record their cost."""

    usage: Usage = Usage()

    def summary(self) -> str:
        return f"no usable reply from the model ({describe_usage(self.usage)})"


class ToolIntent(Intent, frozen=True, kw_only=True, tag="tool_intent"):
    call_id: str
    name: str
    args: dict[str, Any] | None = None
    """The arguments are recorded only if they differ from those that the model gave."""
    repeatable: bool = False
    """Whether it is safe to run again after a crash."""

    def summary(self) -> str:
        return f"call {self.name}"


class StateChange(Outcome, frozen=True, kw_only=True):
    """An outcome that may also change the agent's state."""

    updates: tuple[tuple[str, Any], ...] = ()
    """Keys with values, each to be merged into the state by its reducer."""
    files: dict[str, bytes | None] = {}  # noqa: RUF012
    """Changes to the files that are kept in the trace. None is a deletion."""
    notes: tuple[str, ...] = ()
    """Asides for the model. The field keeps its stored name, and no note is made of them."""
    answer: str | None = None
    """The agent's final answer, which ends the run."""


class ToolOutcome(StateChange, frozen=True, kw_only=True, tag="tool"):
    message: ToolMessage
    label: str
    """The tool's name, with the whole of its first argument."""
    abridged_args: dict[str, Any] | str | None = None
    """What later requests show in place of the call's arguments."""

    def summary(self) -> str:
        # The first release cut labels at 200 characters, but a command is whole in its action.
        commands = (f"{self.message.name} {action.line}" for action in self.actions)
        whole = next((each for each in commands if each[:200] == self.label), self.label)
        return whole + ("  (error)" if self.message.is_error else "")

    def details(self) -> str:
        return self.message.text


class Updated(StateChange, frozen=True, kw_only=True, tag="update"):
    """What middleware did outside a tool's outcome."""

    is_step: ClassVar[bool] = False

    def summary(self) -> str:
        return "changes by middleware"


class Paused(Event, frozen=True, kw_only=True, tag="pause"):
    call_id: str
    interrupts: tuple[Interrupt, ...]

    def summary(self) -> str:
        return "waits for approval: " + "; ".join(
            describe_call(each.name, each.args) for each in self.interrupts
        )

    def details(self) -> str:
        return "\n".join(
            f"{each.id} {each.name} {json_text(each.args)}" for each in self.interrupts
        )


class Decided(Event, frozen=True, kw_only=True, tag="decision"):
    decisions: dict[str, Decision]
    """The decisions, by the ids of their interrupts."""

    def summary(self) -> str:
        return "decision: " + ", ".join(each.type for each in self.decisions.values())

    def details(self) -> str:
        lines = (
            f"{key} {each.type} {each.message if each.args is None else json_text(each.args)}"
            for key, each in self.decisions.items()
        )
        return "\n".join(map(str.rstrip, lines))


class Carried(Record, frozen=True):
    """The rest of the state at a compaction, which saves reading anything older."""

    root: str
    configured: Configured | None
    turn: int
    values: dict[str, Any]
    files: dict[str, bytes]
    begun: str = ""


class Compacted(Event, frozen=True, kw_only=True, tag="compact"):
    messages: tuple[Message, ...]
    """The whole context from here on: a summary, then the messages that were kept."""
    usage: Usage = Usage()
    carried: Carried | None = None

    def summary(self) -> str:
        figures = f" ({describe_usage(self.usage)})" if self.usage.input_tokens else ""
        return f"summarise older messages{figures}" if self.messages else "clear the conversation"

    def details(self) -> str:
        return self.messages[0].text if self.messages else ""


class SubagentStarted(Event, frozen=True, kw_only=True, tag="subagent"):
    """The first commit of a subagent's branch. Its conversation begins here."""

    name: str
    files: dict[str, bytes] = {}  # noqa: RUF012
    """Its own copy of the files that are kept in the trace, if it is isolated."""

    def summary(self) -> str:
        return f"start subagent {self.name}"


class SubagentActed(StateChange, frozen=True, kw_only=True, tag="subagent_tool"):
    """What a subagent's step did to this branch's files or to the world, for a revert to find."""

    branch: str
    label: str

    def summary(self) -> str:
        return f"{self.branch}: {self.label}"


def paused_subagents(event: Event) -> list[str]:
    """The commits at which an event says that subagents wait. A fork goes on from those."""
    records = dict(event.updates).get(SUBAGENTS) if isinstance(event, Updated) else None
    values = records.values() if isinstance(records, dict) else ()
    named = (each.get("paused_at") for each in values if isinstance(each, dict))
    return [each for each in named if isinstance(each, str) and re.fullmatch("[0-9a-f]{64}", each)]


def label(call: ToolCall) -> str:
    return describe_call(call.name, call.args)
