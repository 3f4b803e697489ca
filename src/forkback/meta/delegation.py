"""AsyncSubAgent, and how its tasks go to an executor."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from forkback import Agent, Branch
from forkback.agent.agent import definition_of
from forkback.agent.conversation import Conversation
from forkback.agent.stream import Chunk
from forkback.errors import ForkbackError
from forkback.meta.attempts import Assignment, Executor, validate_executor
from forkback.middleware.background.spec import AsyncSpec
from forkback.repo import moves
from forkback.repo.repo import core_of
from forkback.runs.record import remaining
from forkback.runs.runner import Work
from forkback.runs.shapes import Status
from forkback.threads import alongside, to_the_end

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

    def work(self) -> Work | None:
        return partial(_assign, self.executor) if self.executor else None


async def _assign(
    executor: Executor,
    agent: Agent[Any],
    branch: Branch,
    context: object,
    _tell: Callable[[Chunk], None],
) -> Status:
    """An executor works on a fork, which the task's own branch then catches up with."""
    await to_the_end(_catch_up, branch, _fork_of(branch))  # A crash may have left a fork behind.
    with Conversation.open(branch, definition_of(agent).reducers) as conversation:
        if conversation.state.answer is not None:  # A worker would stop before it read the inbox.
            conversation.receive()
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
    try:
        async with alongside(_forward(branch, fork)):
            attempt = await executor.run(assignment)
    finally:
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
            core_of(branch).move_messages(branch.name, fork.name)
        await asyncio.sleep(_INBOX_POLL)
