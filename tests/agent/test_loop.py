import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from forkback import Command, ForkbackError, Repo, create_deep_agent, tool, wrap_model_call
from forkback.agent import folds
from forkback.agent.transcript import Transcript, aside
from forkback.errors import BusyError, UsageError
from forkback.repo.core import Core
from forkback.testing import ScriptedModel
from forkback.trace.messages import AssistantMessage, ToolCall, Usage
from tests.support.agents import DONE, Recording, call, die, killed, results, steps, turn, use


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def test_a_branch_is_a_conversation():
    agent = create_deep_agent(Recording(use("add", a=2), {"text": "3"}, {"text": "bye"}), [add])
    first = agent.run("What is 2 + 1?")
    assert (first.status, first.output, results(first)) == ("done", "3", ["3"])
    second = agent.run("Thanks", branch=first.branch)
    assert [each.text for each in second.messages[-3:]] == ["3", "Thanks", "bye"]
    types = [commit.type for commit in reversed(second.branch.log())]
    assert types == ["start", "user", "model", "tool", "model", "user", "model"]


def test_resuming_a_finished_run_calls_no_model():
    model = Recording(DONE)
    agent = create_deep_agent(model)
    branch = agent.run("go").branch
    head = branch.head
    assert agent.run(Command(), branch=branch).output == "done"
    assert (len(model.requests), branch.head) == (1, head)


def test_the_step_limit_leaves_a_branch_that_resumes():
    agent = create_deep_agent(Recording(*[use("add", a=1)] * 3, DONE), [add])
    stopped = agent.run("go", max_steps=2)
    assert (stopped.status, stopped.output, len(results(stopped))) == ("limit", None, 2)
    assert agent.run(branch=stopped.branch).output == "done"


def test_usage_is_totalled_and_shown_in_the_log():
    @wrap_model_call
    async def priced(request, handler):
        return replace(await handler(request), usage=Usage(1000, 10, 900, cost=0.25))

    result = create_deep_agent(Recording(use("ls"), DONE), middleware=[priced]).run("go")
    assert result.usage == Usage(2000, 20, 1800, cost=0.5)
    assert result.branch.head.event.summary() == (
        "model (1,000 in, 900 cached, 10 out, $0.2500): done"
    )


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (call("broken"), "ZeroDivisionError: division by zero"),
        (call("exits"), "SystemExit"),
        (call("exhausted"), "StopIteration"),
        ({"name": "add", "args": '{"a": 1, "b'}, "not a JSON object"),
        (call("subtract"), "no tool 'subtract'"),
        (call("add", a="x"), "a: Input should be a valid integer"),
        (call("add", a=1, c=2), "c: Extra inputs"),
        (call("add", a=10**30), "not a JSON object"),
        (call("read_file", file_path="/missing"), "No such file"),
    ],
)
def test_a_bad_call_gives_an_error_and_the_run_goes_on(bad, told):
    tools = [
        add,
        tool(name="broken")(lambda: 1 / 0),
        tool(name="exits")(lambda: exit(2)),
        tool(name="exhausted")(lambda: next(iter(()))),
    ]
    result = create_deep_agent(Recording(turn(bad), DONE), tools).run("go")
    assert result.output == "done"
    assert result.messages[2].is_error
    assert told in result.messages[2].text


def test_calls_that_share_an_id_each_get_a_result():
    @wrap_model_call
    async def careless(request, handler):
        if request.turn:
            return await handler(request)
        return AssistantMessage(tuple(ToolCall("same", "add", {"a": a}) for a in (1, 2)))

    result = create_deep_agent(Recording({}, DONE), [add], middleware=[careless]).run("go")
    assert results(result) == ["2", "3"]


def test_undecodable_text_is_stored():
    odd = tool(name="odd")(lambda: "caf\udce9")
    result = create_deep_agent(Recording(use("odd"), DONE), [odd]).run("na\udcefve")
    assert (result.messages[0].text, results(result)) == ("na?ve", ["caf?"])


def test_blocking_calls_run_in_parallel_and_report_in_order():
    barrier = threading.Barrier(40, timeout=20)

    def meet(number: int) -> int:
        barrier.wait()
        return number

    model = Recording(turn(*(call("meet", number=n) for n in range(40))), DONE)
    assert results(create_deep_agent(model, [meet]).run("go")) == list(map(str, range(40)))


def test_run_works_inside_a_running_loop_and_from_threads():
    agent = create_deep_agent(ScriptedModel([use("add", a=1), DONE]), [add])

    async def notebook():
        streamed = list(agent.stream("go"))[-1]["data"]
        return [agent.run("go"), streamed, await agent.arun("go")]

    with ThreadPoolExecutor(4) as pool:
        runs = [*asyncio.run(notebook()), *pool.map(agent.run, "abcd")]
    assert [each.output for each in runs] == ["done"] * 7


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" ", {}, "empty"),
        (None, {}, "no conversation"),
        ({"messages": []}, {}, "as a string"),
        ("go", {"max_steps": 0}, "max_steps"),
        ("go", {"branch": "main"}, "takes a Branch"),
    ],
)
def test_a_bad_request_is_refused(prompt, options, message):
    with pytest.raises(UsageError, match=message):
        create_deep_agent(Recording(DONE)).run(prompt, **options)


