"""Reaching an agent from outside: its inbox, and copies of it with something changed."""

import pytest

from forkback import (
    ForkbackError,
    Middleware,
    Repo,
    ToolRuntime,
    create_deep_agent,
    tool,
    wrap_tool_call,
)
from tests.support.agents import DONE, Recording, call, results, steps, turn, use


def test_a_message_posted_during_a_call_follows_the_results(workspace, main):
    def work() -> str:
        with Repo.open(workspace) as elsewhere:
            elsewhere.branch("main").post("Use tabs.")
        main.post("Hurry.", by="supervisor")
        return "worked"

    model = Recording(turn(call("work"), call("ls")), DONE)
    chunks = list(create_deep_agent(model, [work]).stream("go", branch=main, stream_mode="updates"))
    seen = model.requests[1].messages
    assert [each.role for each in seen] == ["user", "assistant", "tool", "tool", "user", "user"]
    assert [each.text for each in seen[-2:]] == [
        "Use tabs.",
        "<note>\nFrom supervisor: Hurry.\n</note>",
    ]
    assert steps(main, "user")[-1].event.summary() == "supervisor: Hurry."
    assert sum("inbox" in chunk["data"] for chunk in chunks) == 2
    assert main.inbox() == []


def test_a_message_waits_for_a_run_and_outlasts_an_answer(repo, main):
    def script(messages):
        if messages[-1].text == "second":
            main.post("third")
        return DONE

    agent = create_deep_agent(Recording(script))
    main.post("first")
    assert main.inbox() == ["first"]
    assert repo.fork(main, "other").inbox() == []
    said = [each.text for each in agent.run("second", branch=main).messages]
    assert said == ["first", "second", "done", "third", "done"]

    with pytest.raises(ForkbackError, match="needs a text"):
        main.post(" ")
    main.post("late")
    assert repo.discard(main).notices == ("Never read, from user: late",)
    with pytest.raises(ForkbackError, match="discarded"):
        main.post("too late")
    repo.branch("main").post("a prompt")
    assert [each.text for each in agent.run(branch=main).messages] == ["a prompt", "done"]


def test_added_middleware_reaches_subagents_and_outlasts_an_override():
    seen = []

    @wrap_tool_call
    def watch(request, handler):
        seen.append((request.runtime.agent_name, request.name))
        return handler(request)

    helper = {"name": "helper", "description": "d", "system_prompt": "p", "middleware": []}
    plain = create_deep_agent(
        Recording(DONE), subagents=[{**helper, "model": Recording(use("ls"), {"text": "listed"})}]
    )
    model = Recording(use("task", description="list", subagent_type="helper"), DONE)
    result = plain.with_middleware(watch).override(model=model, system_prompt="Be brief.").run("go")
    assert results(result) == ["listed"]
    assert seen == [("main", "task"), ("helper", "ls")]
    assert model.requests[0].system.startswith("Be brief.")
    plain.override(model=model).run("go")
    assert len(seen) == 2
    with pytest.raises(ForkbackError, match="no 'prompt' to override"):
        plain.override(prompt="x")


def test_a_tool_reverts_its_branch_once_the_turns_calls_are_done(main):
    def start_over(runtime: ToolRuntime) -> None:
        runtime.revert(steps(runtime.branch, "user")[0], "That was wrong.")

    def script(messages):
        if "That was wrong." in messages[-1].text:
            return DONE
        return turn(call("start_over"), call("start_over"), call("execute", command="touch x"))

    result = create_deep_agent(Recording(script), [tool(effect="reversible")(start_over)]).run(
        "go", branch=main
    )
    note = "<note>\nFrom start_over: That was wrong.\n</note>"
    assert [each.text for each in result.messages] == ["go", note, "done"]
    assert main.exec("test -e x").exit_code == 1
    left = main.repo.log(steps(main, "note")[0].event.data["left"])
    outcomes = [each.event.message for each in left if each.type == "tool"]
    assert len(outcomes) == 3
    assert ["already reverts" in each.text for each in outcomes if each.is_error] == [True]


def test_wrap_model_request_sees_summaries_too():
    class Count(Middleware):
        turns = requests = 0

        def wrap_model_call(self, request, handler):
            self.turns += 1
            return handler(request)

        def wrap_model_request(self, request, handler):
            self.requests += 1
            return handler(request)

    def ramble() -> str:
        return "word " * 600

    count, model = (
        Count(),
        Recording(lambda _: {"text": "so far", **use("ramble")}, context_window=8000),
    )
    agent = create_deep_agent(model, [ramble]).with_middleware(count)
    result = agent.run("go", max_steps=12)
    assert steps(result.branch, "compact")
    assert count.requests == len(model.requests) > count.turns == 12
