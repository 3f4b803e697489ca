"""One budget for many machines. Its totals are kept in the remote, so they outlive any worker."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import asdict

from forkback.agent.middleware import ModelCallRequest, ModelHandler
from forkback.meta.budget import Budget
from forkback.repo.transfer.remote import Remote
from forkback.threads import to_the_end
from forkback.trace.events import Record
from forkback.trace.messages import AssistantMessage, Usage


class Allowance(Record, frozen=True):
    budget: str = msgspec.field(name="ledger")
    """The name of the totals in the remote."""
    limits: dict[str, Any]
    began: float
    """When the budget was first used, by the wall clock, as machines share no other."""


class Totals(Record, frozen=True):
    calls: int = 0
    usage: Usage = Usage()
    unpriced: str = ""

    def __add__(self, other: "Totals") -> "Totals":
        calls, usage = self.calls + other.calls, self.usage + other.usage
        return Totals(calls, usage, self.unpriced or other.unpriced)

    def __sub__(self, other: "Totals") -> "Totals":
        negated = Usage(**{key: -value for key, value in asdict(other.usage).items() if value})
        usage = Usage() if self.usage == other.usage else self.usage + negated
        return Totals(self.calls - other.calls, usage)


class SharedBudget:
    """The totals in the remote, which the executor and every worker add to."""

    def __init__(self, remote: Remote, name: str) -> None:
        self._register = remote.register("budgets", name, Totals)
        self._lock = threading.Lock()

    def add(self, more: Totals, check: Callable[[Totals], None] | None = None) -> Totals:
        """Add to the totals, and give the earlier ones. The `check` and the addition are atomic."""
        with self._lock:
            while True:
                before = self._register.read() or Totals()
                if check:
                    check(before)
                if more == Totals() or self._register.swap(before + more):
                    return before


class BudgetSync:
    """The executor's side: it keeps the shared totals and the user's budget in step."""

    def __init__(self, remote: Remote) -> None:
        self._name = os.urandom(16).hex()
        self._shared = SharedBudget(remote, self._name)
        self._lock = threading.Lock()
        self._in_remote = self._in_budget = Totals()

    def settle(self, budget: Budget) -> Allowance:
        with self._lock:
            budget.left()  # The first use of a budget starts its clock.
            spent = Totals(budget.calls, budget.usage)
            here = spent - self._in_budget
            before = self._shared.add(here)
            there = before - self._in_remote
            budget.charge(there.calls, there.usage)
            self._in_remote, self._in_budget = before + here, spent + there
        elapsed = time.monotonic() - (budget.began or 0)
        return Allowance(self._name, budget.limits, time.time() - elapsed)


class WorkerBudget(Budget):
    """A worker's side. Each request is added to the shared totals before it is made."""

    def __init__(self, shared: SharedBudget, allowance: Allowance) -> None:
        super().__init__(**allowance.limits)
        self.began = time.monotonic() - max(time.time() - allowance.began, 0)
        self._shared = shared

    async def wrap_model_request(
        self, request: ModelCallRequest, handler: ModelHandler
    ) -> AssistantMessage:
        self.check()
        await to_the_end(self._shared.add, Totals(calls=1), self._check_totals)
        reply = await super().wrap_model_request(request, handler)
        spent = Totals(0, reply.usage, self.unpriced)
        await to_the_end(self._shared.add, spent)
        return reply

    def _check_totals(self, totals: Totals) -> None:
        limits: dict[str, Any] = self.limits
        whole = Budget(**limits)
        whole.charge(totals.calls, totals.usage)
        whole.unpriced = totals.unpriced
        whole.check()
