"""Approval: chosen tools wait for a person to approve, edit or reject each call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from forkback.agent.middleware import Middleware, ToolCallRequest, ToolHandler
from forkback.agent.tools import ToolError
from forkback.agent.transcript import with_text
from forkback.errors import UsageError
from forkback.trace.conversation import Verdict

InterruptOn = Sequence[str] | Mapping[str, bool | Mapping[str, Any]]
_VERDICTS = list(get_args(Verdict))


class Approval(Middleware):
    """Present even with no rules, so that any agent that resumes a branch heeds its decisions."""

    def __init__(self, interrupt_on: InterruptOn) -> None:
        if isinstance(interrupt_on, list | tuple | set | frozenset):
            interrupt_on = dict.fromkeys(interrupt_on, True)
        if not isinstance(interrupt_on, Mapping):
            raise UsageError(
                f"interrupt_on is a list of tool names or a dict, not {interrupt_on!r}."
            )
        self.rules = {
            name: _rule(name, rule) for name, rule in interrupt_on.items() if rule is not False
        }

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> object:
        decision = request.runtime._decision
        if decision is None:
            if rule := self.rules.get(request.name):
                raise request.runtime._pause(tuple(rule["allowed_decisions"]), rule["description"])
        elif decision.type == "reject":
            return ToolError(f"The user rejected this call, so it was not run. {decision.message}")
        elif decision.type == "edit":
            result = await handler(request.override(args=decision.args))
            edited = json.dumps(decision.args, ensure_ascii=False, default=str)
            return with_text(result, f"{result.text}\n[The user changed the arguments to {edited}]")
        return await handler(request)


def _rule(name: str, given: object) -> dict[str, Any]:
    rule: dict[str, Any] = {"allowed_decisions": _VERDICTS, "description": ""}
    if given is True:
        return rule
    if isinstance(given, Mapping) and given.keys() <= rule.keys():
        rule |= given
        allowed = rule["allowed_decisions"] = list(rule["allowed_decisions"] or ())
        if (
            allowed
            and all(each in _VERDICTS for each in allowed)
            and isinstance(rule["description"], str)
        ):
            return rule
    raise UsageError(
        f"interrupt_on[{name!r}] is {given!r}. Use True, False, or a dict with a text as "
        f'"description" and some of {_VERDICTS} as "allowed_decisions".'
    )
