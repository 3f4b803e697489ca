"""Only the models are scripted: each makes the calls that its prompt lists."""

import pytest

from forkback import (
    AsyncSubAgent,
    Command,
    ContextLimits,
    FilesystemBackend,
    Permissions,
    Repo,
    create_deep_agent,
    tool,
)
from forkback.errors import UsageError
from forkback.meta import LocalExecutor
from forkback.repo.repo import core_of, existing
from forkback.runs.record import status_of
from forkback.testing import ScriptedModel
from tests.support.agents import call, die, killed, results, steps
from tests.support.files import sh
from tests.support.hosted import follow_plan, gate, model, plan, publish, wait_for
from tests.support.serving import TOKENS
from tests.support.waiting import host_processes, unique_sleep, wait_until

TASK = "worker-1.1"
LIST = call("list_async_tasks")
CANCEL = call("cancel_async_task", task_id=TASK)


def start(*turns):
    return call("start_async_task", description=plan(*turns), subagent_type="worker")


def check(**options):
    return call("check_async_task", task_id=TASK, **options)


def update(message):
    return call("update_async_task", task_id=TASK, message=message)


def write(path, content):
    return call("write_file", file_path=path, content=content)


def parent(*tools, model=model, spec=None, **options):
    spec = spec or {}
    spec = spec if spec.keys() & {"url", "agent"} else {"system_prompt": "Work.", **spec}
    worker = AsyncSubAgent(name="worker", description="Works.", **spec)
    return create_deep_agent(model, [wait_for, publish, *tools], subagents=[worker], **options)


class Talk:
    def __init__(self, agent, branch):
        self.agent, self.branch = agent, branch

    def __call__(self, *turns) -> str:
        """The result of the last call."""
        self.result = self.agent.run(plan(*turns), branch=self.branch)
        self.branch = self.result.branch
        return results(self.result)[-1]

    def until(self, status):
        wait_until(lambda: f"{TASK}: {status}" in self(LIST))

    @property
    def task(self):
        return existing(self.branch.repo, self.result.state["async_tasks"][TASK]["branch"])


@pytest.fixture(params=["here", "executor", "server"])
def anywhere(request, main, monkeypatch):
    """A conversation whose tasks run in each of the places that they can."""
    spec = {"executor": LocalExecutor()} if request.param == "executor" else {}
    if request.param == "server":
        monkeypatch.setenv("FORKBACK_TOKEN", TOKENS["ann"])
        spec = {"url": request.getfixturevalue("server").url}
    return Talk(parent(spec=spec), main)


def test_a_task_is_steered_then_diffed_and_merged(anywhere, main, tmp_path):
    say, edit = anywhere, "sed -i s/Hello/Howdy/ src/app.py; echo 1 >> n; chmod +x n"
    assert say(start(edit, gate(tmp_path / "a"), gate(tmp_path / "b"))) == f"Started {TASK}."
    assert say(update("mind the tests")) == "Sent."
    assert (
        say(check(merge=True)) == f"{TASK}: running.\nNothing was merged, as it is still at work."
    )
    (tmp_path / "a").touch(), (tmp_path / "b").touch()
    say.until("done")
    report = say("echo ours >> README.md", check(diff=True))
    assert "mind the tests" in report and '+    return f"Howdy' in report and "ours" not in report
    assert "Howdy" not in sh(main, "cat src/app.py")

    assert say(check(merge=True)).endswith("Its changes are merged.")
    assert sh(main, "grep -c Howdy src/app.py; tail -1 README.md; test -x n").split() == [
        "1",
        "ours",
    ]
    say(update(plan("echo 2 >> n")))
    say.until("done")
    assert say(check(merge=True), "cat n") == "1\n2"

    say(update(plan("echo theirs > n")))
    say.until("done")
    assert "Nothing was merged" in say("echo ours > n", check(merge=True))
    assert sh(main, "cat n").strip() == "ours"


def test_a_cancel_and_a_revert_end_its_processes(anywhere, main):
    say, before = anywhere, main.head
    for end in (lambda: say(CANCEL), lambda: main.revert(before).notices[0]):
        behind, ahead = unique_sleep(), unique_sleep()
        say(start(f"{behind} &", ahead))
        wait_until(lambda ahead=ahead: host_processes(ahead))
        assert end().startswith((f"{TASK}: cancelled.", "Undone"))
        wait_until(lambda both=(behind, ahead): not any(map(host_processes, both)))
        main.revert(before)
    assert say(LIST) == "There are no background tasks."


def test_a_fork_shares_a_task_until_it_would_change_it(anywhere, repo, main, tmp_path):
    say = anywhere
    say(start(gate(tmp_path / "a")))
    after = main.head
    reader, steerer, quitter = (Talk(say.agent, repo.fork(main, name)) for name in "abc")
    assert "its own copy" in steerer(update("for the copy"))
    assert "It goes on for main" in quitter(CANCEL)
    say("true")
    main.revert(after)  # Which is later than the start, so the task goes on.
    assert say(check()) == f"{TASK}: running."

    (tmp_path / "a").touch()
    for each in (say, reader, steerer):
        each.until("done")
    assert say(check()) == reader(check()) == f"{TASK}: done.\nopen"
    assert "for the copy" in steerer(check())
    assert quitter(check()).startswith(f"{TASK}: cancelled.")


def test_another_process_reverts_and_the_work_is_kept(main, cli):
    say, before, lasting = Talk(parent(), main), main.head, unique_sleep()
    say(start("echo work > kept", lasting))
    wait_until(lambda: host_processes(lasting))
    assert "Undone" in cli("revert", "main", before.id).stderr
    assert not host_processes(lasting) and status_of(say.task) == "cancelled"
    assert sh(say.task, "cat kept").strip() == "work"


