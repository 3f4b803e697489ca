"""Turning what a person answered into one decision for each waiting call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from forkback.errors import UsageError
from forkback.trace.conversation import Decision, Interrupt

_SHAPES = '"approve", {"type": "edit", "args": {...}} or {"type": "reject", "message": "..."}'


@dataclass(frozen=True)
class Command:
    """Go on with a run, with decisions for the calls that wait for one.

    `resume` is one decision for all of them, a list in the order of `result.interrupts`, or a
    dict by interrupt id.
    """

    resume: Any = None


def match_decisions(resume: Any, waiting: Sequence[Interrupt]) -> dict[str, Decision]:
    if not waiting:
        raise UsageError(
            f"No call waits for a decision on this branch, so {resume!r:.80} fits none."
        )
    listed = ", ".join(f"{each.name} ({each.id})" for each in waiting)
    if isinstance(resume, Mapping) and "decisions" in resume:
        resume = resume["decisions"]
    if isinstance(resume, list | tuple):
        if len(resume) != len(waiting):
            raise UsageError(
                f"Got {len(resume)} decisions, and these calls wait for one: {listed}."
            )
        resume = {each.id: answer for each, answer in zip(waiting, resume, strict=True)}
    elif not isinstance(resume, Mapping) or "type" in resume:
        resume = {each.id: resume for each in waiting}
    if unknown := resume.keys() - {each.id for each in waiting}:
        raise UsageError(f"No waiting call has the id {unknown.pop()!r}. Waiting: {listed}.")
    decisions = {each.id: _decision(resume.get(each.id), each) for each in waiting}
    edits = [each.args for each in decisions.values() if each.type == "edit"]
    if any(first is second for first, second in pairwise(edits)):
        raise UsageError(f"An edit fits one call. Give a decision for each of: {listed}.")
    return decisions


def _decision(answer: Any, call: Interrupt) -> Decision:
    if isinstance(answer, str):
        answer = {"type": answer}
    if not isinstance(answer, Mapping):
        raise UsageError(
            f"{call.name} ({call.id}) needs a decision: {_SHAPES}. Got {answer!r:.80}."
        )
    kind, message = answer.get("type"), answer.get("message") or ""
    if kind not in call.allowed_decisions:
        allowed = ", ".join(call.allowed_decisions)
        raise UsageError(f"{kind!r} is not a decision for {call.name}. Use one of: {allowed}.")
    of_an_edit = ("args", "edited_action") if kind == "edit" else ()
    if unknown := answer.keys() - {"type", "message", *of_an_edit}:
        raise UsageError(f"{unknown.pop()!r} does not belong in a decision to {kind}: {_SHAPES}.")
    if kind != "edit":
        return Decision(kind, message=str(message))
    action = answer.get("edited_action", answer)
    if not isinstance(action, Mapping) or not isinstance(action.get("args"), dict):
        raise UsageError(f'An edit of {call.name} needs the new arguments as "args": {{...}}.')
    if action.get("name", call.name) != call.name:
        raise UsageError(f"The edit names {action['name']!r}, but the call is to {call.name}.")
    try:
        msgspec.msgpack.encode(action["args"])
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"The arguments for {call.name} must be plain data: {error}.") from None
    return Decision("edit", action["args"])
