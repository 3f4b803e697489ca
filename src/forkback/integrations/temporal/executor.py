"""The executor that hands assignments to workers, and brings their branches back."""

import asyncio
import math
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from forkback.agent.agent import Agent, definition_of
from forkback.agent.folds import Folds
from forkback.errors import ForkbackError, UsageError
from forkback.integrations.temporal.jobs import Job, load, mailbox, progress_of
from forkback.integrations.temporal.shared_budget import Allowance, BudgetSync
from forkback.integrations.temporal.workflow import QUEUE, AttemptWorkflow, connect
from forkback.meta.attempts import Assignment, Attempt
from forkback.meta.budget import Budget
from forkback.repo import moves
from forkback.repo.repo import core_of
from forkback.repo.report import explained
from forkback.repo.transfer.consent import require_consent
from forkback.repo.transfer.incoming import Incoming
from forkback.repo.transfer.moving import exceeds_defaults
from forkback.repo.transfer.outgoing import Outgoing
from forkback.repo.transfer.places import Url
from forkback.repo.transfer.pull import advance
from forkback.repo.transfer.remote import Ref, Remote
from forkback.threads import alongside, to_the_end
from forkback.trace.history import Tip, check_branch_name

_MAX_JOB = 1 << 20
_INBOX_POLL = 0.25


