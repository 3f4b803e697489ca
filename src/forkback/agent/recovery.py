"""Closing the calls that a crash, a fork or a revert left without a result."""

from itertools import takewhile

from forkback.agent.calls import as_result
from forkback.agent.conversation import Conversation
from forkback.agent.state import OpenCall
from forkback.agent.tools import ToolError
from forkback.trace.conversation import (
    SUBAGENTS,
    Decided,
    ModelSaid,
    Paused,
    ToolIntent,
    ToolOutcome,
    label,
)

_PROGRESS = (ModelSaid, ToolIntent, ToolOutcome, Paused, Decided)
_UNKNOWN = (
    "Outcome unknown: the run stopped after this call had started. It may have taken effect, "
    "so check before repeating it."
)
_NOT_RUN = "Not run: {}. Call it again if it is still needed."
_ELSEWHERE = " It had already started then, so it may have had effects outside this branch."
_PARTLY_DONE = " Its subagent had begun, so part of the work may be done: check first."


def close_open_calls(conversation: Conversation, *, new_prompt: bool) -> None:
    """Give a result to each unfinished call that must not be run now."""
    state = conversation.state
    if not state.calls:
        return
    moved, decided_elsewhere = _was_moved(conversation), _was_decided_elsewhere(conversation)
    for each in state.unfinished:
        intent = each.intent and each.intent.event
        risky = isinstance(intent, ToolIntent) and not intent.repeatable
        # A call that waits for a person, or behind one that does, stays open on every fork.
        undecided = state.interrupts and not intent
        delegated = f"{state.turn}:{each.call.id}" in state.values.get(SUBAGENTS, ())
        begun = _PARTLY_DONE * delegated
        if risky and not moved:
            _close(conversation, each, _UNKNOWN, unknown=True)
        elif moved and (new_prompt or not undecided):
            reason = "the conversation was forked or reverted before this call finished"
            _close(conversation, each, _NOT_RUN.format(reason) + (_ELSEWHERE if risky else begun))
        elif decided_elsewhere and not each.waiting:
            _close(
                conversation, each, _NOT_RUN.format("a decision from a pulled trace does not count")
            )
        elif new_prompt:
            _close(conversation, each, _NOT_RUN.format("the user sent a new message first") + begun)


def _close(conversation: Conversation, each: OpenCall, text: str, *, unknown: bool = False) -> None:
    outcome = ToolOutcome(
        intent=each.intent.id if each.intent else None,
        message=as_result(each.call, ToolError(text)),
        label=label(each.call),
        effect="irreversible" if unknown else "reversible",
    )
    # The sandbox may have outlived the crash, so capture whatever the call did there.
    conversation.record(outcome, capture=unknown)


def _was_decided_elsewhere(conversation: Conversation) -> bool:
    history = conversation.core.history
    line = history.ancestry(conversation.writer.head)
    this_turn = takewhile(lambda commit: not isinstance(commit.event, ModelSaid), line)
    return any(isinstance(each.event, Decided) and history.is_pulled(each) for each in this_turn)


def _was_moved(conversation: Conversation) -> bool:
    """Whether a fork or a revert left these calls open, as opposed to a run that stopped."""
    core, name = conversation.core, conversation.branch.name
    since = 0
    for latest in core.history.ancestry(conversation.writer.head):
        if core.history.had_sequel(latest):
            return True
        if isinstance(latest.event, _PROGRESS):
            break
        since += 1
    # A revert leaves commits behind that were written here later, and are no longer in the line.
    left_behind = core.history.wrote_more_than(since, name, after=latest)
    return left_behind or core.history.written_on(latest) != name
