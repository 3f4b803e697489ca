"""Supervised workers in real sandboxes. Only the models are scripted."""

import asyncio
import runpy
import threading
from pathlib import Path

import pytest

from forkback import ForkbackError, create_deep_agent
from forkback.meta import Budget, BudgetError, asupervise, supervise
from tests.support.agents import DONE, Recording, call, steps, turn, use
from tests.support.waiting import host_processes, unique_sleep, wait_until


def sh(command):
    return use("execute", command=command)


def worker(*turns, **options):
    return create_deep_agent(Recording(*turns), **options), "Do it."


def heeding(hint, before, after):
    """A worker that runs one command, and another once it has read the hint."""

    def script(messages):
        if messages[-1].role == "tool" or messages[-1].text == "done":
            return DONE
        return sh(after if any(hint in each.text for each in messages) else before)

    return worker(script)


def allow(situation):
    pass


def decisions(result):
    notes = steps(result.decisions, "note")
    return [(each.event.data["decision"], each.event.data["worker"]) for each in notes]


def statuses(result):
    return {name: each.status for name, each in result.workers.items()}


def said(result, name):
    """All that the worker's conversation holds."""
    kinds = ("user", "tool")
    return "\n".join(s.event.message.text for s in result.workers[name].steps() if s.type in kinds)


def test_work_is_merged_as_one_step_and_watching_costs_no_token(repo, main):
    alone = worker(sh("echo a > a"), DONE)
    alone[0].run(alone[1], branch=repo.fork(main, "alone"))
    team = {"a": worker(sh("echo a > a"), DONE), "b": worker(sh("echo b > b"), DONE)}
    seen, start = [], main.head

    def watch(situation):
        if situation.worker == "a":
            seen.append((situation.kind, situation.args, situation.workers["a"].diff()))

    result = supervise(team, watch, branch=main)
    assert seen[0] == ("intent", {"command": "echo a > a"}, "")
    assert seen[1][0] == "done" and "+a" in seen[1][2]
    watched, unwatched = (
        [
            (each.system, each.tools, list(each.messages))
            for each in agent.arguments["model"].requests
        ]
        for agent, _ in (team["a"], alone)
    )
    assert watched == unwatched
    assert statuses(result) == {"a": "merged", "b": "merged"}
    assert sorted(decisions(result)) == [
        *[("allow", "a")] * 2,
        *[("allow", "b")] * 2,
        ("merge", "a"),
        ("merge", "b"),
    ]
    assert repo.diff(start, main).paths == ("a", "b")
    assert main.head.parents[0] == start.id
    repo.undo()
    assert main.head == start
    assert "alone" in repo.undo().summary  # The merge was its only operation.


def test_deny_edit_tell_and_skip(main):
    def judge(situation):
        assert situation.tool != "ls"
        if situation.args == {"command": "rm README.md"}:
            situation.deny("We need it.")
        elif situation.args == {"command": "echo draft > out"}:
            situation.edit({"command": "echo final > out"})
            situation.tell("Be brief.")

    team = {"a": worker(sh("rm README.md"), use("ls"), sh("echo draft > out"), DONE)}
    result = supervise(team, judge, branch=main, skip=["ls"])
    assert main.exec("test -e README.md && cat out").output == "final\n"
    for text in ("denied this call. We need it.", "changed the arguments", "Be brief."):
        assert text in said(result, "a")
    assert [verb for verb, _ in decisions(result)] == ["deny", "edit", "tell", "allow", "merge"]


def test_a_subagents_calls_are_reviewed_too(main):
    helper = {"name": "helper", "description": "d", "system_prompt": "p"}
    helper["model"] = Recording(sh("rm README.md"), DONE)
    delegate = use("task", description="tidy", subagent_type="helper")

    def judge(situation):
        if situation.tool == "execute":
            situation.deny("No.")

    result = supervise({"a": worker(delegate, DONE, subagents=[helper])}, judge, branch=main)
    assert ("deny", "a") in decisions(result)
    assert main.exec("test -e README.md").exit_code == 0


@pytest.mark.parametrize("order", ["tell", "revert", "restart", "discard and restart"])
def test_a_worker_that_is_done_is_sent_back(main, order):
    def judge(situation):
        if situation.kind != "done" or "good" in situation.workers["a"].diff():
            return
        if order == "tell":
            situation.tell("Try harder.")
        elif order == "revert":
            situation.revert(situation.workers["a"].steps()[-1], "Try harder.")
        else:
            if order != "restart":
                situation.discard()
            situation.restart("Try harder.")

    team = {"a": heeding("Try harder.", "echo 1 > bad", "echo 1 > good")}
    result = supervise(team, judge, branch=main)
    assert main.exec("ls bad good 2>&-").output.split() == ["bad", "good"][order != "tell" :]
    assert said(result, "a").count("Do it.") == 1
    assert len(steps(result.workers["a"].branch, "tool")) == (2 if order == "tell" else 1)