def test_a_second_writer_is_refused():
    branch = Repo(Core.in_memory()).branch()

    def intrude() -> str:
        with pytest.raises(BusyError):
            agent.run("me too", branch=branch)
        return "refused"

    agent = create_deep_agent(Recording(use("intrude"), DONE), [intrude])
    assert results(agent.run("go", branch=branch)) == ["refused"]


def test_a_model_error_loses_nothing():
    branch = Repo(Core.in_memory()).branch()
    with pytest.raises(ForkbackError, match="no turn 2"):
        create_deep_agent(Recording(use("add", a=1)), [add]).run("go", branch=branch)
    assert results(create_deep_agent(Recording({}, DONE), [add]).run(branch=branch)) == ["2"]


def test_a_call_that_a_revert_left_behind_does_not_run_again_after_gc(repo, main):
    sent = []

    def send() -> None:
        sent.append("mail")

    agent = create_deep_agent(Recording(use("send"), DONE), [send])
    agent.run("go", branch=main)
    main.revert("main~2")
    repo.gc(keep_days=0)
    assert "Not run" in results(agent.run(branch=main))[0]
    assert sent == ["mail"]


def test_ctrl_c_leaves_a_branch_that_resumes():
    release, branch = threading.Event(), Repo(Core.in_memory()).branch()

    def stuck() -> None:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(20)

    agent = create_deep_agent(Recording(use("stuck"), DONE), [stuck])
    with pytest.raises(KeyboardInterrupt):
        agent.run("go", branch=branch)
    release.set()
    result = agent.run(branch=branch)
    assert result.output == "done"
    assert "Outcome unknown" in results(result)[0]


def test_after_a_kill_nothing_with_effects_runs_twice(workspace, tmp_path):
    sent = tmp_path / "sent"

    def send(text: str) -> str:
        with sent.open("a") as file:
            file.write(text)
        return die() if text == "b" else "sent"

    agent = create_deep_agent(Recording(use("send", text="a"), use("send", text="b"), DONE), [send])
    with killed(workspace, agent) as repo:
        result = agent.run(branch=repo.branch())
        assert steps(result.branch, "tool")[-1].event.effect == "irreversible"
    assert sent.read_text() == "ab"
    assert results(result)[0] == "sent"
    assert "Outcome unknown" in results(result)[1]


def test_after_a_kill_a_reversible_call_is_redone(workspace):
    look = tool(name="look", effect="reversible")(lambda: die() or "seen")
    agent = create_deep_agent(Recording(use("look"), DONE), [look])
    with killed(workspace, agent) as repo:
        assert results(agent.run(branch=repo.branch())) == ["seen"]


@pytest.mark.parametrize("how", ["fork", "revert"])
def test_calls_that_a_move_cut_off_are_not_run(how):
    writes = [call("write_file", file_path=f"/{name}", content=name) for name in "ab"]
    agent = create_deep_agent(Recording(turn(*writes), DONE))
    branch = agent.run("go").branch
    middle = steps(branch, "tool")[0]
    if how == "fork":
        branch = branch.repo.fork(middle, "other")
    else:
        branch.revert(middle)
    result = agent.run(branch=branch)
    assert result.files == {"/a": b"a"}
    assert "Not run" in results(result)[1]


def test_a_fork_folds_only_a_few_commits(monkeypatch):
    agent = create_deep_agent(ScriptedModel([use("add", a=1)] * 1000), [add])
    branch = agent.run("go", max_steps=1000).branch
    folded, fold = [], folds.fold
    monkeypatch.setattr(folds, "fold", lambda *args: folded.append(1) or fold(*args))
    result = agent.run(branch=branch.repo.fork(f"{branch.name}~20", "late"), max_steps=1)
    assert len(results(result)) == 991
    assert len(folded) < 1500  # Of 3,000. The chance that no state this near was kept is 1e-10.


def test_transcripts_that_share_a_start_stay_apart():
    a, b, c = map(aside, "abc")
    start = Transcript().plus(a)
    left, right = start.plus(b), start.plus(c)
    assert (list(start), list(left), list(right)) == ([a], [a, b], [a, c])
    assert (start[-1], start[:5]) == (a, [a])


@pytest.mark.prefix_moves("the fork is given other instructions")
def test_other_instructions_start_a_new_prefix(stable_prefix):
    model = Recording(DONE, DONE)
    branch = create_deep_agent(model, system_prompt="Be brief.").run("go").branch
    create_deep_agent(model, system_prompt="Be bold.").run("again", branch=branch)
    assert model.requests[1].system.startswith("Be bold.")
    assert stable_prefix == ["turn 1 on main: the system prompt changed"]


@pytest.mark.parametrize("calls", [1, 3])
def test_a_tool_may_raise_keyboard_interrupt(calls):
    def give_up():
        raise KeyboardInterrupt

    agent = create_deep_agent(Recording(turn(*[call("give_up")] * calls), DONE), [give_up])
    branch = Repo(Core.in_memory()).branch()
    with pytest.raises(KeyboardInterrupt):
        agent.run("go", branch=branch)
    assert agent.run("Leave it", branch=branch).output == "done"