class TemporalExecutor:
    """Runs assignments on the machines where `forkback worker` has the same URL and names.

    `served` names each agent, and each check that is a function, as `module:name`. `yes` and
    `trust` are those of push and pull. A worker silent for `patience` seconds loses its job.
    """

    def __init__(
        self,
        url: Url,
        *served: str,
        address: str | None = None,
        queue: str = QUEUE,
        yes: bool = False,
        trust: bool = False,
        patience: float = 30.0,
    ) -> None:
        if not (isinstance(patience, int | float) and 2 <= patience < math.inf):
            raise UsageError(f"patience is a number of seconds from 2, not {patience!r:.80}.")
        self._served = load(served)
        with explained():
            self._remote = Remote(url, create=True)
        self._address, self._queue, self._patience = address, queue, float(patience)
        self._yes, self._trust = yes, trust
        self._client: Client | None = None
        self._connecting = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
        self._budgets = WeakKeyDictionary[Budget, BudgetSync]()
        self._sending = threading.Lock()
        self._has_surveyed = False

    async def run(self, assignment: Assignment) -> Attempt:
        """Given an assignment again, it joins the job that is under way, or gives its result."""
        async with self._connecting.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            self._client = client = self._client or await connect(self._address)
        job = await to_the_end(self._prepare, assignment)
        try:
            await self._see_through(client, assignment, job)
        finally:
            attempt = await to_the_end(self._collect, assignment, job)
        if attempt is None:
            raise ForkbackError(f"No result is at {self._remote.url}. Give workers that same URL.")
        return attempt

    @explained()
    def _prepare(self, assignment: Assignment) -> Job:
        check = assignment.check
        job = Job(
            agent=self._name_of(assignment.agent),
            prompt=assignment.prompt,
            check=self._name_of(check) if callable(check) else check,
            check_is_function=callable(check),
            check_timeout=assignment.check_timeout,
            max_steps=assignment.max_steps,
            continued=assignment.continued,
            context=_plain(assignment.context),
            start=self._push_start(assignment),
            allowance=self._settle(assignment.budget),
            memory=self._trust,
        )
        if len(msgspec.json.encode(job)) > _MAX_JOB:
            raise UsageError("A prompt with its context may take 1 MB. Put the rest in a file.")
        return job

    def _name_of(self, wanted: object) -> str:
        for reference, served in self._served.items():
            if served is wanted:
                return reference
        raise UsageError(
            f"Workers load agents and checks by name, and {wanted!r:.80} is none of "
            f"{', '.join(self._served)}. Import it from a module, and name it to the executor."
        )

    def _push_start(self, assignment: Assignment) -> Ref:
        repo, name, remote = assignment.repo, assignment.name, self._remote
        core = core_of(repo)
        core.workspace.require()
        check_branch_name(name)
        if core.exists(name) and not remote.branch(name).read():
            raise UsageError(f"Branch {name!r} already exists. Choose another name.")
        permissions = core.store.as_recorded(assignment.start.snapshot).permissions
        if exceeds_defaults(permissions) and not self._trust:
            raise UsageError("Permissions beyond the defaults need an executor with trust=True.")
        with self._sending, core.store.pinned():
            if not self._has_surveyed:
                remote.packs.survey(core.store.database)
                self._has_surveyed = True
            outgoing = Outgoing(core, remote)
            ref = outgoing.add(name, assignment.start, memory=self._trust)
            if not self._yes:
                require_consent(core, outgoing, remote.url)
            outgoing.send()
        return outgoing.complete(ref)

    def _settle(self, budget: Budget | None) -> Allowance | None:
        if budget is None:
            return None
        return self._budgets.setdefault(budget, BudgetSync(self._remote)).settle(budget)

    async def _see_through(self, client: Client, assignment: Assignment, job: Job) -> None:
        workflow_id = f"{job.name} {job.digest}"
        starting = asyncio.create_task(
            client.start_workflow(
                AttemptWorkflow.run,
                args=[msgspec.json.encode(job).decode(), self._patience],
                id=workflow_id,
                task_queue=self._queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            )
        )
        try:
            async with alongside(self._forward_inbox(assignment, job)):
                await _result(await asyncio.shield(starting))
        except asyncio.CancelledError:
            with suppress(WorkflowFailureError, RPCError, TimeoutError):
                async with asyncio.timeout(self._patience):
                    await (handle := await starting).cancel()
                    await handle.result()
            raise
        except (WorkflowFailureError, RPCError) as error:
            raise ForkbackError(f"The job failed on Temporal. {_first_cause(error)}") from None

    async def _forward_inbox(self, assignment: Assignment, job: Job) -> None:
        inbox, copy = core_of(assignment.repo).inbox(job.name), mailbox(self._remote, job)

        def forward() -> None:
            with suppress(ForkbackError, OSError):  # They stay in the inbox for the next round.
                copy.swap((copy.read() or {}) | inbox.waiting())

        while True:
            if inbox.waiting().keys() - (copy.value or {}).keys():
                await to_the_end(forward)
            await asyncio.sleep(_INBOX_POLL)

    @explained()
    def _collect(self, assignment: Assignment, job: Job) -> Attempt | None:
        """Make the branch here, with whatever was pushed."""
        repo, name = assignment.repo, job.name
        self._settle(assignment.budget)
        pushed = self._remote.branch(name).read()
        ref, progress = (pushed, progress_of(job, pushed)) if pushed else (job.start, None)
        self._remote.packs.follow(ref.packs)
        core = core_of(repo)
        with core.store.pinned():
            Incoming(core, self._remote, trust=self._trust).fetch(ref)
            if not core.exists(name):
                moves.create(core, name, Tip(ref.head, core.locate(assignment.start).applied))
        if advance(core, ref, logged=False) is None:
            raise ForkbackError(f"{name} was changed here meanwhile. The job's is {ref.head[:10]}.")
        core.inbox(name).remove(progress.read if progress else ())
        if not (attempt := progress and progress.attempt):
            return None
        output: Any = None
        if attempt.status == "done" and isinstance(assignment.agent, Agent):
            answer = Folds(repo, {}).state_at(core.history.commit(ref.head)).answer
            output = definition_of(assignment.agent).read_output(answer or "")
        return replace(attempt, branch=name, output=output)


async def _result(handle: WorkflowHandle[Any, None]) -> None:
    """A job outlasts a restart of the server, and so does the wait for it."""
    while True:
        try:
            return await handle.result()
        except RPCError as error:
            if error.status not in (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED):
                raise
            await asyncio.sleep(1)


def _first_cause(error: BaseException) -> str:
    return _first_cause(error.__cause__) if error.__cause__ else str(error)


def _plain(context: object) -> object:
    with suppress(TypeError, ValueError):
        if msgspec.json.decode(msgspec.json.encode(context)) == context:
            return context
    raise UsageError(f"A context reaches a worker as JSON, which cannot hold {context!r:.80}.")
