"""AsyncSubAgent, and how its tasks go to an executor."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from forkback import Agent, Branch
from forkback.agent.journal import Journal
from forkback.agent.stream import Chunk
from forkback.agent.threads import cancel, to_the_end
from forkback.errors import ForkbackError
from forkback.meta.attempts import Assignment, Executor, validate_executor
from forkback.middleware.background.spec import AsyncSpec
from forkback.repo import moves
from forkback.repo.repo import core_of, writer_of
from forkback.runs.record import remaining
from forkback.runs.shapes import Status

if TYPE_CHECKING:
    from forkback.runs.runner import Work

_INBOX_POLL = 0.05


@dataclass(frozen=True, kw_only=True)
class AsyncSubAgent(AsyncSpec):
    """A subagent that works in the background, for `subagents=`.

    It is a `system_prompt` with the other keys of a subagent, a whole `agent`, or the `url` of a
    server. The first two work in this process, unless they have an `executor`.
    """

    executor: Executor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_executor(self.executor)

    def _work(self) -> "Work | None":
        return partial(_assign, self.executor) if self.executor else None


async def _assign(
    executor: Executor,
    agent: Agent[Any],
    branch: Branch,
    context: object,
    _tell: Callable[[Chunk], None],
) -> Status:
    """An executor works on a fork, which the task's own branch then catches up with."""
    await to_the_end(_catch_up, branch, _fork_of(branch))  # After a crash.
    with writer_of(branch) as writer:
        journal = Journal(branch, writer, agent._definition.reducers)
        if journal.state.answer is not None:  # A worker would be done before it read these.
            journal.receive()
    (decisions, steps), fork = remaining(branch), _fork_of(branch)
    if decisions:
        raise ForkbackError("An executor takes no decisions. Drop this subagent's interrupt_on.")
    assignment = Assignment(
        repo=branch.repo,
        start=branch.head,
        name=fork.name,
        agent=agent,
        prompt=None,
        max_steps=steps,
        context=context,
    )
    forwarding = asyncio.create_task(_forward(branch, fork))
    try:
        attempt = await executor.run(assignment)
    finally:
        await cancel([forwarding])
        await to_the_end(_catch_up, branch, fork)
    if attempt.status == "failed" or attempt.status == "budget":
        raise ForkbackError(attempt.error)
    return attempt.status


def _fork_of(branch: Branch) -> Branch:
    """Its name is the same after a restart, so that an executor knows the assignment again."""
    return Branch(branch.repo, f"{branch.name}@{branch.head.short_id}")


def _catch_up(branch: Branch, fork: Branch) -> None:
    if core_of(fork).exists(fork.name):
        fork.repo.stop(fork)
        moves.take_over(core_of(branch), branch.name, fork.name)


async def _forward(branch: Branch, fork: Branch) -> None:
    while True:
        if branch.inbox():
            core_of(branch).pass_on_mail(branch.name, fork.name)
        await asyncio.sleep(_INBOX_POLL)
