"""Subagents: the `task` tool runs one with a clean context, on a branch of its own."""

import dataclasses
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from forkback.agent.conversation import beside_loop
from forkback.agent.definition import Definition
from forkback.agent.loop import open_loop
from forkback.agent.middleware import Middleware
from forkback.agent.run import Run
from forkback.agent.runtime import Pause, Runtime, ToolRuntime
from forkback.agent.tools import ToolError, built_in
from forkback.agent.transcript import user_message
from forkback.errors import ConflictError
from forkback.middleware.forks import merge_back
from forkback.repo import moves
from forkback.repo.repo import Branch
from forkback.threads import to_the_end
from forkback.trace.conversation import SUBAGENTS, Decided, SubagentStarted, UserSaid
from forkback.trace.history import Tip, subagent_prefix
from forkback.trace.permissions import Permissions

GENERAL = "general-purpose"
NAME = re.compile(r"\w[\w.-]{0,63}")
REPORT = "Your last message is all that the caller sees, so make it a complete report."
_GUIDANCE = """\
Use task to hand off self-contained work that would fill your context. Calls in one turn run in \
parallel. The subagent types:"""


@dataclass(frozen=True)
class Subagent:
    definition: Definition
    description: str
    isolated: bool
    permissions: Permissions | None


def _merge_records(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {key: record for key, record in (old | new).items() if record}


class Subagents(Middleware):
    reducers = {SUBAGENTS: _merge_records}  # noqa: RUF012

    def __init__(self, subagents: Sequence[Subagent]) -> None:
        self.given = {each.definition.name: each for each in subagents}
        self.tools = (built_in("delegates")(self.task),)

    async def team(self, runtime: Runtime[Any]) -> dict[str, Subagent]:
        return self.given

    async def prompt(self, runtime: Runtime[Any]) -> str:
        team = await self.team(runtime)
        listed = (f"- {name}: {each.description}" for name, each in team.items())
        return "\n".join([_GUIDANCE, *listed])

    async def task(
        self, runtime: ToolRuntime[Any], description: str, subagent_type: str = GENERAL
    ) -> str:
        """Have a subagent do a task and report back. It knows only what `description` says."""
        if subagent_type not in (team := await self.team(runtime)):
            known = ", ".join(team)
            raise ToolError(f"There is no subagent {subagent_type!r}. The types are: {known}.")
        if not description.strip():
            raise ToolError("The description is empty. Say what the subagent should do.")
        return await _Task(runtime, team[subagent_type]).run(description)


class _Task:
    """One call of `task`. The parent's state names its branch, so it can resume after a crash."""

    def __init__(self, runtime: ToolRuntime[Any], subagent: Subagent) -> None:
        self.runtime = runtime
        self.parent = runtime.run
        self.subagent = subagent
        self.name = subagent.definition.name
        self.key = f"{self.parent.state.turn}:{runtime.tool_call_id}"

    async def run(self, description: str) -> str:
        parent, isolated = self.parent, self.subagent.isolated
        definition = self.subagent.definition.plus(parent.added)
        branch = await beside_loop(self.runtime.branch, self._branch)
        self._remember({"branch": branch.name})
        await self.runtime.step.save()
        namespace = (*parent.options.namespace, f"tools:{self.runtime.tool_call_id}")
        options = dataclasses.replace(parent.options, namespace=namespace)
        async with open_loop(definition, branch, options, parent.conversation, isolated) as child:
            writer = child.conversation.writer
            try:
                status = await child.go(self._opening(child, description))
                if status == "paused":
                    self._remember({"branch": branch.name, "paused_at": writer.head.id})
                    raise Pause(*(replace(i, subagent=self.name) for i in child.state.interrupts))
                if status == "limit":
                    raise ToolError(f"{self.name} reached its step limit, on branch {branch.name}.")
                notices = await self._merge(child) if isolated else ()
            finally:
                parent.usage += child.usage
                parent.notices += child.notices
                if isolated and writer.sandbox:
                    await to_the_end(writer.park)
        self._remember(None)
        return "\n\n".join(filter(None, [child.state.answer, *notices]))

    def _remember(self, record: Mapping[str, str] | None) -> None:
        self.runtime.update(**{SUBAGENTS: {self.key: record}})

    def _branch(self) -> Branch:
        home = self.parent.conversation
        repo, prefix = home.branch.repo, f"{subagent_prefix(home.branch.name)}{self.name}-"
        record = self.runtime.state.get(SUBAGENTS, {}).get(self.key) or {}
        core = home.core
        tip = core.history.tip(record.get("branch", ""))
        paused_at = record.get("paused_at")
        is_own = record.get("branch", "").startswith(prefix)
        if tip and is_own and paused_at in (None, tip.head):
            return Branch(repo, record["branch"])
        is_gone = (paused_at not in core.history) if paused_at else is_own
        if is_gone:
            self._remember(None)
            raise ToolError(
                f"{self.name} cannot go on, as its branch {record['branch']} is gone. Part of its "
                "work may be done, so check before repeating it."
            )
        name = prefix + secrets.token_hex(4)
        if paused_at:  # The parent was forked or reverted while paused, so the subagent forks too.
            moves.create(core, name, Tip(paused_at))
        else:
            files = dict(home.state.files) if self.subagent.isolated else {}
            started = SubagentStarted(name=self.name, files=files)
            moves.branch_off(core, home.writer.head, started, self.subagent.permissions, name)
        return Branch(repo, name)

    def _opening(self, child: Run, description: str) -> UserSaid | Decided | None:
        if not child.state.messages:
            return UserSaid(message=user_message(description))
        answers = self.parent.state.calls[self.runtime.tool_call_id].decisions
        waiting = [each.id for each in child.state.interrupts]
        if waiting and answers.keys() >= set(waiting):
            return Decided(decisions={key: answers[key] for key in waiting})
        return None

    async def _merge(self, child: Run) -> tuple[str, ...]:
        branch, state = child.conversation.branch, child.state
        try:
            return await merge_back(self.parent.conversation, branch.head, branch.name, None)
        except ConflictError as error:
            raise ToolError(
                f"Nothing of {self.name}'s work was merged, as it conflicts with changes here "
                f"in {', '.join(error.paths)}. It is kept on the branch {branch.name}. "
                f"Its report:\n{state.answer}"
            ) from None
