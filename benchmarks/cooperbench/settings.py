"""The three ways to get a pair of features done. Each gives the patches to score."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.cooperbench.dataset import Feature, Task
from benchmarks.cooperbench.players import Models, Reference
from forkback import Branch
from forkback.meta import Budget, BudgetError, asupervise

_READS = ("ls", "glob", "grep", "read_file", "write_todos", "list_processes", "read_process")


@dataclass(frozen=True)
class Attempt:
    base: Branch
    name: str
    task: Task
    pair: Sequence[Feature]
    players: Models | Reference
    max_steps: int
    """For each feature."""
    budget: Budget

    async def solo(self) -> list[bytes]:
        return [await self._work(self.pair, self.name)]

    async def parallel(self) -> list[bytes]:
        runs = [self._work([each], f"{self.name}/feature{each.number}") for each in self.pair]
        return await asyncio.gather(*runs)

    async def supervised(self) -> list[bytes]:
        branch = self.base.repo.fork(self.base, self.name)
        workers = {
            f"feature{each.number}": (self.players.worker(self.task, [each]), each.description)
            for each in self.pair
        }
        result = await asupervise(
            workers,
            self.players.supervisor,
            branch=branch,
            skip=_READS,
            timeout=600,
            budget=self.budget,
            max_steps=self.max_steps,
        )
        kept = [each for each in result.workers.values() if each.status != "discarded"]
        for each in kept:
            if each.status == "failed":
                raise each.error
        if all(each.status == "merged" for each in kept):
            return [self._patch(branch)]
        return [self._patch(each.branch) for each in kept]

    async def _work(self, features: Sequence[Feature], name: str) -> bytes:
        branch = self.base.repo.fork(self.base, name)
        allowance = Budget(steps=self.max_steps * len(features))
        agent = self.players.worker(self.task, features).with_middleware(allowance, self.budget)
        with suppress(BudgetError):  # What it has done by then is scored.
            await agent.arun("\n\n".join(each.description for each in features), branch=branch)
        return self._patch(branch)

    def _patch(self, branch: Branch) -> bytes:
        return branch.repo.diff(self.base, branch).patch


SETTINGS = {"solo": Attempt.solo, "parallel": Attempt.parallel, "supervised": Attempt.supervised}
