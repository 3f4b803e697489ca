import asyncio
import re

import pytest

from forkback import ContextLimits, FilesystemBackend, Repo, create_deep_agent, tool
from forkback.agent import folds
from forkback.agent.transcript import message_tokens
from forkback.errors import UsageError
from forkback.models import ContextOverflowError
from forkback.testing import ScriptedModel
from forkback.trace.messages import AssistantMessage, Text
from tests.support.agents import DONE, Recording, call, die, killed, results, steps, turn, use

BIG = "".join(f"line {number}\n" for number in range(10_000))


@tool(effect="reversible")
def fetch(page: int) -> str:
    return f"page-{page}; " + "word " * 200


class Summarising(ScriptedModel):
    """Fetches two pages a turn. Like a provider, it refuses broken pairs and overlong requests."""

    def __init__(self, turns=20, *, window=4000, limit=None, first=(), last=()):
        pages = [
            turn(call("fetch", page=2 * n), call("fetch", page=2 * n + 1)) for n in range(turns)
        ]
        super().__init__([*first, *pages, *last, DONE], context_window=window)
        self.limit = limit or window
        self.requests = []

    async def summary(self):
        return "SUMMARY"

    async def respond(self, request, on_text):
        messages = request.messages
        asked = [each.id for m in messages if m.role == "assistant" for each in m.tool_calls]
        assert asked == [each.call_id for each in messages if each.role == "tool"]
        if sum(map(message_tokens, messages)) > self.limit:
            raise ContextOverflowError("The prompt is too long.")
        if "your summary" in messages[-1].text:
            return AssistantMessage((Text(await self.summary()),))
        self.requests.append(request)
        return await super().respond(request, on_text)


def saved_path(text):
    return re.search(r"/\S+\.txt", text)[0]


@pytest.mark.parametrize("where", ["sandbox", "state", "disk"])
def test_a_large_result_goes_to_a_file_outside_the_users_own(where, main, repo, workspace):
    def script(messages):
        if len(messages) == 3:
            return use("read_file", file_path=saved_path(messages[-1].text), offset=9999)
        return DONE if messages[1:] else use("dump")

    backend = FilesystemBackend(workspace) if where == "disk" else None
    agent = create_deep_agent(Recording(script), [tool(name="dump")(lambda: BIG)], backend=backend)
    before = sorted(workspace.rglob("*"))
    preview, page = results(agent.run("go", branch=None if where == "state" else main))
    lines = BIG.splitlines()
    assert preview.splitlines()[1:] == [*lines[:10], "[9,960 lines are left out.]", *lines[-30:]]
    assert "line 9999" in page
    assert repo.apply(main.head).notices == ()
    assert sorted(workspace.rglob("*")) == before


def test_a_large_input_runs_whole_and_is_then_shown_as_a_preview():
    model = Recording(use("write_file", file_path="/big", content=BIG), DONE)
    result = create_deep_agent(model).run("go")
    args = model.requests[1].messages[1].tool_calls[0].args
    assert (args["file_path"], len(args["content"].splitlines())) == ("/big", 42)
    assert result.files["/big"] == result.files[saved_path(args["content"])] == BIG.encode()


def test_the_offload_threshold_is_adjustable_and_a_long_line_is_cut():
    limits = ContextLimits(offload_tokens=100)
    agent = create_deep_agent(Recording(use("fetch", page=1), DONE), [fetch], context_limits=limits)
    assert 200 < len(results(agent.run("go"))[0]) < 400


def test_older_messages_are_summarised_and_stay_searchable(main):
    plan = use("write_todos", todos=[{"content": "Read it all", "status": "pending"}])
    model = Summarising(first=[plan], last=[use("grep", pattern="page-0;", path="/tmp/forkback")])
    result = create_deep_agent(model, [fetch]).run("go", branch=main)
    assert result.output == "done"
    assert "SUMMARY" in result.messages[0].text and "Read it all" in result.messages[0].text
    assert results(result)[-1] == saved_path(steps(main, "compact")[0].event.details())


