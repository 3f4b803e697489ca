import asyncio

import pytest
from msgspec.structs import replace

from forkback import create_deep_agent
from forkback.errors import UsageError
from forkback.meta import Budget, BudgetError
from forkback.trace.messages import Usage
from tests.support.agents import DONE, Recording, steps, use
from tests.support.waiting import host_processes, unique_sleep


class Priced(Recording):
    usage = Usage(90, 10, cost=0.25)

    async def respond(self, request, on_text):
        await asyncio.sleep(0)
        return replace(await super().respond(request, on_text), usage=self.usage)


@pytest.mark.parametrize("limit", [{"steps": 4}, {"tokens": 400}, {"cost": 1.0}])
def test_a_subagent_spends_from_the_same_budget(limit):
    endless, boss = Priced(lambda _: use("ls", path="/")), Priced(use("task", description="Go"))
    helper = {"name": "general-purpose", "description": "d", "system_prompt": "p", "model": endless}
    budget = Budget(**limit)
    with pytest.raises(BudgetError, match=next(iter(limit))):
        create_deep_agent(boss, subagents=[helper]).with_middleware(budget).run("go")
    assert (len(boss.requests), len(endless.requests), budget.calls) == (1, 3, 4)
    assert budget.usage == Usage(360, 40, cost=1.0)


def test_summaries_count_too():
    model = Priced(lambda _: use("write_todos", todos=[]), context_window=100)
    budget = Budget(steps=12)
    with pytest.raises(BudgetError):
        create_deep_agent(model).with_middleware(budget).run("go")
    assert len(model.requests) == 12
    assert any("your summary" in each.messages[-1].text for each in model.requests)


def test_time_ends_a_command_and_the_branch_can_be_resumed(main):
    sleep = unique_sleep()
    agent = create_deep_agent(Recording(use("execute", command=sleep), DONE))
    with pytest.raises(BudgetError, match="seconds"):
        agent.with_middleware(Budget(seconds=2.5)).run("go", branch=main)
    assert not host_processes(sleep)
    assert "budget is spent" in steps(main, "tool")[0].event.message.text
    assert agent.run(branch=main).output == "done"


def test_a_limit_that_cannot_hold_is_an_error():
    model = Priced(lambda _: use("ls", path="/"))
    model.usage = Usage(90, 10)
    with pytest.raises(BudgetError, match="price of script is unknown"):
        create_deep_agent(model).with_middleware(Budget(cost=1)).run("go")
    for bad in (-1, "3", float("nan")):
        with pytest.raises(UsageError, match="tokens is a number"):
            Budget(tokens=bad)