def test_discard_ends_a_command_that_is_running(main):
    sleep = unique_sleep()

    async def judge(situation):
        if situation.kind == "done":
            await asyncio.to_thread(wait_until, lambda: host_processes(sleep))
            situation.discard("stuck")

    def once_it_runs(messages):
        return DONE if len(messages) > 1 else use("wait")

    def wait() -> None:
        wait_until(lambda: host_processes(sleep))

    team = {"stuck": worker(sh(f"touch x; {sleep}")), "b": worker(once_it_runs, tools=[wait])}
    result = supervise(team, judge, branch=main)
    assert statuses(result) == {"stuck": "discarded", "b": "merged"}
    assert not host_processes(sleep)
    assert main.exec("test -e x").exit_code == 1


def rivals():
    def change(word):
        first, later = f"sed -i 's/Says/{word}/' README.md", f"sed -i '3s/$/ {word}/' README.md"
        return heeding("were replaced", first, later)

    return {"a": change("Sings"), "b": change("Shouts")}


def test_edits_outside_the_workspace_are_joined_or_reported(main, tmp_path):
    (tmp_path / "f").write_text("".join(f"{number}\n" for number in range(1, 41)))
    team = {
        name: worker(sh(f"cd {tmp_path}; sed -i '{line}s/.*/{name}/' f; echo {name} > g"), DONE)
        for name, line in (("a", 1), ("b", 40))
    }
    result = supervise(team, allow, branch=main)
    assert main.exec(f"grep -h '[ab]' {tmp_path}/f {tmp_path}/g").output == "a\nb\na\n"
    [notice] = result.notices
    assert notice.startswith("b: ") and notice.endswith(f"{tmp_path}/g.")
    assert steps(result.decisions, "note")[-1].event.text == f"merge {notice}"


def test_an_overlap_is_told_once_and_a_conflict_loses_no_work(main):
    seen = []
    result = supervise(rivals(), seen.append, branch=main, skip=["execute"])
    overlap, conflict = (each for each in seen if each.kind != "done")
    assert overlap.detail == f"{overlap.other} also changed README.md:3"
    assert (conflict.kind, conflict.worker, conflict.detail) == ("conflict", "b", "README.md")
    assert statuses(result) == {"a": "merged", "b": "conflict"}
    assert main.exec("tail -1 README.md").output == "Sings hello.\n"
    assert result.workers["b"].branch.exec("tail -1 README.md").output == "Shouts hello.\n"
    assert decisions(result)[-1] == ("leave_out", "b")


def test_an_agent_supervises_and_mends_a_conflict_by_a_hand_over(main):
    def script(messages):
        if messages[-1].text.startswith("conflict of b"):
            assert "b (done) has changed: README.md:3" in messages[-1].text
            return turn(
                call("inspect", worker="b"),
                call("deny", reason="Not now."),
                call("revert", step="nonsense", hint="x"),
                call("hand_over", source="a", target="b"),
                call("tell", text="Mind the line."),
            )
        return {"text": "ok"}

    result = supervise(rivals(), create_deep_agent(Recording(script)), branch=main)
    assert main.exec("tail -1 README.md").output == "Sings hello. Shouts\n"
    assert statuses(result) == {"a": "merged", "b": "merged"}
    orders = [verb for verb, _ in decisions(result) if verb != "allow"]
    assert orders == ["hand_over", "tell", "merge", "merge"]
    replies = "\n".join(each.event.message.text for each in steps(result.decisions, "tool"))
    for text in ("+Shouts hello.", "no call to deny", "not the id of one of b's steps"):
        assert text in replies
    kinds = [each.event.data.get("kind") for each in steps(result.decisions, "note")]
    assert kinds.count("overlap") == 1  # Building on handed work is none.


def test_a_hand_over_brings_processes_and_stops_the_call_in_question(main):
    sleep, is_done = unique_sleep(), threading.Event()

    def wait() -> None:
        assert is_done.wait(20)

    def judge(situation):
        if (situation.kind, situation.worker) == ("done", "a"):
            is_done.set()
        if situation.args == {"command": "touch stale"}:
            situation.hand_over("a", "b")

    look = "cat /proc/[0-9]*/cmdline | tr '\\0' ' ' > seen"
    team = {
        "a": worker(sh(f"{sleep} &> /dev/null & sleep 0.1"), DONE),
        "b": worker(use("wait"), sh("touch stale"), sh(look), DONE, tools=[wait]),
    }
    supervise(team, judge, branch=main)
    assert sleep in main.exec("test ! -e stale && cat seen").output
    assert not host_processes(sleep)