def test_the_agent_works_on_while_the_summary_is_written():
    class Slow(Summarising):
        async def summary(self):
            turns = len(self.requests)
            while len(self.requests) < turns + 2:
                await asyncio.sleep(0.001)
            return "SUMMARY"

    limits = ContextLimits(window=20_000, summarize_at=0.2, keep=0.05)
    agent = create_deep_agent(Slow(12, window=None, limit=20_000), [fetch], context_limits=limits)
    result = asyncio.run(asyncio.wait_for(agent.arun("go"), 20))
    pages = [int(re.match(r"page-(\d+)", each)[1]) for each in results(result)]
    assert pages == list(range(pages[0], 24)) and pages[0] > 0


def test_an_overflow_compacts_and_retries():
    result = create_deep_agent(Summarising(window=None, limit=3000), [fetch]).run("go")
    assert result.output == "done"
    assert "SUMMARY" in result.messages[0].text


def test_a_prompt_that_can_never_fit_is_an_error():
    with pytest.raises(ContextOverflowError):
        create_deep_agent(Summarising(limit=100)).run("word " * 1000)


def test_with_no_summary_the_task_is_still_kept():
    model = ScriptedModel([*[use("fetch", page=1)] * 20, DONE], context_window=4000)
    assert (
        "Find the answer"
        in create_deep_agent(model, [fetch]).run("Find the answer").messages[0].text
    )


def test_forks_on_each_side_of_a_compaction():
    model = Summarising()
    agent = create_deep_agent(model, [fetch])
    branch = agent.run("go").branch
    compaction = steps(branch, "compact")[0]
    for name, revision in {"before": f"{compaction.id}~4", "after": compaction}.items():
        model.requests.clear()
        assert agent.run(branch=branch.repo.fork(revision, name)).output == "done"
        assert ("SUMMARY" in model.requests[0].messages[0].text) == (name == "after")


def test_a_kill_while_summarising_loses_nothing(workspace):
    class Fatal(Summarising):
        async def summary(self):
            return die() or "SUMMARY"

    agent = create_deep_agent(Fatal(), [fetch])
    with killed(workspace, agent) as repo:
        assert agent.run(branch=repo.branch()).output == "done"
        pages = [each.event.label for each in steps(repo.branch(), "tool")]
    assert sorted(pages) == sorted(f"fetch {page}" for page in range(40))


def test_another_process_reads_only_back_to_the_last_compaction(workspace, monkeypatch):
    agent = create_deep_agent(Summarising(60), [fetch])
    with Repo.open(workspace) as repo:
        first = agent.run("go", branch=repo.branch())
    folded, fold = [], folds.fold
    monkeypatch.setattr(folds, "fold", lambda *args: folded.append(1) or fold(*args))
    with Repo.open(workspace) as repo:
        assert agent.run(branch=repo.branch()).messages == first.messages
    assert len(folded) < 50


@pytest.mark.parametrize("limits", [{"summarize_at": 85}, {"keep": 0.9}, {"offload_tokens": 0}])
def test_bad_limits_are_refused(limits):
    with pytest.raises(UsageError, match=next(iter(limits))):
        ContextLimits(**limits)


def test_a_model_that_calls_a_tool_instead_is_asked_again_with_none():
    def script(messages):
        if len(messages) == 1 and "your summary" in messages[0].text:
            return {"text": "SUMMARY"}
        return DONE if "SUMMARY" in messages[0].text else use("fetch", page=1)

    model = Recording(script, context_window=4000)
    assert create_deep_agent(model, [fetch]).run("go", max_steps=30).output == "done"
    assert [each.tools for each in model.requests].count(()) == 1


def test_an_offloaded_result_survives_a_kill_and_a_fork(workspace):
    def script(messages):
        if len(messages) == 3:
            return die() or use("execute", command=f"wc -l < {saved_path(messages[-1].text)}")
        return DONE if messages[1:] else use("dump")

    agent = create_deep_agent(Recording(script), [tool(name="dump")(lambda: BIG)])
    with killed(workspace, agent) as repo:
        for branch in (repo.fork("main", "fork"), repo.branch()):
            assert results(agent.run(branch=branch))[-1] == "10000"
