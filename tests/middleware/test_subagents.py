import asyncio
import threading

import pytest

from forkback import Command, FilesystemBackend, Repo, create_deep_agent, tool, wrap_tool_call
from forkback.errors import UsageError
from forkback.repo.core import Core
from forkback.repo.repo import core_of
from tests.support.agents import DONE, Recording, call, die, killed, results, steps, turn, use
from tests.support.waiting import wait_until

REPORT = {"text": "report"}


def spec(name, *turns, **more):
    model = Recording(*turns, REPORT)
    return {"name": name, "description": "Helps", "system_prompt": "Help.", "model": model, **more}


def task(name):
    return call("task", description=f"Job for {name}", subagent_type=name)


def write(path, content):
    return use("write_file", file_path=path, content=content)


def edit(old, new):
    return use("edit_file", file_path="f", old_string=old, new_string=new)


READ = use("read_file", file_path="f")


@pytest.fixture(params=["sandbox", "memory"])
def branch(request):
    return (
        request.getfixturevalue("main")
        if request.param == "sandbox"
        else Repo(Core.in_memory()).branch()
    )


def test_a_subagent_has_a_clean_context_its_own_branch_and_the_parents_files(branch):
    helper = spec("helper", edit("one", "two"))
    model = Recording(write("f", "one"), turn(task("helper")), READ, DONE)
    told = results(create_deep_agent(model, subagents=[helper]).run("secret", branch=branch))
    assert (told[1], told[2].split()) == ("report", ["1", "two"])
    first = helper["model"].requests[0]
    assert [each.text for each in first.messages] == ["Job for helper"]
    assert "task" not in [each.name for each in first.tools]
    (own,) = (name for name in core_of(branch).history.tips() if name.startswith("main/helper-"))
    assert branch.repo.branch(own).head.event.message.text == "report"
    assert core_of(branch).store.database.value("SELECT count(*) FROM operations") == 0


def test_the_general_purpose_subagent_has_the_parents_tools():
    def script(messages):
        if messages[-1].role == "tool":
            return {"text": messages[-1].text}
        return use("task", description="inner") if messages[0].text == "go" else use("answer")

    agent = create_deep_agent(Recording(script), [tool(name="answer")(lambda: 42)])
    result = agent.run("go")
    assert (result.output, result.state) == ("42", {})
    assert steps(result.branch, "subagent_tool")[0].event.effect == "irreversible"


@pytest.mark.parametrize("isolated", [False, True])
def test_parallel_subagents_edit_one_file(branch, isolated):
    barrier = threading.Barrier(2, timeout=20)
    meet = tool(name="meet")(lambda: barrier.wait())
    team = [spec(name, use("meet"), edit(name, name.upper()), isolated=isolated) for name in "ae"]
    model = Recording(write("f", "a\nb\nc\nd\ne\n"), turn(task("a"), task("e")), READ, DONE)
    told = results(create_deep_agent(model, [meet], subagents=team).run("go", branch=branch))
    assert told[-1].split()[1::2] == list("AbcdE")
    assert not barrier.broken
    assert core_of(branch).store.database.value("SELECT count(*) FROM operations") == 0


def racing(model, team):
    """Its write of "ours" waits for the subagents to fork, or they could start with it."""

    @wrap_tool_call
    async def after_the_forks(request, handler):
        if request.args.get("content") == "ours\n":
            await asyncio.to_thread(
                wait_until, lambda: all(each["model"].requests for each in team)
            )
        return await handler(request)

    return create_deep_agent(model, subagents=team, middleware=[after_the_forks])


def test_the_parent_hears_what_the_merge_of_a_subagent_left_out(main):
    team = [spec("helper", write("a.log", "theirs\n"), isolated=True)]
    ours = call("write_file", file_path="a.log", content="ours\n")
    model = Recording(turn(task("helper"), ours), DONE)
    told = results(racing(model, team).run("go", branch=main))
    assert told[0] == "report\n\nBoth sides changed these, and main keeps its own: a.log."


def test_an_isolated_subagent_that_conflicts_or_fails_changes_nothing(branch):
    failing = spec("failing", isolated=True) | {"model": Recording(write("f", "broken"))}
    team = [spec("slow", write("f", "theirs\n"), isolated=True), failing]
    ours = call("write_file", file_path="f", content="ours\n")
    model = Recording(write("f", "base\n"), turn(task("slow"), task("failing"), ours), READ, DONE)
    told = results(racing(model, team).run("go", branch=branch))
    assert ("conflicts" in told[1], "no turn 2" in told[2]) == (True, True)
    assert told[-1].split() == ["1", "ours"]


@pytest.mark.parametrize("isolated", [False, True])
def test_a_pause_in_a_subagent_resumes_on_each_fork_without_repeats(branch, isolated):
    ran = []
    count = tool(name="count")(lambda who: ran.append(who))
    guarded = turn(call("count", who="inner"), call("write_file", file_path="f", content="yes"))
    helper = spec("helper", write("g", "before"), guarded, isolated=isolated)
    reads = turn(call("read_file", file_path="f"), call("read_file", file_path="g"))
    model = Recording(turn(task("helper"), call("count", who="outer")), reads, DONE)
    agent = create_deep_agent(model, [count], subagents=[helper], interrupt_on=["write_file"])
    agent.run("go", branch=branch)
    paused = agent.run(Command("approve"), branch=branch)
    assert [(each.subagent, each.args["file_path"]) for each in paused.interrupts] == [
        ("helper", "f")
    ]
    pause = branch.head
    approved = results(agent.run(Command("approve"), branch=branch))
    rejected = results(agent.run(Command("reject"), branch=branch.repo.fork(pause, "fork")))
    branch.revert(pause)
    assert results(agent.run(Command("reject"), branch=branch)) == rejected
    assert ("yes" in approved[2], "No such file" in rejected[2]) == (True, True)
    assert "before" in approved[3] and "before" in rejected[3]
    assert sorted(ran) == ["inner", "outer"]


