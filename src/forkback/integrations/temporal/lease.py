"""One worker's hold on a job: it takes the branch over, goes on with it, and pushes as it goes."""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import structs

from forkback.agent.agent import Agent
from forkback.agent.folds import Folds
from forkback.agent.middleware import EffectGuard, ModelCallRequest, ModelHandler
from forkback.agent.runtime import Runtime
from forkback.errors import ForkbackError, UsageError
from forkback.integrations.temporal.jobs import Job, Progress, mailbox, progress_of
from forkback.meta.attempts import Assignment, Attempt, perform, run_agent
from forkback.meta.budget import Budget
from forkback.meta.checks import Check
from forkback.meta.recording import Spent
from forkback.notices import pack
from forkback.repo import moves
from forkback.repo.repo import Branch, Repo, core_of
from forkback.repo.transfer.incoming import Incoming
from forkback.repo.transfer.moving import exceeds_defaults
from forkback.repo.transfer.outgoing import Outgoing, subagents_of
from forkback.repo.transfer.remote import Ref, Remote
from forkback.threads import to_the_end
from forkback.trace.commit import Commit
from forkback.trace.history import Tip
from forkback.trace.messages import AssistantMessage


class FencedError(ForkbackError):
    def __init__(self, name: str) -> None:
        super().__init__(f"Another worker has taken {name} over, so this one stopped.")


class _OutOfStepsError(Exception):
    pass


class Lease(EffectGuard):
    """It pushes before each request to a model, and before each action that must not run twice.

    A push succeeds only if the branch is as this lease left it. So the first write of the next
    lease fences this one out, and stops it before it acts again.
    """

    def __init__(self, repo: Repo, remote: Remote, job: Job, fence: tuple[float, int]) -> None:
        self._repo, self._remote, self._job, self._fence = repo, remote, job, fence
        self._branch = Branch(repo, job.name)
        self._register = remote.branch(job.name)
        self._mailbox = mailbox(remote, job)
        self._pushing = threading.Lock()
        self._failure: Exception | None = None
        self._ref, self._progress = job.start, Progress(job.digest)
        self._prompted = False
        self._delivered: frozenset[bytes] = frozenset()
        self._spent, self._began = Spent(), time.monotonic()
        self._last_turn: int | None = None

    def take_over(self, *, trust: bool) -> Commit | None:
        """Gives the commit to go on from, or None if the job is already done."""
        while True:
            if found := self._register.read():
                self._ref, self._progress = found, progress_of(self._job, found)
            if self._progress.attempt:
                return None
            if self._progress.fence > self._fence:
                raise FencedError(self._job.name)
            self._progress = structs.replace(self._progress, fence=self._fence)
            if self._publish(self._ref, self._progress):
                break
        self._prompted, self._delivered = self._progress.prompted, self._progress.read
        self._spent = self._progress.spent
        return self._fetch(trust)

    async def work(
        self, head: Commit, agent: Agent[Any], check: Check | None, budget: Budget | None
    ) -> None:
        job, earlier = self._job, self._spent
        assignment = Assignment(
            repo=self._repo,
            start=head,
            name=job.name,
            agent=agent.with_middleware(self),
            prompt=None if self._prompted else job.prompt,
            check=check,
            check_timeout=job.check_timeout,
            max_steps=job.max_steps,
            continued=job.continued,
            budget=budget,
            context=job.context,
        )
        try:
            attempt = await perform(assignment, self._run_agent)
        except asyncio.CancelledError:
            if self._prompted:
                with suppress(ForkbackError, OSError):
                    await to_the_end(self._push, memory=job.memory)
            raise
        attempt = replace(attempt, output=None, spent=earlier + attempt.spent)
        await to_the_end(self._push, attempt, memory=job.memory)

    def clear(self) -> None:
        """Discard the local branches. Whatever counts has been pushed to the remote."""
        for name in (*subagents_of(core_of(self._repo).history, self._job.name), self._job.name):
            with suppress(UsageError):
                self._repo.discard(name, logged=False)

    async def before_agent(self, runtime: Runtime[Any]) -> None:
        self._prompted = True

    async def before_model(self, runtime: Runtime[Any]) -> None:
        if runtime.branch != self._branch:
            return
        if self._last_turn is not None and runtime.turn >= self._last_turn:
            raise _OutOfStepsError
        await to_the_end(self._deliver)

    async def wrap_model_request(
        self, request: ModelCallRequest, handler: ModelHandler
    ) -> AssistantMessage:
        await to_the_end(self._push)
        reply = await handler(request)
        self._spent += Spent(1, reply.usage)
        return reply

    async def before_effect(self) -> None:
        await to_the_end(self._push)

    async def _run_agent(self, assignment: Assignment, agent: Agent[Any], on: Branch) -> Attempt:
        try:
            return await run_agent(assignment, agent, on)
        except _OutOfStepsError:
            return Attempt(on.name, "limit")

    def _fetch(self, trust: bool) -> Commit:
        repo, job, ref = self._repo, self._job, self._ref
        self._remote.packs.follow(job.start.packs + ref.packs)
        core = core_of(repo)
        incoming = Incoming(core, self._remote, trust=trust)
        with core.store.pinned():
            for each in (job.start, ref):
                incoming.fetch(each)
            for name, head in ref.subagents.items():
                moves.create(core, name, Tip(head))
        start = core.history.commit(job.start.head)
        if not trust and exceeds_defaults(core.store.as_recorded(start.snapshot).permissions):
            raise UsageError("Permissions beyond the defaults need `forkback worker --trust`.")
        if self._prompted:  # The steps of earlier leases count too.
            self._last_turn = Folds(repo, {}).state_at(start).turn + job.max_steps
        return core.history.commit(ref.head)

    def _deliver(self) -> None:
        try:
            waiting = self._mailbox.read() or {}
        except (ForkbackError, OSError) as error:
            self._failure = error
            raise
        for key in sorted(waiting.keys() - self._delivered):
            self._branch.post(waiting[key].text, by=waiting[key].by)
            self._delivered |= {key}

    def _push(self, attempt: Attempt | None = None, *, memory: bool = False) -> None:
        """The agent may swallow a failure, so every later push raises it again."""
        with self._pushing:
            try:
                if self._failure is None and not self._send(attempt, memory):
                    raise FencedError(self._job.name)
            except (ForkbackError, OSError) as error:
                self._failure = error
            if self._failure:
                raise self._failure

    def _send(self, attempt: Attempt | None, memory: bool) -> bool:
        read = self._progress.read if self._branch.inbox() else self._delivered
        with core_of(self._repo).store.pinned():
            outgoing = Outgoing(core_of(self._repo), self._remote)
            ref = outgoing.add(self._job.name, self._branch.head, memory=memory)
            outgoing.send()
        spent = self._spent + Spent(seconds=time.monotonic() - self._began)
        progress = Progress(self._job.digest, self._fence, self._prompted, spent, read, attempt)
        return self._publish(outgoing.complete(ref), progress)

    def _publish(self, ref: Ref, progress: Progress) -> bool:
        encoded = msgspec.msgpack.encode(progress, enc_hook=pack)
        if not self._register.swap(structs.replace(ref, progress=encoded)):
            return False
        self._progress = progress
        return True
