"""Putting each situation to the supervisor, carrying out its orders, and the final merge."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

from forkback import Agent, Branch, ConflictError, ForkbackError
from forkback.agent.transcript import storable
from forkback.errors import UsageError
from forkback.meta.budget import BudgetError
from forkback.meta.forks import parked_fork, side_name
from forkback.meta.supervision.overseer import oversee
from forkback.meta.supervision.runner import SUPERVISOR, Team, WorkerRunner
from forkback.meta.supervision.situation import Order, Situation
from forkback.meta.supervision.worker import Worker
from forkback.notices import Notice, Notices
from forkback.repo.report import readable
from forkback.threads import call, cancel, to_the_end

Policy = Literal["stop", "deny", "allow"]
Supervisor = Callable[[Situation], object] | Agent[Any]
Tasks = Mapping[str, tuple[Agent[Any], str]]
_NOTED = 200


class Coordinator:
    """It takes one question at a time, so a supervisor need not be thread-safe."""

    decisions: Branch

    def __init__(
        self, team: Team, branch: Branch, supervisor: Supervisor, timeout: float, on_failure: Policy
    ) -> None:
        self.branch = branch
        self.repo = branch.repo
        self.supervisor = supervisor
        self.timeout = timeout
        self.on_failure = on_failure
        self.name = side_name(branch, "team")
        self.team = team
        self.runners: dict[str, WorkerRunner] = {}
        self.notices: Notices = ()
        self._conflicts_told: set[tuple[str, ...]] = set()

    async def run(self, tasks: Tasks) -> None:
        try:
            await to_the_end(self._hire, tasks)
            for runner in self.runners.values():
                runner.start()
            await self._answer_questions()
            while not await self._merge():
                await self._answer_questions()
        finally:
            try:
                await cancel([each.task for each in self.runners.values() if each.task])
            finally:
                await to_the_end(self._park)

    def _hire(self, tasks: Tasks) -> None:
        team = self.team
        self.decisions = parked_fork(self.repo, team.start, self.name)
        for name, (agent, task) in tasks.items():
            fork = self.repo.fork(team.start, f"{self.name}/{name}", logged=False)
            fork.post(task)
            worker = team.workers[name] = Worker(name, task, fork, team.start)
            self.runners[name] = WorkerRunner(team, worker, agent)

    def _park(self) -> None:
        """End the processes of every branch of the team. A next command there brings them back."""
        for branch in self.repo.branches():
            if branch.name.startswith(self.name):
                self.repo.stop(branch)

    async def _answer_questions(self) -> None:
        while any(each.busy for each in self.runners.values()):
            question = await self.team.questions.get()
            if question is None or question.answer.done():
                continue
            try:
                orders = await self._decide(question.situation, question.orders)
            except BudgetError as error:
                if not question.answer.done():
                    question.answer.set_exception(error)
                continue
            if not question.answer.done():
                question.answer.set_result(orders)
        for runner in self.runners.values():
            assert runner.task
            if not runner.task.cancelled():
                runner.task.result()  # This raises any failure of the store.

    async def _decide(self, situation: Situation, given: list[Order]) -> list[Order]:
        """Get the supervisor's orders, record them and carry them out."""
        at = self.team.workers[situation.worker].branch.head.id
        about = {"kind": situation.kind, "detail": storable(situation.detail[:_NOTED]), "at": at}
        try:
            await self._consult(situation)
            orders = list(given)
        except BudgetError as error:
            self._note("fail", situation.worker, str(error), about)
            raise
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            self._note("fail", situation.worker, cause, {**about, "policy": self.on_failure})
            if self.on_failure == "stop":
                raise ForkbackError(
                    f"The supervisor failed ({cause}), so the workers were stopped and nothing "
                    f"was merged. Their work is on the branches under {self.name}/."
                ) from error
            orders = []
            if self.on_failure == "deny" and situation.kind == "intent":
                orders.append(Order("deny", situation.worker, "It could not be reviewed."))
        if not orders:
            self._note("allow", situation.worker, f"{situation.kind}: {about['detail']}", about)
        for order in orders:
            self._note(order.verb, order.worker, order.text, {**about, **order.data})
            try:
                if order.verb not in ("deny", "edit"):
                    await self.runners[order.worker].carry_out(order)
            except ForkbackError as error:
                self._note("fail", order.worker, str(error), about)
        return orders

    async def _consult(self, situation: Situation) -> None:
        try:
            async with asyncio.timeout(self.timeout) as timer:
                if isinstance(self.supervisor, Agent):
                    await oversee(self.supervisor, self.decisions, situation, self.team.context)
                elif (value := await call(self.supervisor, situation)) is not None:
                    # If it were ignored, a False or a "deny" would let the call run.
                    raise UsageError(f"It returned {value!r:.80}. Call a method, such as deny().")
        except TimeoutError:
            if timer.expired():
                raise TimeoutError(f"no decision in {self.timeout:g} s") from None
            raise

    async def _merge(self) -> bool:
        """Merge on a fork first, so that the branch gets one step. Gives False if work remains."""
        done = [each for each in self.team.workers.values() if each.status == "done"]
        if not done:
            return True
        repo, left_out, notices = self.repo, {}, {}
        trial = await to_the_end(repo.fork, self.branch, f"{self.name}.merged", logged=False)
        for worker in done:
            try:
                report = await to_the_end(repo.merge, worker.branch, trial, logged=False)
                notices[worker] = report.notices
            except ConflictError as error:
                left_out[worker] = error
                if await self._mend(worker, error, done):
                    await to_the_end(repo.discard, trial, logged=False)
                    return False
        try:
            report = await to_the_end(repo.merge, trial, self.branch)
        except ForkbackError as error:
            error.add_note(f"The workers' merged work is on the branch {trial.name}.")
            raise
        await to_the_end(repo.discard, trial, logged=False)
        for worker in done:
            worker.error = left_out.get(worker)
            worker.status = "conflict" if worker.error else "merged"
            verb = "leave_out" if worker.error else "merge"
            told = notices.get(worker, ())
            self._note(verb, worker.name, " ".join(told), {"at": worker.branch.head.id})
            self.notices += tuple(Notice(each.code, f"{worker.name}: {each}") for each in told)
        self.notices += report.notices
        return True

    async def _mend(self, worker: Worker, conflict: ConflictError, done: list[Worker]) -> bool:
        """Whether the supervisor gave orders. It is asked only once about the same conflict."""
        state = (worker.name, *(each.branch.head.id for each in done))
        if state in self._conflicts_told:
            return False
        self._conflicts_told.add(state)
        paths = ", ".join(map(readable, conflict.paths))
        with suppress(BudgetError):
            orders: list[Order] = []
            situation = Situation("conflict", worker.name, self.team.workers, orders, paths)
            return bool(await self._decide(situation, orders))
        return False

    def _note(self, verb: str, worker: str, text: str, data: Mapping[str, Any]) -> None:
        line = storable(f"{verb} {worker}" + (f": {text}" if text else ""))
        self.decisions.note(line, by=SUPERVISOR, data={"decision": verb, "worker": worker, **data})
