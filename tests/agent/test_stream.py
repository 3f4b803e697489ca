import asyncio

import pytest

from forkback import Repo, create_deep_agent, get_stream_writer, tool
from forkback.errors import UsageError
from forkback.repo.core import Core
from tests.support.agents import DONE, Recording, die, killed, results, steps, use


@tool(effect="reversible")
def work() -> str:
    get_stream_writer()({"progress": 50})
    die()
    return "worked"


def of(kind, chunks):
    return [chunk["data"] for chunk in chunks if chunk["type"] == kind]


def test_chunks_come_in_order_and_end_with_the_result():
    chunks = list(
        create_deep_agent(Recording(use("work"), DONE), [work]).stream("go", version="v2")
    )
    kinds = ["updates", "tool_calls", "custom", "updates", "messages", "updates", "result"]
    assert [(chunk["type"], chunk["ns"]) for chunk in chunks] == [(kind, ()) for kind in kinds]
    assert of("custom", chunks) == [{"progress": 50}]
    assert of("messages", chunks)[0][0].text == "done"
    assert of("updates", chunks)[1]["tools"]["messages"][0].text == "worked"
    assert chunks[-1]["data"].output == "done"


def test_a_subagent_streams_under_its_call_only_when_asked():
    model = Recording(use("work"), {"text": "report"})
    helper = {"name": "helper", "description": "d", "system_prompt": "p", "model": model}
    lead = Recording(use("task", description="x", subagent_type="helper"), DONE)
    agent = create_deep_agent(lead, [work], subagents=[helper])
    inner = [chunk for chunk in agent.stream("go", subgraphs=True) if chunk["ns"]]
    assert {chunk["ns"] for chunk in inner} == {("tools:call_0_0",)}
    assert of("custom", inner) == [{"progress": 50}]
    assert of("messages", inner)[0][1] == {"agent": "helper"}
    assert not [chunk for chunk in agent.stream("go") if chunk["ns"]]


def test_leaving_a_stream_stops_the_run_where_it_is():
    agent = create_deep_agent(Recording(use("work"), DONE), [work])
    branch = Repo(Core.in_memory()).branch()
    for _ in agent.stream("go", branch=branch, stream_mode="tool_calls"):
        break
    assert branch.head.type == "model"
    assert results(agent.run(branch=branch)) == ["worked"]


def test_astream_raises_the_runs_error():
    async def drain():
        return [chunk async for chunk in create_deep_agent(Recording(use("ls"))).astream("go")]

    with pytest.raises(Exception, match="no turn 2"):
        asyncio.run(drain())


def test_a_fork_and_a_killed_run_stream_only_what_is_new(workspace):
    agent = create_deep_agent(Recording(use("ls"), use("work"), DONE), [work])
    with killed(workspace, agent) as repo:
        fork = repo.fork(steps(repo.branch(), "tool")[0], "fork")
        resumed, forked = (list(agent.stream(branch=each)) for each in (repo.branch(), fork))
    assert [each["name"] for each in of("tool_calls", forked)] == ["work"]
    assert (of("tool_calls", resumed), of("custom", resumed)) == ([], [{"progress": 50}])


@pytest.mark.parametrize("options", [{"version": "v1"}, {"stream_mode": "values"}])
def test_an_unknown_option_is_refused_before_the_first_chunk(options):
    with pytest.raises(UsageError, match="Unknown"):
        create_deep_agent(Recording(DONE)).stream("go", **options)


def test_the_writer_does_nothing_outside_a_run():
    assert work() == "worked"
