"""Trying edits to an agent over recorded runs, and keeping those that only help."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from forkback import Agent, Branch
from forkback.agent.run import MAX_STEPS
from forkback.errors import ForkbackError, UsageError
from forkback.meta.attempts import Assignment, Attempt, assign
from forkback.meta.budget import Budget
from forkback.meta.calling import PARALLEL
from forkback.meta.checks import PASS, TIMEOUT, Check
from forkback.meta.comparison import Comparison, Replayer, recorded
from forkback.meta.forks import side_name
from forkback.threads import blocking, call, together

Edit = Mapping[str, Any]
"""Arguments of `create_deep_agent`, to replace the agent's."""


@dataclass(frozen=True)
class Trial:
    edit: Edit
    kept: bool
    reason: str
    replays: dict[Branch, Comparison]


@dataclass
class Optimization:
    agent: Agent[Any]
    """With every edit that was kept."""
    outcomes: dict[Branch, Attempt]
    """How each run goes with that agent."""
    trials: list[Trial] = field(default_factory=list)

    @property
    def failing(self) -> list[Branch]:
        return [run for run, outcome in self.outcomes.items() if not _passes(outcome)]


@blocking
async def optimize(
    agent: Agent[Any],
    runs: Mapping[Branch, Check],
    edits: Iterable[Edit] | Callable[[Optimization], Edit | None],
    *,
    check_timeout: float = TIMEOUT,
    max_steps: int = MAX_STEPS,
    budget: Budget | None = None,
    context: object = None,
) -> Optimization:
    """Keep each edit that fixes a failing run and breaks no passing one.

    It ends when no run fails, or the edits or the budget run out.
    """
    if not (isinstance(runs, Mapping) and runs):
        raise UsageError("Pass the runs as a dict from each branch to its check.")
    if isinstance(edits, Mapping | str) or not (callable(edits) or isinstance(edits, Iterable)):
        raise UsageError('Pass a list of edits, such as [{"system_prompt": "..."}], or a function.')
    assignments = {
        run: assign(run, "replay", agent, None, check, check_timeout, max_steps, budget, context)
        for run, check in runs.items()
    }
    so_far = Optimization(agent, {})
    for run, check in runs.items():
        so_far.outcomes[run] = outcome = await recorded(run, check, check_timeout)
        if outcome.score is None:
            raise ForkbackError(f"{run.name} cannot be scored. {outcome.error}")
    propose: Callable[[], Edit | None] = (
        partial(edits, so_far) if callable(edits) else partial(next, iter(edits), None)
    )
    while so_far.failing and (edit := await call(propose)) is not None:
        trial = await _try(edit, so_far, assignments)
        so_far.trials.append(trial)
        for run, comparison in trial.replays.items():
            replay = run.repo.branch(comparison.replay.branch)
            replay.note(trial.reason, by="optimize", data={"kept": trial.kept})
            if trial.kept and comparison.step:  # The next edit is tried on what this one led to.
                so_far.outcomes[run] = comparison.replay
                assignments[run] = replace(assignments[run], start=replay.head)
        if trial.kept:
            so_far.agent = so_far.agent.override(**edit)
        if _ran_out(trial.replays):
            break
    return so_far


async def _try(edit: Edit, so_far: Optimization, assignments: dict[Branch, Assignment]) -> Trial:
    try:
        if not isinstance(edit, Mapping):
            raise UsageError(f"An edit is a dict of arguments, not {edit!r:.80}.")
        plans = {
            run: Replayer(replace(each, agent=so_far.agent, name=side_name(run, "replay")), edit)
            for run, each in assignments.items()
        }
    except UsageError as error:  # A model may have proposed the edit, so try its next one.
        return Trial(edit, False, f"dropped the edit: {error}", {})
    replays: dict[Branch, Comparison] = {}
    slots = asyncio.Semaphore(PARALLEL)

    async def changes_verdict(run: Branch) -> bool:
        async with slots:
            replays[run] = both = await plans[run].compare(so_far.outcomes[run])
        return both.step is not None and _passes(both.replay) != _passes(both.original)

    async def changed(runs: list[Branch]) -> str:
        flips = await together(map(changes_verdict, runs))
        return ", ".join(run.name for run, flip in zip(runs, flips, strict=True) if flip)

    failing = so_far.failing
    fixed = await changed(failing)
    broken = fixed and await changed([run for run in plans if run not in failing])
    if _ran_out(replays):
        return Trial(edit, False, "dropped the edit: the budget ran out during its trial", replays)
    if broken or not fixed:
        fault = f"breaks {broken}" if broken else "fixes no run"
        return Trial(edit, False, f"dropped the edit: it {fault}", replays)
    return Trial(edit, True, f"kept the edit: it fixes {fixed}", replays)


def _passes(attempt: Attempt) -> bool:
    return attempt.score is not None and attempt.score >= PASS


def _ran_out(replays: dict[Branch, Comparison]) -> bool:
    return any(each.replay.status == "budget" for each in replays.values())
