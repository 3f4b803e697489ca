import pytest

from forkback import Command, create_deep_agent, tool
from forkback.errors import UsageError
from tests.support.agents import DONE, Recording, call, die, killed, results, turn, use


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


@pytest.fixture
def mailer(log):
    def record(to: str) -> str:
        with log.open("a") as file:
            print(to, file=file)
        return die() if to == "fatal" else f"ran {to}"

    def make(*turns, interrupt_on=("send",)):
        tools = [tool(name=name)(record) for name in ("send", "draft")]
        return create_deep_agent(Recording(*turns, DONE), tools, interrupt_on=interrupt_on)

    return make


@pytest.mark.parametrize(
    ("resume", "sent", "told"),
    [
        ("approve", ["ada"], "ran ada"),
        ({"decisions": [{"type": "approve"}]}, ["ada"], "ran ada"),
        ([{"type": "edit", "args": {"to": "bo"}}], ["bo"], "changed the arguments"),
        ({"type": "edit", "edited_action": {"name": "send", "args": {"to": "bo"}}}, ["bo"], "bo"),
        ({"type": "reject", "message": "Not yet."}, [], "Not yet."),
    ],
)
def test_each_decision(mailer, log, resume, sent, told):
    agent = mailer(turn(call("send", to="ada"), call("draft", to="cy")))
    paused = agent.run("go")
    assert (paused.status, results(paused)) == ("paused", ["ran cy"])
    assert [(each.name, each.args) for each in paused.interrupts] == [("send", {"to": "ada"})]
    assert agent.run(branch=paused.branch).interrupts == paused.interrupts
    done = agent.run(Command(resume=resume), branch=paused.branch)
    assert (done.output, done.interrupts) == ("done", [])
    assert told in results(done)[0]
    assert log.read_text().split() == ["cy", *sent]


def test_decisions_by_id(mailer, log):
    agent = mailer(turn(call("send", to="ada"), call("send", to="bo")))
    paused = agent.run("go")
    resume = {i.id: "approve" if i.args["to"] == "bo" else "reject" for i in paused.interrupts}
    agent.run(Command(resume=resume), branch=paused.branch)
    assert log.read_text() == "bo\n"


def test_an_approval_covers_one_call(mailer):
    agent = mailer(use("send", to="ada"), use("send", to="ada"))
    assert agent.run(Command("approve"), branch=agent.run("go").branch).status == "paused"


def test_a_new_prompt_abandons_the_waiting_call(mailer, log):
    agent = mailer(use("send", to="ada"))
    result = agent.run("Never mind", branch=agent.run("go").branch)
    assert ("Not run" in results(result)[0], result.interrupts, log.read_text()) == (True, [], "")


def test_an_agent_without_the_rule_still_heeds_a_rejection(mailer, log):
    paused = mailer(use("send", to="ada")).run("go")
    mailer({}, interrupt_on=()).run(Command("reject"), branch=paused.branch)
    assert log.read_text() == ""


def test_each_fork_of_a_pause_decides_for_itself_and_later_writes_wait():
    write = call("write_file", file_path="/a", content="one")
    edit = call("edit_file", file_path="/a", old_string="one", new_string="two")
    agent = create_deep_agent(Recording(turn(write, edit), DONE), interrupt_on=["write_file"])
    branch = agent.run("go").branch
    fork = branch.repo.fork(branch.head, "fork")
    assert agent.run(Command("reject"), branch=branch).files == {}
    assert agent.run(Command("approve"), branch=fork).files == {"/a": b"two"}


def test_a_pause_survives_a_kill(mailer, log, workspace):
    agent = mailer(turn(call("send", to="ada"), call("draft", to="fatal")))
    with killed(workspace, agent) as repo:
        assert agent.run(branch=repo.branch()).status == "paused"
        assert agent.run(Command("approve"), branch=repo.branch()).output == "done"
    assert log.read_text().split() == ["fatal", "ada"]


@pytest.mark.parametrize(
    ("resume", "message"),
    [
        ("maybe", "'maybe' is not a decision for send"),
        ({"type": "edit", "args": {}}, "'edit' is not a decision for send"),
        (["approve", "approve"], "Got 2 decisions.*send"),
        ({"abc": "approve"}, "id 'abc'"),
        ({}, "send .* needs a decision"),
        ({"type": "approve", "args": {"to": "bo"}}, "'args' does not belong"),
        (True, "send .* needs a decision"),
    ],
)
def test_a_decision_that_does_not_fit_changes_nothing(mailer, resume, message):
    rules = {"send": {"allowed_decisions": ["approve", "reject"]}, "draft": False}
    agent = mailer(use("send", to="ada"), interrupt_on=rules)
    branch = agent.run("go").branch
    head = branch.head
    with pytest.raises(UsageError, match=message):
        agent.run(Command(resume=resume), branch=branch)
    assert branch.head == head


def test_a_decision_with_nothing_waiting_is_refused(mailer):
    with pytest.raises(UsageError, match="No call waits"):
        mailer().run(Command("approve"), branch=mailer().run("go").branch)


@pytest.mark.parametrize("rules", [["sned"], "send", {"send": {"allowed_decisions": ["ok"]}}])
def test_a_bad_rule_is_refused_at_once(mailer, rules):
    with pytest.raises(UsageError, match=r"sned|send"):
        mailer(interrupt_on=rules)
