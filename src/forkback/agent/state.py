"""An agent's state, as a pure fold over the events of its branch."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from forkback.agent.transcript import (
    Transcript,
    aside,
    message_tokens,
    text_tokens,
    with_text,
    without_colours,
)
from forkback.notices import shortened
from forkback.sandbox.screen import without_escapes
from forkback.trace import conversation as said
from forkback.trace.commit import Commit
from forkback.trace.conversation import Configured, Decision, Interrupt, ToolIntent
from forkback.trace.events import Allowed, ExecOutcome, Merged, Outcome, Synced, Written
from forkback.trace.messages import Message, ToolCall, ToolMessage

Reducers = Mapping[str, Callable[[Any, Any], Any]]
_OUTPUT_TOLD = 2000


class OpenCall(Struct, frozen=True):
    """How far a call of the latest model turn has come."""

    call: ToolCall
    intent: Commit | None = None
    waiting: tuple[Interrupt, ...] = ()
    answers: tuple[tuple[Interrupt, Decision], ...] = ()
    result: ToolMessage | None = None

    @property
    def decisions(self) -> dict[str, Decision]:
        """What a person has answered so far, by the id of each interrupt."""
        return {asked.id: decision for asked, decision in self.answers}


class State(Struct, frozen=True):
    """Nothing in it is ever changed in place, so forks share it freely."""

    root: str
    """The commit at which the conversation began."""
    configured: Configured | None = None
    system: str = ""
    messages: Transcript = Transcript()
    tokens: int = 0
    """The size of the next request: the provider's last count, and an estimate of what followed."""
    turn: int = 0
    calls: Mapping[str, OpenCall] = {}
    """The calls of the latest model turn. It is emptied once all have results."""
    held: tuple[Message, ...] = ()
    """Messages that wait, as nothing may come between calls and their results."""
    answer: str | None = None
    """The final answer. A new message resets it to None."""
    begun: str = ""
    """The start of an answer that was cut off, which the next reply continues."""
    values: Mapping[str, Any] = {}
    files: Mapping[str, bytes] = {}

    @property
    def unfinished(self) -> list[OpenCall]:
        return [each for each in self.calls.values() if each.result is None]

    @property
    def interrupts(self) -> list[Interrupt]:
        return [interrupt for each in self.calls.values() for interrupt in each.waiting]


def origin(commit: Commit) -> State | None:
    """The state to fold `commit` onto, if nothing before it matters."""
    event = commit.event
    if isinstance(event, said.Compacted) and (old := event.carried):
        state = State(old.root, old.configured, turn=old.turn, values=old.values, files=old.files)
        return replace(state, begun=old.begun)
    if isinstance(event, said.SubagentStarted):
        return State(commit.id, files=event.files)
    return None if commit.parents else State(commit.id)


def fold(state: State, commit: Commit, reducers: Reducers) -> State:
    match event := commit.event:
        case said.ModelSaid():
            return _model_said(state, event)
        case ToolIntent() if event.call_id in state.calls:
            return _with_call(state, event.call_id, intent=commit)
        case said.ToolOutcome() if event.message.call_id not in state.calls:
            news = f"Another program used your sandbox: {shortened(event.label, 300)}"
            return _tell(state, [news, *event.notices]) if state.messages else state
        case said.ToolOutcome():
            return _tool_finished(_changed(state, event, reducers), event)
        case said.UserSaid():
            signed = event.by != "user" and aside(f"From {event.by}: {event.message.text}")
            return replace(_add(state, signed or event.message), answer=None, begun="")
        case said.HistoryGiven():
            return replace(reduce(_add, event.messages, state), answer=None, begun="")
        case Configured():
            return _configured(state, event)
        case said.Paused():
            return _with_call(state, event.call_id, intent=None, waiting=event.interrupts)
        case said.Decided():
            for key, each in state.calls.items():
                answers = tuple((asked, event.decisions[asked.id]) for asked in each.waiting)
                state = _with_call(state, key, waiting=(), answers=each.answers + answers)
        case said.Compacted(messages=()):  # The user cleared it, with its open calls and todos.
            return _rewritten(origin(commit) or state, ())
        case said.Compacted():
            return _rewritten(state, event.messages)
        case said.StateChange():
            return _tell(_changed(state, event, reducers), event.notices)
        case Outcome() if state.messages:
            return _tell(state, [*news_of(event), *event.notices])
    return state


def merge_values(
    values: Mapping[str, Any], updates: Iterable[tuple[str, Any]], reducers: Reducers
) -> dict[str, Any]:
    merged = dict(values)
    for key, new in updates:
        merged[key] = reducers[key](merged[key], new) if key in reducers and key in merged else new
    return merged