def test_a_crash_or_a_pause_stops_no_other_worker(main):
    seen = []
    team = {
        "crashes": worker(sh("touch half")),
        "asks": worker(sh("touch risky"), interrupt_on={"execute": True}),
        "works": worker(sh("touch whole"), DONE),
    }
    result = supervise(team, seen.append, branch=main)
    assert statuses(result) == {"crashes": "failed", "asks": "paused", "works": "merged"}
    assert [each.detail[:10] for each in seen if each.kind == "failed"] == ["ModelError"]
    assert main.exec("ls half risky whole 2>&-").output == "whole\n"
    assert "half" in result.workers["crashes"].diff()


async def hangs(situation):
    situation.discard()  # An order counts only if the supervisor returns.
    await asyncio.Event().wait()


@pytest.mark.parametrize("policy", ["allow", "deny", "stop"])
@pytest.mark.parametrize(
    ("broken", "cause"),
    [(hangs, "no decision in"), (lambda _: 1 / 0, "ZeroDivision"), (lambda _: False, "returned")],
)
def test_a_broken_supervisor_meets_the_policy(repo, main, broken, cause, policy):
    team = {"a": worker(use("write_file", file_path="x", content="x"), DONE)}
    options = {"branch": main, "on_failure": policy, "timeout": 0.05 if broken is hangs else 20}
    start = main.head
    if policy == "stop":
        with pytest.raises(ForkbackError, match=f"{cause}.*nothing was merged"):
            supervise(team, broken, **options)
    else:
        failure = steps(supervise(team, broken, **options).decisions, "note")[0].event
        assert cause in failure.text and failure.data["policy"] == policy
    assert repo.diff(start, main).paths == (("x",) if policy == "allow" else ())


def test_one_budget_holds_for_the_workers_and_the_supervisor(main):
    model = Recording(lambda _: use("ls"))
    overseer = Recording(lambda _: {"text": "ok"})
    team = dict.fromkeys("ab", (create_deep_agent(model), "Go on for ever."))
    result = supervise(team, create_deep_agent(overseer), branch=main, budget=Budget(steps=9))
    assert overseer.requests and len(model.requests) + len(overseer.requests) == 9
    assert statuses(result) == {"a": "limit", "b": "limit"}
    assert isinstance(result.workers["a"].error, BudgetError)


def test_a_budget_of_time_ends_a_command(main):
    sleep = unique_sleep()
    result = supervise({"a": worker(sh(sleep))}, allow, branch=main, budget=Budget(seconds=0.5))
    assert statuses(result) == {"a": "limit"}
    assert not host_processes(sleep)


def test_endless_orders_come_to_an_end(main):
    def stubborn(situation):
        if situation.kind in ("failed", "conflict"):
            situation.restart(worker="crashes")

    crashing = Recording(lambda _: 1 / 0)
    team = rivals() | {"crashes": (create_deep_agent(crashing), "Do it.")}
    result = supervise(team, stubborn, branch=main, max_steps=3)
    assert statuses(result) == {"a": "merged", "b": "conflict", "crashes": "limit"}
    assert len(crashing.requests) == 3


def test_a_cancel_leaves_no_process_and_keeps_the_work(repo, main):
    behind, ahead = unique_sleep(), unique_sleep()
    team = {
        "a": worker(sh(f"{behind} &> /dev/null &"), DONE),
        "b": worker(sh(f"touch begun; {ahead}")),
    }

    async def cancel_midway():
        task = asyncio.create_task(asupervise(team, allow, branch=main))
        await asyncio.to_thread(
            wait_until, lambda: host_processes(behind) and host_processes(ahead)
        )
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    start = main.head
    asyncio.run(cancel_midway())
    assert not host_processes(behind) + host_processes(ahead)
    assert main.head == start
    (b,) = (each for each in repo.branches() if each.name.endswith("/b"))
    assert repo.diff(start, b).paths == ("begun",)


def test_bad_input_is_refused_before_any_fork(repo, main):
    good = {"workers": {"a": worker(DONE)}, "supervisor": allow, "branch": main}
    for change, message in [
        ({"workers": {}}, "workers is like"),
        ({"workers": {"a": "task"}}, "must be \\(agent"),
        ({"workers": {"a b": worker(DONE)}}, "needs a name"),
        ({"supervisor": "claude"}, "a function or an agent"),
        ({"branch": "main"}, "takes a branch"),
        ({"on_failure": "ignore"}, "on_failure is"),
        ({"timeout": 0}, "timeout is"),
        ({"max_steps": 0}, "max_steps must"),
        ({"skip": "ls"}, "skip is a list"),
        ({"budget": 5}, "not middleware"),
    ]:
        with pytest.raises(ForkbackError, match=message):
            supervise(**good | change)
    assert repo.branches() == [main]


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/supervise.py"), run_name="__main__")
    shown = capsys.readouterr().out
    assert "deny loud" in shown and "hand_over loud" in shown
    assert shown.endswith("HELLO, DEAR ADA!\n")
