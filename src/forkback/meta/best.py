"""Best-of-n: try one task in n forks at once, and keep the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from forkback import Agent, Branch, Commit, Repo
from forkback.agent.run import MAX_STEPS
from forkback.errors import BusyError, ForkbackError, UsageError
from forkback.meta.attempts import (
    Assignment,
    Attempt,
    Executor,
    assign,
    default_executor,
    dispatch,
    validate_executor,
)
from forkback.meta.budget import Budget, BudgetError
from forkback.meta.calling import MAX_ATTEMPTS, validate_callback, validate_count
from forkback.meta.checks import TIMEOUT, Check
from forkback.meta.forks import starting_point
from forkback.meta.ports import CROWDED, make_way
from forkback.meta.recording import ancestry
from forkback.notices import Notice, Notices
from forkback.repo.effects import reaches_outside
from forkback.repo.repo import Revision
from forkback.threads import blocking, in_thread, to_the_end, together
from forkback.wrap.headless import split_command


@dataclass(frozen=True)
class BestOf:
    best: Attempt
    attempts: list[Attempt]
    notices: Notices


async def abest_of(
    agent: Agent[Any] | str | Sequence[Agent[Any] | str],
    prompt: str | None = None,
    *,
    branch: Branch,
    n: int,
    check: Check,
    start: Revision | None = None,
    check_timeout: float = TIMEOUT,
    max_steps: int = MAX_STEPS,
    budget: Budget | None = None,
    context: object = None,
    executor: Executor | None = None,
    on_attempt: Callable[[Attempt], object] | None = None,
) -> BestOf:
    """Run n attempts from `start`, or the branch's head, and move the branch to the best.

    An agent may be a command, such as "claude -p", which runs as under `forkback wrap`.
    Several agents alternate. Every attempt stays as a branch, with its processes parked.
    """
    validate_executor(executor)
    validate_callback("on_attempt", on_attempt)
    validate_count("n", n)
    if n > MAX_ATTEMPTS:
        raise UsageError(f"n is {n:,}, and the most is {MAX_ATTEMPTS:,}.")
    agents = _agents(agent)
    task = assign(
        branch, "best", agents[0], prompt, check, check_timeout, max_steps, budget, context
    )
    parked = await to_the_end(make_way, branch)
    repo, head = task.repo, branch.head
    origin = await starting_point(repo, head, start)
    assignments = [
        replace(task, start=origin, name=f"{task.name}/{number}", agent=each)
        for number, each in zip(range(1, n + 1), cycle(agents))
    ]
    runner = executor or default_executor(repo, origin)

    async def attempt(assignment: Assignment) -> Attempt:
        ended = await dispatch(runner, assignment)
        if on_attempt:
            on_attempt(ended)
        return ended

    attempts = await together(map(attempt, assignments))
    best = _choose(attempts)
    notices = await to_the_end(_keep, branch, head, best, attempts)
    losers = [each for each in attempts if each is not best]
    crowded = (CROWDED for each in losers if CROWDED in each.notices)
    left = await in_thread(lambda: [*effects_left(repo, origin, losers)])
    told = dict.fromkeys([*parked, *best.notices, *crowded, *notices, *left])
    return BestOf(best, attempts, tuple(told))


best_of = blocking(abest_of)


def _agents(given: Any) -> list[Any]:
    agents = given if isinstance(given, list | tuple) and given else [given]
    # A list of texts is one command's words, unless each is a command with arguments of its own.
    is_words = agents is given and all(isinstance(each, str) for each in agents)
    if is_words and not all(" " in each for each in agents):
        return [tuple(agents)]
    return [split_command(each) if isinstance(each, str) else each for each in agents]


def _choose(attempts: list[Attempt]) -> Attempt:
    # An attempt that the budget stopped before its first request has done nothing to keep.
    began = [each for each in attempts if each.spent.calls or each.status != "budget"]
    if not began:
        raise BudgetError(attempts[0].error)
    if ranked := [each for each in began if each.score is not None]:
        return max(ranked, key=_merit)
    reasons = {each.error: each.branch for each in reversed(began)}
    listed = "".join(f"\n  {name}: {error}" for error, name in reversed(reasons.items()))
    raise ForkbackError(f"No attempt could be scored, so none was kept.{listed}")


def _merit(attempt: Attempt) -> tuple[object, ...]:
    return attempt.score, attempt.status == "done", -attempt.spent.tokens, -attempt.spent.calls


def _keep(branch: Branch, head: Commit, best: Attempt, attempts: list[Attempt]) -> Notices:
    winner = branch.repo.branch(best.branch)
    verdict = f"kept {best.branch} of {len(attempts)}, with score {best.score:g}"
    winner.note(verdict, by="best-of", data={each.branch: each.score for each in attempts})
    try:
        if branch.head == head:
            return branch.revert(winner).notices
    except BusyError:
        pass
    raise BusyError(
        f"Something else wrote to {branch.name} during the attempts, so it was left as it is. "
        f"`forkback merge {best.branch} {branch.name}` brings in the best one."
    )


def effects_left(repo: Repo, start: Commit, losers: list[Attempt]) -> Iterator[Notice]:
    made = {each.name: each for each in repo.branches()}
    for name in (each.branch for each in losers):
        if name in made and reaches_outside(ancestry(repo, made[name].head, after=start)):
            yield Notice(
                "effect-not-undone",
                f"{name} was not kept, but it acted outside its sandbox. `forkback revert "
                f"{name} {start.short_id}` undoes what can be undone, and lists the rest.",
            )
