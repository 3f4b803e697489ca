from forkback import create_deep_agent, tool
from tests.support.agents import DONE, Recording, call, die, killed, results, steps, turn, use

work = tool(name="work", effect="reversible")(lambda: die() or "worked")


def plan(status):
    return call("write_todos", todos=[{"content": "Work", "status": status}])


def planner():
    model = Recording(turn(plan("pending")), use("work"), turn(plan("completed")), DONE)
    return create_deep_agent(model, [work], planning="required")


def test_a_required_plan_comes_first():
    model = Recording(
        use("work"), turn(plan("soon"), call("ls")), turn(plan("pending"), call("work")), DONE
    )
    told = results(create_deep_agent(model, [work], planning="required").run("go"))
    assert ["write_todos first" in each for each in told] == [True, False, True, False, False]
    assert told[-1] == "worked"


def test_by_default_a_plan_is_asked_for_but_not_required():
    model = Recording(use("work"), DONE)
    assert results(create_deep_agent(model, [work]).run("go")) == ["worked"]
    assert "write_todos" in model.requests[0].system


def test_a_fork_has_the_list_as_it_was():
    done = planner().run("go")
    fork = done.branch.repo.fork(steps(done.branch, "tool")[0], "fork")
    assert planner().run(branch=fork, max_steps=1).state["todos"][0]["status"] == "pending"
    assert done.state["todos"][0]["status"] == "completed"


def test_the_plan_survives_a_kill(workspace):
    with killed(workspace, planner()) as repo:
        assert results(planner().run(branch=repo.branch()))[1] == "worked"