def _add(state: State, message: Message) -> State:
    if state.calls:
        return replace(state, held=(*state.held, message))
    tokens = state.tokens + message_tokens(message)
    return replace(state, messages=state.messages.plus(message), tokens=tokens)


def _tell(state: State, lines: Iterable[str]) -> State:
    text = "\n\n".join(lines)
    return _add(state, aside(text)) if text else state


def _with_call(state: State, key: str, **progress: Any) -> State:
    return replace(state, calls={**state.calls, key: replace(state.calls[key], **progress)})


def _model_said(state: State, event: said.ModelSaid) -> State:
    message = event.message
    calls = {call.id: OpenCall(call) for call in message.tool_calls}
    text = state.begun + message.text
    state = replace(
        state,
        messages=state.messages.plus(message),
        tokens=(message.usage.input_tokens or state.tokens) + message_tokens(message),
        turn=state.turn + 1,
        calls=calls,
        answer=None if calls or event.follow_up else text,
        begun=text if event.follow_up and message.truncated else "",
    )
    return _tell(state, [event.follow_up]) if event.follow_up else state


def _tool_finished(state: State, event: said.ToolOutcome) -> State:
    result = without_colours(event.message)
    if event.notices:
        result = with_text(result, "\n\n".join([result.text, aside("\n".join(event.notices)).text]))
    if event.abridged_args is not None:
        state = _abridged(state, result.call_id, event.abridged_args)
    state = _with_call(state, result.call_id, result=result, waiting=())
    if state.unfinished:
        return state
    # Results follow in the order of their calls, whichever finished first.
    due = [*(each.result for each in state.calls.values() if each.result), *state.held]
    state = replace(state, calls={}, held=())
    for message in due:
        state = _add(state, message)
    return state


def _abridged(state: State, call_id: str, args: dict[str, Any] | str) -> State:
    """Shorten a call in the last message. It has not been sent yet, so no prompt cache is lost."""
    *earlier, last = state.messages
    parts = tuple(
        replace(part, args=args) if isinstance(part, ToolCall) and part.id == call_id else part
        for part in last.parts
    )
    short = replace(last, parts=parts)
    tokens = state.tokens - message_tokens(last) + message_tokens(short)
    return replace(state, messages=Transcript([*earlier, short]), tokens=tokens)


def _changed(state: State, event: said.StateChange, reducers: Reducers) -> State:
    if event.updates:
        state = replace(state, values=merge_values(state.values, event.updates, reducers))
    if event.files:
        files = {**state.files, **event.files}
        state = replace(state, files={k: data for k, data in files.items() if data is not None})
    if event.notes:
        state = replace(_tell(state, event.notes), answer=None)
    return state if event.answer is None else replace(state, answer=event.answer)


def _configured(state: State, new: Configured) -> State:
    """New instructions or tools restart the prompt's prefix. Any other change is appended."""
    old, state = state.configured, replace(state, configured=new)
    if not old or not state.turn or (old.instructions, old.tools) != (new.instructions, new.tools):
        return _rewritten(state, state.messages)
    return _tell(
        state,
        (
            f"This replaces the earlier guidance on {name}:\n\n{new.guidance.get(name, 'None.')}"
            for name in {**old.guidance, **new.guidance}
            if old.guidance.get(name) != new.guidance.get(name)
        ),
    )


def _rewritten(state: State, messages: Iterable[Message]) -> State:
    """Start a new prefix, with all the guidance brought up to date."""
    agent, transcript = state.configured, Transcript(messages)
    system = "\n\n".join(
        filter(None, [agent.instructions, *agent.guidance.values()] if agent else [])
    )
    tokens = text_tokens(system) + sum(map(message_tokens, transcript))
    return replace(state, system=system, messages=transcript, tokens=tokens)


def news_of(event: Outcome) -> list[str]:
    """What the model should know of a step that someone else put on its branch."""
    if isinstance(event, ExecOutcome):
        output = without_escapes(event.output)
        if len(output) > _OUTPUT_TOLD:
            output = f"[...]\n{output[-_OUTPUT_TOLD:]}"
        return [f"The user ran a command.\n{event.summary()}\n{output}".rstrip()]
    if isinstance(event, Written) and not event.error:
        return [f"The user wrote {event.path}."]
    if isinstance(event, Merged):
        return [f"{event.source} was merged into your files. Read a file again before editing it."]
    if isinstance(event, Allowed):
        return [f"The user widened your permissions to: {event.permissions.describe()}."]
    if isinstance(event, Synced):
        return ["The user's own edits were brought in. Read a file again before editing it."]
    return []
