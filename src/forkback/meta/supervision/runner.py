"""Keeping one worker at work: it reports to the supervisor's queue, and takes orders."""

import asyncio
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from forkback import Agent, Commit, ForkbackError, Middleware, Runtime
from forkback.agent.middleware import ToolCallRequest, ToolHandler
from forkback.meta.budget import Budget, BudgetError
from forkback.meta.supervision.overlap import Place
from forkback.meta.supervision.situation import Order, Situation
from forkback.meta.supervision.worker import Worker, changed_by_both
from forkback.threads import cancel, in_thread, to_the_end
from forkback.trace.conversation import json_text
from forkback.trace.events import Merged
from forkback.trace.messages import Text, Usage

SUPERVISOR = "supervisor"
_HANDED = """\
Your files and processes were replaced by a copy of {0}'s, so your own changes are gone. Do your \
task on top of {0}'s work, and keep that working."""


class Question(NamedTuple):
    situation: Situation
    orders: list[Order]
    """The situation's methods add to this list."""
    answer: "asyncio.Future[list[Order]]"
    """It is cancelled if an order has stopped the worker meanwhile."""


@dataclass(frozen=True)
class Team:
    """What the runners share."""

    start: Commit
    max_steps: int
    skip: frozenset[str]
    context: object
    workers: dict[str, Worker] = field(default_factory=dict)
    questions: asyncio.Queue[Question | None] = field(default_factory=asyncio.Queue)
    """A None is put here when a worker has ended, only to wake the reader."""
    overlaps: dict[frozenset[str], set[Place]] = field(default_factory=dict)
    handed: set[str] = field(default_factory=set)
    """The workers who were handed another's sandbox."""


class WorkerRunner(Middleware):
    """It has no prompt and no tools, so being watched costs a worker no token."""

    def __init__(self, team: Team, worker: Worker, agent: Agent[Any]) -> None:
        self.team = team
        self.worker = worker
        self.task: asyncio.Task[None] | None = None
        self._allowance = Budget(steps=team.max_steps)  # A run's own limit would reset on restart.
        self._agent = agent.with_middleware(self._allowance, self)
        self._compared = team.start.snapshot
        self._overtaken = False
        """Whether the open calls were meant for files that an order has since replaced."""

    @property
    def busy(self) -> bool:
        return bool(self.task and not self.task.done())

    def start(self) -> None:
        if not self.busy:
            self.task = asyncio.create_task(self._work())
            self.task.add_done_callback(lambda _: self.team.questions.put_nowait(None))

    async def carry_out(self, order: Order) -> None:
        worker = self.worker
        if order.verb == "tell":
            worker.branch.post(order.text, by=SUPERVISOR)
            self.start()
            return
        await cancel([self.task] if self.task else [])
        try:
            await to_the_end(self._move, order)
        except ForkbackError as error:
            worker.status, worker.error = "failed", error
            raise
        if order.verb != "discard":
            self._overtaken = True
            self.start()

    async def wrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> object:
        if self._overtaken:
            return ForkbackError("Not run: the supervisor stepped in first.")
        if request.name in self.team.skip:
            return await handler(request)
        call = f"{request.name} {json_text(request.args)}"
        for order in await self._ask(
            "intent", call, tool=request.name, args=deepcopy(request.args)
        ):
            if order.verb == "deny":
                return ForkbackError(f"The supervisor denied this call. {order.text}")
            if order.verb == "edit":
                result = await handler(request.override(args=order.data["args"]))
                edited = json_text(order.data["args"])
                remark = Text(f"\n[The supervisor changed the arguments to {edited}]")
                return replace(result, parts=(*result.parts, remark))
        return await handler(request)

    async def before_model(self, runtime: Runtime[Any]) -> None:
        self._overtaken = False
        worker, team, known = self.worker, self.team, self.team.overlaps
        if (snapshot := worker.branch.head.snapshot) == self._compared:
            return
        for other in self.team.workers.values():
            if other is worker or other.status == "discarded":
                continue
            pair = frozenset((worker.name, other.name))
            handed = bool(pair & team.handed)
            places = await in_thread(
                changed_by_both, team.start, worker.branch, other.branch, handed
            )
            news, known[pair] = places - known.get(pair, set()), places
            if news:
                lines = ", ".join(map(str, sorted(news)))
                await self._ask("overlap", f"{other.name} also changed {lines}", other=other.name)
        self._compared = snapshot

    async def _work(self) -> None:
        """Run until the worker has stopped and the supervisor has nothing more to say to it."""
        worker = self.worker
        try:
            while True:
                await self._run()
                if worker.status == "paused":
                    return
                if worker.error:
                    await self._ask("failed", f"{type(worker.error).__name__}: {worker.error}")
                elif not worker.branch.inbox():
                    await self._ask("done", str(worker.output))
                if not worker.branch.inbox():
                    return
        except BudgetError as error:
            worker.status, worker.error = "limit", error

    async def _run(self) -> None:
        worker, calls = self.worker, self._allowance.calls
        worker.status, worker.output, worker.error = "running", None, None
        self._allowance.check()
        try:
            result = await self._agent.arun(
                branch=worker.branch, context=self.team.context, max_steps=self.team.max_steps + 1
            )
            worker.status, worker.output = result.status, result.output
        except BudgetError:
            raise
        except (Exception, SystemExit) as error:
            worker.status, worker.error = "failed", error
        finally:
            if self._allowance.calls == calls:  # A restart must cost a step, or it could never end.
                self._allowance.charge(1, Usage())

    async def _ask(
        self, kind: Literal["intent", "overlap", "done", "failed"], detail: str, **more: Any
    ) -> list[Order]:
        orders: list[Order] = []
        situation = Situation(kind, self.worker.name, self.team.workers, orders, detail, **more)
        question = Question(situation, orders, asyncio.Future())
        self.team.questions.put_nowait(question)
        return await question.answer

    def _move(self, order: Order) -> None:
        worker, start = self.worker, self.team.start
        branch, repo, told = worker.branch, worker.branch.repo, [order.text]
        match order.verb:
            case "discard":
                repo.discard(branch)
                worker.status, worker.output, worker.error = "discarded", None, None
                return
            case "revert":
                undone = branch.revert(order.data["to"]).notices
                told = ["Your later steps were taken back, with their changes.", *told, *undone]
            case "hand_over":
                source = self.team.workers[order.data["source"]]
                self.team.handed.add(worker.name)
                branch.pick(source.branch, Merged(source=source.name))
                told.insert(0, _HANDED.format(source.name))
            case "restart":
                if worker.status == "discarded":
                    repo.fork(start, branch.name)
                else:
                    told += branch.revert(start).notices
                if worker.task not in branch.inbox():
                    branch.post(worker.task)
        worker.status = "running"
        if text := "\n".join(filter(None, told)):
            branch.post(text, by=SUPERVISOR)