def test_a_person_decides_on_its_calls(tmp_path):
    say = Talk(parent(interrupt_on=["publish"]), None)
    say(start(call("publish", path=str(tmp_path / "out"))))
    say.until("paused")
    say(check())
    (waiting,) = say.result.interrupts
    assert (waiting.name, waiting.subagent) == ("publish", "worker")
    fork = Talk(say.agent, say.branch.repo.fork(say.branch, "fork"))
    say.agent.run(Command("reject"), branch=fork.branch)
    fork.until("done")
    assert "rejected" in fork(check()) and not (tmp_path / "out").exists()
    say.agent.run(Command("approve"), branch=say.branch)
    say.until("done")
    assert (tmp_path / "out").read_text() == "published\n"


def test_tasks_in_memory_survive_compaction():
    def summarising(messages):
        return (
            {"text": "Summary."} if "Call no tool" in messages[-1].text else follow_plan(messages)
        )

    limits = ContextLimits(window=8000)
    say = Talk(parent(model=ScriptedModel(summarising), context_limits=limits), None)
    say(start(write("/notes.md", "tides\n")))
    while not steps(say.branch, "compact"):
        say(write("/filler", "word " * 500))
    say.until("done")
    assert "+++ b/notes.md" in say(check(diff=True, merge=True))
    assert say.result.files["/notes.md"] == b"tides\n"


@pytest.mark.parametrize("spec", [{}, {"executor": LocalExecutor()}], ids=["here", "executor"])
def test_a_task_goes_on_after_its_process_is_killed(workspace, tmp_path, spec):
    @tool(effect="reversible")
    def crash() -> None:
        wait_until((tmp_path / "started").exists)
        die()

    def started() -> None:
        (tmp_path / "started").touch()

    agent = parent(crash, started, spec=spec)
    task = start("echo once >> n", call("crash"), "cat n")
    prompt = plan(task, call("started"), gate(tmp_path / "never"))
    with killed(workspace, agent, prompt) as repo:
        say = Talk(agent, repo.branch("main"))
        say.until("done")
        assert say(check()).endswith("\nonce")
        assert len(repo.branches()) == 2


def test_closing_the_repo_sets_a_task_aside_and_the_model_learns_of_its_end(workspace, tmp_path):
    agent = parent()
    with Repo.open(workspace) as repo:
        Talk(agent, repo.branch())(start(gate(tmp_path / "a")))
    with Repo.open(workspace) as repo:
        say = Talk(agent, repo.branch())
        say(call("ls"))
        (tmp_path / "a").touch()
        wait_until(lambda: status_of(say.task) == "done")
        say(call("ls"))
        assert f"{TASK} is now: done" in say.result.output


def test_a_pulled_task_waits_for_an_update(repo, main, tmp_path):
    agent = parent(spec={"permissions": Permissions(read_only=["src"])})
    Talk(agent, main)(start(gate(tmp_path / "a")))
    repo.push(tmp_path / "remote", "main", yes=True)
    (tmp_path / "elsewhere").mkdir()
    with Repo.open(tmp_path / "elsewhere") as other:
        other.pull(tmp_path / "remote")
        say = Talk(agent, other.branch())
        assert say(check()).startswith(f"{TASK}: cancelled.")
        say(update(plan("touch src/new")))
        say.until("done")
        assert "Exit code 1" in say(check())


def test_mistakes_and_the_limit_are_told_to_the_model(tmp_path):
    say = Talk(parent(), None)
    assert "The tasks are: none" in say(check())
    assert "The types are: worker" in say(
        call("start_async_task", description="x", subagent_type="y")
    )
    assert "20 tasks are unfinished" in say([start(gate(tmp_path / "a"))] * 21)
    assert len(say.result.state["async_tasks"]) == 20
    say.branch.repo.close()


def test_trouble_with_a_server_is_told_and_no_token_is_recorded(server, monkeypatch):
    say = Talk(parent(spec={"url": server.url, "token_variable": "THEIR_TOKEN"}), None)
    assert "Set THEIR_TOKEN" in say(start("true"))
    monkeypatch.setenv("THEIR_TOKEN", "not the one")
    assert "valid token" in say(start("true"))
    monkeypatch.setenv("THEIR_TOKEN", TOKENS["bob"])
    assert "Started" in say(start(call("ls")))
    history = core_of(say.branch).history
    assert not any(b"token-of" in history.body(each) for each in history.ancestry(say.branch.head))


def test_bad_specs_are_refused(tmp_path):
    for spec, options, cause in [
        ({"url": "ftp://host"}, {}, "needs a url="),
        ({"url": "http://ann:secret@host"}, {}, "no password"),
        ({"url": "http://host", "system_prompt": "x"}, {}, "exactly one of"),
        ({"url": "http://host", "executor": LocalExecutor()}, {}, "no use for executor="),
        ({"executor": LocalExecutor()}, {"interrupt_on": ["publish"]}, "No approval"),
        ({}, {"backend": FilesystemBackend(tmp_path)}, "does not fork"),
    ]:
        with pytest.raises(UsageError, match=cause):
            parent(spec=spec, **options)


def test_a_decision_that_another_fork_made_first_is_said_to_be_unused(main):
    say = Talk(parent(spec={"interrupt_on": ["write_file"]}), main)
    say(start(write("f", "x")))
    wait_until(lambda: status_of(say.task) == "paused")
    say(check())
    fork = main.repo.fork(main, "fork")
    approved = say.agent.run(Command("approve"), branch=main)
    assert "paused" not in approved.messages[-2].text
    say.until("done")
    with pytest.warns(UserWarning, match="no longer waited for a decision on write_file"):
        assert "not used" in results(say.agent.run(Command("reject"), branch=fork))[-1]
