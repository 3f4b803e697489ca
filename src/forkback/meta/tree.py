"""Tree rollouts: fork k siblings at chosen turns, and set each against the others."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from forkback import Agent, Branch, Commit
from forkback.agent.run import MAX_STEPS
from forkback.errors import UsageError
from forkback.meta.attempts import (
    Assignment,
    Attempt,
    Executor,
    assign,
    default_executor,
    dispatch,
    validate_executor,
)
from forkback.meta.budget import Budget
from forkback.meta.calling import MAX_ATTEMPTS, validate_count
from forkback.meta.checks import TIMEOUT, Check
from forkback.meta.forks import parked_fork, starting_point
from forkback.meta.training import BY_ROLLOUTS
from forkback.repo.repo import Revision
from forkback.threads import blocking, to_the_end, together


@dataclass(frozen=True)
class Node:
    """The stretch of a path from one fork to the next, or to its end."""

    attempt: Attempt
    start: Commit
    children: list["Node"]
    value: float | None
    """A leaf's score, or else the mean value of the children."""
    advantage: float | None = None
    """Its value, less the mean of it and its siblings."""


@dataclass(frozen=True)
class Rollouts:
    branch: Branch
    """Its head is the note that records the tree, which `export` reads."""
    nodes: list[Node]
    """Each node comes before its children."""

    @property
    def leaves(self) -> list[Node]:
        return [node for node in self.nodes if not node.children]


async def arollouts(
    agent: Agent[Any],
    prompt: str | None = None,
    *,
    branch: Branch,
    k: int,
    check: Check,
    at: Sequence[int] = (0,),
    start: Revision | None = None,
    check_timeout: float = TIMEOUT,
    max_steps: int = MAX_STEPS,
    budget: Budget | None = None,
    context: object = None,
    executor: Executor | None = None,
) -> Rollouts:
    """Run from `start`, or the branch's head. Every path forks in k after each `at` model turns."""
    root = assign(
        branch, "rollouts", agent, prompt, check, check_timeout, max_steps, budget, context
    )
    _validate_shape(k, at, max_steps)
    validate_executor(executor)
    repo = root.repo
    root = replace(root, start=await starting_point(repo, root.start, start))
    runner = executor or default_executor(repo, root.start)

    async def siblings(parent: Assignment, turn: int) -> list[Node]:
        until = min((each for each in at if each > turn), default=max_steps)
        stretch = replace(parent, max_steps=until - turn, continued=until < max_steps)
        names = (f"{parent.name}/{number + 1}" for number in range(k if turn in at else 1))
        nodes = await together(grow(replace(stretch, name=name), until) for name in names)
        baseline = _mean_value(nodes) or 0
        return [
            node if node.value is None else replace(node, advantage=node.value - baseline)
            for node in nodes
        ]

    async def grow(stretch: Assignment, until: int) -> Node:
        attempt = await dispatch(runner, stretch)
        if not (stretch.continued and attempt.status == "limit"):
            return Node(attempt, stretch.start, [], attempt.score)
        onward = replace(stretch, start=repo.resolve(stretch.name), prompt=None)
        children = await siblings(onward, until)
        return Node(attempt, stretch.start, children, _mean_value(children))

    nodes = _flattened(await siblings(root, 0))
    return Rollouts(await to_the_end(_record, root, nodes), nodes)


rollouts = blocking(arollouts)


def _validate_shape(k: int, at: Sequence[int], max_steps: int) -> None:
    validate_count("k", k)
    if not (isinstance(at, Sequence) and at and all(isinstance(each, int) for each in at)):
        raise UsageError(f"at= is a list of numbers of model turns, like [0, 5], not {at!r:.80}.")
    if not 0 <= min(at) <= max(at) < max_steps:
        raise UsageError(f"Each number in at= is from 0 and below max_steps, {max_steps:,}.")
    if max(k, 2) ** min(len(set(at)), 64) > MAX_ATTEMPTS:
        raise UsageError(
            f"That tree is too large. Lower k or fork less: {MAX_ATTEMPTS:,} leaves fit."
        )


def _mean_value(nodes: list[Node]) -> float | None:
    values = [node.value for node in nodes if node.value is not None]
    return fmean(values) if values else None


def _flattened(nodes: list[Node]) -> list[Node]:
    return [each for node in nodes for each in (node, *_flattened(node.children))]


def _record(root: Assignment, nodes: list[Node]) -> Branch:
    repo = root.repo
    names = {node.attempt.branch for node in nodes}
    heads = {each.name: each.head for each in repo.branches() if each.name in names}
    records = [
        {
            "branch": node.attempt.branch,
            "start": node.start.id,
            "head": heads.get(node.attempt.branch, node.start).id,
            "status": node.attempt.status,
            "value": node.value,
            "advantage": node.advantage,
        }
        for node in nodes
    ]
    tools = next((node.attempt.tools for node in nodes if node.attempt.tools), ())
    branch = parked_fork(repo, root.start, root.name)
    text = f"a tree with {sum(not node.children for node in nodes)} leaves"
    branch.note(text, by=BY_ROLLOUTS, data={"nodes": records, "tools": [*map(asdict, tools)]})
    return branch
