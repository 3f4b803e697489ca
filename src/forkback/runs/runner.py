"""The tasks that carry runs out. All of their state is on the branches, to survive a restart."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from forkback.agent.agent import Agent, Result
from forkback.agent.stream import Chunk, follow
from forkback.agent.transcript import describe_error
from forkback.errors import BusyError, ForkbackError
from forkback.repo.repo import Branch, Repo, core_of, writer_of
from forkback.runs import record
from forkback.runs.events import Followers
from forkback.runs.record import Mark
from forkback.runs.shapes import RefusedError, Status
from forkback.threads import cancel, in_thread, to_the_end

Work = Callable[[Agent[Any], Branch, object, Callable[[Chunk], None]], Awaitable[Status]]
"""Carries out what `record.remaining` gives for a branch, and passes each chunk to a function."""

_CANCEL_POLL = 0.05
_CLAIM_POLL = 0.5
_log = logging.getLogger("forkback")


async def work_here(
    agent: Agent[Any], branch: Branch, context: object, tell: Callable[[Chunk], None]
) -> Status:
    decisions, steps = record.remaining(branch)
    chunks = agent.astream(decisions, branch=branch, context=context, max_steps=steps)
    result: Result[Any] = await follow(chunks, tell)
    return result.status


class Runner:
    """Carries runs out. All of its methods must be called on one event loop.

    With `stands_by`, it watches each run that it finds in another process, and takes the run over
    if that process ends.
    """

    def __init__(
        self,
        repo: Repo,
        agent: Agent[Any],
        limit: int | None = None,
        work: Work = work_here,
        *,
        stands_by: bool = False,
    ) -> None:
        self.repo = repo
        self.agent = agent
        self.followers = Followers()
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self._limit = limit
        self._work = work
        self._stands_by = stands_by
        self._awaited: dict[str, asyncio.Task[None]] = {}
        self._admitted: set[str] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._closed = False

    def admit(self, branch: Branch, *, is_new: bool = True) -> ExitStack:
        """Claim a run and a slot for it. The limit spares a run that began before a restart."""
        if self._closed:
            raise RefusedError(503, "The server is stopping. Try again once it is back.")
        if is_new and self._limit and len(self._admitted) >= self._limit:
            raise RefusedError(
                429, f"{self._limit} runs are at work, which is the limit. Try again shortly."
            )
        slot = ExitStack()
        slot.enter_context(record.claim(branch))
        self._admitted.add(branch.name)
        slot.callback(self._admitted.remove, branch.name)
        return slot

    def launch(self, branch: Branch, context: object, slot: ExitStack) -> None:
        """Carry out the branch's latest mark, and give up the slot at the end."""
        name = branch.name

        def over() -> None:
            del self.tasks[name]
            self.followers.wake(name)

        held = slot.pop_all()
        held.callback(over)
        self.tasks[name] = task = asyncio.create_task(self._carry_out(branch, context, held))
        task.add_done_callback(lambda _: held.close())  # A cancel may come before it begins.
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._obey_cancellations())

    async def revive(self, branch: Branch, context: object) -> None:
        """Take over a run that was left unfinished, unless another process is in charge of it."""
        if self._closed or branch.name in self.tasks or record.status_of(branch) != "running":
            return
        if branch.name in record.cancellations(self.repo):
            await in_thread(record.cancel, branch)
            return
        try:
            with self.admit(branch, is_new=False) as slot:
                if record.status_of(branch) == "running":  # It may have just ended.
                    self.launch(branch, context, slot)
        except BusyError:
            if self._stands_by and branch.name not in self._awaited:
                self._awaited[branch.name] = asyncio.create_task(self._stand_by(branch, context))

    async def close(self) -> None:
        """Stop working, and leave the runs unfinished for whoever comes next."""
        self._closed = True
        await cancel(
            [*self.tasks.values(), *self._awaited.values(), *filter(None, [self._watcher])]
        )
        self.followers.dismiss()

    async def _stand_by(self, branch: Branch, context: object) -> None:
        while record.is_claimed(branch):
            await asyncio.sleep(_CLAIM_POLL)
        del self._awaited[branch.name]
        await self.revive(branch, context)
        self.followers.wake(branch.name)

    async def _carry_out(self, branch: Branch, context: object, slot: ExitStack) -> None:
        with slot:
            try:
                while not self._conclude(branch, await self._attempt(branch, context)):
                    pass
            except ForkbackError as error:
                _log.error("The end of %s was not recorded. %s", branch.name, error)

    async def _attempt(self, branch: Branch, context: object) -> Mark:
        error = None
        try:
            tell = partial(self.followers.tell, branch.name)
            status = await self._work(self.agent, branch, context, tell)
        except (Exception, SystemExit) as failure:
            if not isinstance(failure, ForkbackError):
                _log.exception("The run on %s failed.", branch.name)
            status, error = "failed", describe_error(failure)
        if status != "paused" and not (status == "done" and branch.inbox()):
            await to_the_end(self.repo.stop, branch)
        return Mark(branch=branch.name, status=status, error=error)

    def _conclude(self, branch: Branch, mark: Mark) -> bool:
        """Gives False if a message came just as the run ended, so that it has to go on."""
        with writer_of(branch) as writer, core_of(self.repo).atomic():
            if mark.status == "done" and branch.inbox():
                return False
            writer.append(mark.as_note())
        return True

    async def _obey_cancellations(self) -> None:
        while self.tasks:
            for name in record.cancellations(self.repo):
                if (task := self.tasks.get(name)) and not task.cancelling():
                    task.cancel()
            await asyncio.sleep(_CANCEL_POLL)