def waiting_team():
    helper = spec("helper", write("f", "before"), use("ls"), isolated=True)
    model = Recording(turn(task("helper")), READ, DONE)
    return create_deep_agent(model, subagents=[helper], interrupt_on=["ls"])


def test_the_fork_of_a_pause_goes_on_without_its_origin(repo, main, tmp_path):
    agent = waiting_team()
    agent.run("go", branch=main)
    origins, fork = repo.branches(), repo.fork(main, "fork")
    for each in origins:
        repo.discard(each)
    repo.gc(keep_days=0)
    repo.push(tmp_path / "remote", fork)
    (tmp_path / "other").mkdir()
    with Repo.open(tmp_path / "other") as other:
        other.pull(tmp_path / "remote")
        for branch in (fork, other.branch("fork")):
            report, read = results(agent.run(Command("approve"), branch=branch))
            assert (report, read.split()) == ("report", ["1", "before"])
            assert not branch.repo.fsck().problems


def test_a_pause_whose_subagent_is_not_in_the_store_is_an_error_and_no_damage(repo, main):
    agent = waiting_team()
    agent.run("go", branch=main)
    (own,) = (each for each in repo.branches() if each is not main)
    waited_at = own.head.id
    repo.discard(own, logged=False)
    core_of(repo).history.remove({bytes.fromhex(waited_at)})  # As when it was never pushed.
    assert "is gone" in results(agent.run(Command("approve"), branch=main))[0]
    assert repo.branches() == [main]


def test_a_killed_subagent_whose_branch_was_discarded_does_not_start_over(workspace):
    crash = tool(name="crash", effect="reversible")(lambda: die())
    helper = spec("helper", use("execute", command="echo once >> f"), use("crash"))
    model = Recording(turn(task("helper")), READ, DONE)
    agent = create_deep_agent(model, [crash], subagents=[helper])
    with killed(workspace, agent) as repo:
        repo.discard(repo.branches()[-1])
        told = results(agent.run(branch=repo.branch()))
    assert ("is gone" in told[0], told[1].split()) == (True, ["1", "once"])


def test_a_new_prompt_tells_the_model_that_a_subagent_had_begun():
    agent = waiting_team()
    told = results(agent.run("Never mind", branch=agent.run("go").branch))[0]
    assert "Not run" in told and "had begun" in told


def test_a_fork_in_the_middle_of_a_task_has_the_files_so_far(branch):
    helper = spec("helper", write("f", "one"), edit("one", "two"))
    agent = create_deep_agent(Recording(turn(task("helper")), READ, DONE), subagents=[helper])
    agent.run("go", branch=branch)
    told = results(agent.run(branch=branch.repo.fork(steps(branch, "subagent_tool")[0], "fork")))
    assert ("Not run" in told[0], told[1].split()) == (True, ["1", "one"])
    assert "had begun" in told[0]


@pytest.mark.parametrize("isolated", [False, True])
def test_a_killed_subagent_carries_on_from_its_last_step(workspace, isolated):
    crash = tool(name="crash", effect="reversible")(lambda: die())
    helper = spec(
        "helper", use("execute", command="echo once >> f"), use("crash"), isolated=isolated
    )
    model = Recording(turn(task("helper")), READ, DONE)
    agent = create_deep_agent(model, [crash], subagents=[helper])
    with killed(workspace, agent) as repo:
        told = results(agent.run(branch=repo.branch()))
    assert (told[0], told[1].split()) == ("report", ["1", "once"])
    assert [each.turn for each in helper["model"].requests] == [2]


def test_reverting_the_parent_undoes_a_subagents_write_to_disk(main, tmp_path):
    model, start = Recording(turn(task("helper")), DONE), main.head
    team = [spec("helper", write("/new", "x"))]
    create_deep_agent(model, subagents=team, backend=FilesystemBackend(tmp_path)).run(
        "go", branch=main
    )
    assert (tmp_path / "new").exists()
    main.revert(start)
    assert not (tmp_path / "new").exists()


def test_an_unknown_type_and_a_step_limit_are_errors_for_the_model():
    team = [spec("busy", *[use("ls")] * 5)]
    agent = create_deep_agent(Recording(turn(task("nobody"), task("busy")), DONE), subagents=team)
    unknown, limited = results(agent.run("go", max_steps=3))
    assert ("busy, general-purpose" in unknown, "step limit" in limited) == (True, True)


@pytest.mark.parametrize(
    ("team", "message"),
    [
        (["helper"], "Subagent 1 must be a dict"),
        ([{"name": "a", "system_prompt": "p"}], "'a' needs a text as its 'description'"),
        ([spec("a", prompt="p")], "'a' has the unknown key 'prompt'"),
        ([spec("a"), spec("a")], "Two subagents are named 'a'"),
        ([spec("a~b")], "'a~b' needs a name"),
        (
            [spec("a", tools=[tool(name="ls")(lambda: 1)] * 2)],
            "'a': There are two tools named 'ls'",
        ),
        ([spec("a", isolated=True)], "'a': It cannot be isolated"),
    ],
)
def test_a_wrong_spec_is_refused_by_name(team, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        create_deep_agent(Recording(DONE), subagents=team, backend=FilesystemBackend(tmp_path))
