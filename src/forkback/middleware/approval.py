"""Approval: chosen tools wait for a person to approve, edit or reject each call."""

import json
import secrets
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

from forkback.agent.middleware import Middleware, ToolCallRequest, ToolHandler
from forkback.agent.runtime import Pause
from forkback.agent.tools import ToolError
from forkback.agent.transcript import with_text
from forkback.errors import UsageError
from forkback.trace.conversation import Interrupt, Verdict
from forkback.trace.events import Effect
from forkback.trace.messages import ToolCall

InterruptOn = Sequence[str] | Mapping[str, bool | Mapping[str, Any]]
_VERDICTS = list(get_args(Verdict))
_UNFORESEEN = (
    "Its server has added or changed it. It acts on the host, and no revert takes that back."
)


class Approval(Middleware):
    """Every agent has one, even with no rules, so that it heeds decisions on a resumed branch."""

    def __init__(self, interrupt_on: InterruptOn | None) -> None:
        self._is_wanted = interrupt_on is not None
        interrupt_on = interrupt_on or ()
        if isinstance(interrupt_on, list | tuple | set | frozenset):
            interrupt_on = dict.fromkeys(interrupt_on, True)
        if not isinstance(interrupt_on, Mapping):
            raise UsageError(
                f"interrupt_on is a list of tool names or a dict, not {interrupt_on!r}."
            )
        self.rules = {
            name: _rule(name, rule) for name, rule in interrupt_on.items() if rule is not False
        }
        self._waived = [name for name in interrupt_on if name not in self.rules]

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> object:
        asked = request.runtime.run.state.calls[request.runtime.tool_call_id]
        # Answers that name a subagent are about its calls, not about this one.
        decision = next((answer for to, answer in asked.answers if not to.subagent), None)
        if decision is None:
            if rule := self._rule_for(
                request.name, request.runtime.run.unforeseen.get(request.name)
            ):
                raise Pause(_interrupt(asked.call, rule))
        elif decision.type == "reject":
            return ToolError(f"The user rejected this call, so it was not run. {decision.message}")
        elif decision.type == "edit":
            result = await handler(request.override(args=decision.args))
            edited = json.dumps(decision.args, ensure_ascii=False, default=str)
            return with_text(result, f"{result.text}\n[The user changed the arguments to {edited}]")
        return await handler(request)

    def _rule_for(self, tool: str, unforeseen: Effect | None) -> Mapping[str, Any] | None:
        """A tool's own name counts before any pattern, and a pattern that asks before others."""
        if tool in self.rules or tool in self._waived:
            return self.rules.get(tool)
        for pattern, rule in self.rules.items():
            if fnmatchcase(tool, pattern):
                return rule
        is_risky = self._is_wanted and unforeseen == "irreversible"
        if is_risky and not any(fnmatchcase(tool, pattern) for pattern in self._waived):
            return _rule(tool, {"description": _UNFORESEEN})
        return None


def _interrupt(call: ToolCall, rule: Mapping[str, Any]) -> Interrupt:
    assert isinstance(call.args, dict)
    allowed = tuple(rule["allowed_decisions"])
    return Interrupt(secrets.token_hex(4), call.name, call.args, allowed, rule["description"])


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
