"""Counterfactual replay: a recorded run again, live only from where a change matters."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import structs

from forkback import Agent, Branch, Commit
from forkback.agent.calls import as_result
from forkback.agent.folds import Folds
from forkback.agent.run import MAX_STEPS
from forkback.agent.transcript import storable
from forkback.errors import UsageError
from forkback.meta.attempts import Assignment, Attempt, assign, perform, run_agent, scored
from forkback.meta.budget import Budget
from forkback.meta.checks import TIMEOUT, Check
from forkback.meta.divergence import Reach, diverge
from forkback.meta.recording import Spent, commits, spent_on
from forkback.notices import Notice, shortened
from forkback.repo.repo import Revision
from forkback.threads import blocking, in_thread, to_the_end
from forkback.trace.conversation import Decided, Paused, ToolOutcome, UserSaid
from forkback.trace.events import (
    Allowed,
    Event,
    ExecOutcome,
    Intent,
    Merged,
    Restricted,
    Synced,
    Written,
)
from forkback.trace.messages import Attachment, Text, ToolCall, UserMessage


@dataclass(frozen=True)
class Comparison:
    original: Attempt
    replay: Attempt
    """Its `spent` is that of the live part."""
    step: Commit | None
    """The first step of the recording that the change affects, if any."""
    saved: Spent
    """What the reused part took when it was recorded."""

    def __str__(self) -> str:
        sides = (self.original, self.replay)
        costs = (self.original.spent, self.replay.spent, self.saved)
        rows = [
            ["", "original", "replay", "saved"],
            ["status", *(each.status for each in sides)],
            ["score", *("-" if each.score is None else f"{each.score:g}" for each in sides)],
            ["calls", *(f"{each.calls:,}" for each in costs)],
            ["tokens", *(f"{each.tokens:,}" for each in costs)],
            ["seconds", *(f"{each.seconds:.2f}" for each in costs)],
        ]
        table = ("".join(map(str.rjust, row, (7, 12, 12, 12))) for row in rows)
        return "\n".join([*table, *(each.error for each in sides if each.error)])


async def acounterfactual(
    agent: Agent[Any],
    run: Branch,
    *,
    check: Check,
    replace: tuple[Revision, object] | None = None,
    since: Revision | None = None,
    check_timeout: float = TIMEOUT,
    max_steps: int = MAX_STEPS,
    budget: Budget | None = None,
    context: object = None,
    **changes: Any,
) -> Comparison:
    """Replay what `agent` did on `run`, with `changes` to the arguments of `create_deep_agent`.

    `replace` is a step, with what stands in for its prompt or its tool's result.
    """
    assignment = assign(
        run, "replay", agent, None, check, check_timeout, max_steps, budget, context
    )
    if not (changes or replace):
        raise UsageError("Nothing is changed. Pass replace=, or an argument such as model=.")
    replay = await in_thread(Replayer, assignment, changes, replace, since)
    return await replay.compare(await recorded(run, check, check_timeout))


counterfactual = blocking(acounterfactual)


async def recorded(run: Branch, check: Check, timeout: float) -> Attempt:
    """How a run went, in the form of an attempt."""
    line = await in_thread(commits, run.repo, run.head)
    state = await in_thread(Folds(run.repo, {}).state_at, line[-1])
    spent = await in_thread(spent_on, run.repo, line)
    attempt = Attempt(run.name, "paused" if state.interrupts else "limit", spent=spent)
    if state.answer is not None:
        attempt = Attempt(run.name, "done", state.answer, spent=spent)
    return await scored(attempt, run.repo, line[-1], check, timeout)


class Replayer:
    """Replays the recording that ends at the assignment's `start`. Making one runs nothing."""

    def __init__(
        self,
        assignment: Assignment,
        changes: Mapping[str, Any],
        replace: tuple[Revision, object] | None = None,
        since: Revision | None = None,
    ) -> None:
        repo, before = assignment.repo, assignment.agent
        if not isinstance(before, Agent):
            raise UsageError(
                "A command cannot be replayed. Make an agent with create_deep_agent()."
            )
        after = before.override(**changes) if changes else before
        self._repo, self._changes = repo, changes
        self._line = commits(repo, assignment.start)
        if not any(isinstance(each.event, UserSaid) for each in self._line):
            raise UsageError("That branch has no conversation to replay. Run an agent on it first.")
        if not (replace is None or (isinstance(replace, tuple) and len(replace) == 2)):
            raise UsageError(f"replace= takes a pair (step, text), not {replace!r:.80}.")
        target = self._line[self._index(replace[0])] if replace else None
        self._edited = {target: _edit(target, replace[1])} if replace and target else {}
        first = self._index(since) if since else 0
        if target and self._index(target) < first:
            raise UsageError("since= is later than the replaced step, where the run goes live.")
        reach = Reach.between(before.arguments, after.arguments)
        self._split = diverge(repo, self._line, reach, target, first)
        if target and isinstance(target.event, ToolOutcome) and target not in self._split.copied:
            raise UsageError(
                f"The other changes take effect before {target.short_id}, so that result would "
                "never come. Make them one at a time."
            )
        self._assignment = dataclasses.replace(
            assignment, agent=after, start=self._split.shared[-1]
        )

    async def compare(self, original: Attempt) -> Comparison:
        split = self._split
        replay = await perform(self._assignment, partial(self._work, original))
        saved = await in_thread(spent_on, self._repo, split.shared + split.copied)
        return Comparison(original, replay, split.step, saved)

    def _index(self, revision: Revision) -> int:
        if (commit := self._repo.resolve(revision)) not in self._line:
            raise UsageError(f"{commit.short_id} is no step of the run. Take one from its log().")
        return self._line.index(commit)

    async def _work(
        self, original: Attempt, assignment: Assignment, agent: Agent[Any], branch: Branch
    ) -> Attempt:
        await to_the_end(self._reuse, branch)
        if self._split.step is None:
            return Attempt(branch.name, original.status, original.output)
        attempt, notices = await run_agent(assignment, agent, branch), []
        for commit in self._line[len(self._split.shared) :]:
            if commit in self._split.copied:
                continue
            match event := self._edited.get(commit, commit.event):
                case UserSaid(by="user") if attempt.status == "done":
                    attempt = await run_agent(assignment, agent, branch, event.message)
                case ExecOutcome(actions=(ran,), interrupted=False) if attempt.status == "done":
                    again = partial(branch.exec, timeout=ran.timeout, cwd=ran.cwd, env=ran.env)
                    await in_thread(again, ran.line, on_cancel=branch.interrupt)
                case Restricted():
                    await to_the_end(branch.restrict, event.permissions.within(branch.permissions))
                case UserSaid() | ExecOutcome() | Written() | Synced() | Merged() | Allowed():
                    text = f"Not repeated: {commit.short_id} {shortened(event.summary(), 80)}"
                    notices.append(Notice("step-not-repeated", text))
        return dataclasses.replace(attempt, notices=tuple(notices))

    def _reuse(self, branch: Branch) -> None:
        step = self._split.step
        # Only texts are recorded, as an object may hold a key.
        told = {k: storable(v) if isinstance(v, str) else "..." for k, v in self._changes.items()}
        facts = {"recording": self._line[-1].id, "step": step and step.id, "changes": told}
        text = f"the change first affects {step.short_id}" if step else "the change affects no step"
        branch.note(text, by="counterfactual", data=facts)
        # These steps are copied, because the open calls that a fork inherits are never run.
        for commit in self._split.copied:
            if not isinstance(commit.event, Intent | Paused | Decided):
                branch.pick(commit, self._edited.get(commit))


def _edit(step: Commit, value: object) -> Event:
    match event := step.event:
        case ToolOutcome(message=old):
            return structs.replace(
                event, message=as_result(ToolCall(old.call_id, old.name, {}), value)
            )
        case UserSaid() if isinstance(value, str) and value.strip():
            files = (part for part in event.message.parts if isinstance(part, Attachment))
            return structs.replace(event, message=UserMessage((Text(storable(value)), *files)))
    raise UsageError(
        f"replace= takes a tool's step with a result, or a user's with a text. {step.short_id} is "
        f"of the type {step.type!r}."
    )
