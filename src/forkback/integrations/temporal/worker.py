"""`forkback worker`: it runs the jobs of one queue, with the agents that it was started with."""

import asyncio
import itertools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from forkback.errors import ForkbackError, UsageError
from forkback.integrations.temporal.jobs import Job, load
from forkback.integrations.temporal.lease import FencedError, Lease
from forkback.integrations.temporal.shared_budget import SharedBudget, WorkerBudget
from forkback.integrations.temporal.workflow import ACTIVITY, AttemptWorkflow, connect
from forkback.repo.core import Core
from forkback.repo.repo import Repo
from forkback.repo.report import explained
from forkback.repo.transfer.remote import Remote
from forkback.sandbox.choice import choose_driver
from forkback.snapshot.store import Store
from forkback.store.location import store_path
from forkback.threads import alongside, to_the_end

_HEARTBEAT = timedelta(seconds=0.5)
_TIDY_EVERY = 3600.0
# Temporal goes on answering the open polls of a worker that is frozen or cut off, and each answer
# wastes one of a job's tries. So a worker keeps one poll open, where five is the default.
_ONE_POLL = PollerBehaviorSimpleMaximum(1)


async def serve(
    workspace: str,
    url: str,
    references: Sequence[str],
    *,
    address: str | None,
    queue: str,
    parallel: int,
    trust: bool,
    say: Callable[[str], object],
) -> None:
    """Serve until SIGINT or SIGTERM, which hand the jobs under way to other workers."""
    served, remote = load(references), Remote(url, create=True)
    client = await connect(address)
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    with _private_repo(workspace) as repo:
        jobs = _Jobs(repo, remote, served, trust, say)
        worker = Worker(
            client,
            task_queue=queue,
            workflows=[AttemptWorkflow],
            activities=[jobs.run],
            max_concurrent_activities=parallel,
            max_heartbeat_throttle_interval=_HEARTBEAT,
            max_cached_workflows=0,  # A cached workflow would wait for a worker that has died.
            disable_eager_activity_execution=True,
            activity_task_poller_behavior=_ONE_POLL,
            workflow_task_poller_behavior=_ONE_POLL,
        )
        try:
            async with worker:
                say(f"Waiting for jobs on the queue {queue}, {parallel} at a time.")
                await stopping.wait()
        except RuntimeError as error:
            raise ForkbackError(f"Temporal refused this worker: {error}") from None


@contextmanager
def _private_repo(workspace: str) -> Iterator[Repo]:
    """No user or other worker shares its store, so all that is in it may be thrown away."""
    claim = ExitStack()
    for number in itertools.count(1):
        store = Store(f"{store_path(workspace)}-worker{number}")
        with suppress(BlockingIOError):
            claim.enter_context(store.locks.hold("worker", wait=False))
            break
        store.close()
    with claim, Repo(Core(workspace, store, choose_driver(store, workspace, None))) as repo:
        for branch in repo.branches():
            repo.discard(branch, logged=False)
        repo.gc(keep_days=0)
        yield repo
        repo.stop()


class _Jobs:
    def __init__(
        self,
        repo: Repo,
        remote: Remote,
        served: dict[str, Any],
        trust: bool,
        say: Callable[[str], object],
    ) -> None:
        self._repo, self._remote, self._served = repo, remote, served
        self._trust, self._say = trust, say
        self._budget = lru_cache(maxsize=64)(partial(SharedBudget, remote))
        self._under_way = WeakValueDictionary[str, asyncio.Lock]()
        """A lock for each branch, as a retry may arrive while the try before is still ending."""
        self._fetching = asyncio.Lock()
        self._tidied = time.monotonic()

    @activity.defn(name=ACTIVITY)
    async def run(self, encoded: str) -> None:
        try:
            async with alongside(_beat()):
                with explained():
                    await self._run(msgspec.json.decode(encoded, type=Job))
        except (ForkbackError, msgspec.DecodeError) as error:
            self._say(str(error))
            is_final = isinstance(error, ValueError | FencedError)
            raise ApplicationError(str(error), non_retryable=is_final) from None

    async def _run(self, job: Job) -> None:
        agent = self._find(job.agent)
        check = self._find(job.check) if job.check_is_function else job.check
        allowance = job.allowance
        budget = WorkerBudget(self._budget(allowance.budget), allowance) if allowance else None
        info = activity.info()
        fence = (info.scheduled_time.timestamp(), info.attempt)
        lease = Lease(self._repo, self._remote, job, fence)
        await self._tidy()
        async with self._under_way.setdefault(job.name, asyncio.Lock()):
            try:
                async with self._fetching:  # Siblings share their start, so fetch it once.
                    head = await to_the_end(lease.take_over, trust=self._trust)
                if head:
                    self._say(f"Working on {job.name} from {head.short_id}, try {info.attempt}.")
                    await lease.work(head, agent, check, budget)
            finally:
                await to_the_end(lease.clear)

    def _find(self, reference: str | None) -> Any:
        if reference not in self._served:
            raise UsageError(
                f"A worker on this queue has only {', '.join(self._served)}. Start every one "
                f"with {reference}, or give it a --queue of its own."
            )
        return self._served[reference]

    async def _tidy(self) -> None:
        async with self._fetching:
            if not self._under_way and time.monotonic() - self._tidied > _TIDY_EVERY:
                await to_the_end(self._repo.gc, keep_days=0)
                self._tidied = time.monotonic()


async def _beat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(_HEARTBEAT.total_seconds())
