import pytest
from msgspec.structs import replace

from forkback import Permissions, ToolRuntime, create_deep_agent, tool
from forkback.errors import UsageError
from forkback.meta import Budget, counterfactual, optimize
from forkback.trace.messages import Usage
from tests.support.agents import DONE, Recording, call, steps, turn, use
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.servers import count, start_counter

new_prefix = pytest.mark.prefix_moves("the change is to the prompt or the tools")


class Worker(Recording):
    """Plays its turns, and then writes the results that it saw to a file."""

    def __init__(self, *turns):
        def play(messages):
            made = sum(each.role == "assistant" for each in messages)
            seen = " ".join(each.text for each in messages if each.role == "tool")
            report = use("write_file", file_path="seen", content=seen)
            return [*turns, report][made] if made <= len(turns) else DONE

        super().__init__(play)

    async def respond(self, request, on_text):
        return replace(await super().respond(request, on_text), usage=Usage(90, 10))


def pricing(answer):
    def price(item: str = "") -> str:
        return answer(item) if callable(answer) else answer

    return price


def record(branch, *turns, tools=None, prompt="go", **options):
    model = Worker(*turns)
    agent = create_deep_agent(model, tools or [pricing("old")], **options)
    agent.run(prompt, branch=branch)
    model.requests.clear()
    return agent, model


def test_a_changed_tool_runs_live_and_no_earlier_or_neighbouring_call_does(repo, main):
    sent = []

    def send() -> None:
        sent.append(1)

    both = turn(call("send"), call("price"), call("send"))
    turns = use("execute", command="echo once >> log.txt"), both
    agent, model = record(main, *turns, tools=[send, pricing("old")])
    head = main.head
    found = counterfactual(agent, main, tools=[send, pricing("new")], check="grep new seen")
    assert (found.original.score, found.replay.score, len(sent)) == (0, 1, 2)
    assert found.step.event.message.name == "price" and main.head == head
    assert [each.turn for each in model.requests] == [2, 3]
    assert (found.saved.calls, found.saved.tokens) == (2, 200)
    assert 0 < found.saved.seconds < found.original.spent.seconds
    assert ["calls", "4", "2", "2"] in [line.split() for line in str(found).splitlines()]
    replay = repo.branch(found.replay.branch)
    assert sh(replay, "cat log.txt").split() == ["once"]
    assert steps(replay, "note")[0].event.data["step"] == found.step.id


def test_what_the_old_tool_wrote_is_not_inherited(main):
    def writing(name):
        def make(runtime: ToolRuntime) -> None:
            runtime.write_text(name, "")

        return make

    both = turn(call("make"), call("execute", command="sleep 0.1; echo x >> log.txt"))
    agent, _ = record(main, both, tools=[writing("old")])
    check = "ls new && ! ls old && test $(wc -l < log.txt) = 1"
    assert counterfactual(agent, main, tools=[writing("new")], check=check).replay.score == 1


def test_a_replaced_result_keeps_the_files_and_processes_of_its_turn(repo, main):
    needs("criu")
    start_counter(main)
    add = call("execute", command="curl -s localhost:8000/add")
    agent, model = record(main, turn(add, add))
    what_if = (steps(main, "tool")[0], "banana")
    found = counterfactual(agent, main, replace=what_if, check="grep 'banana 2' seen")
    assert (found.replay.score, len(model.requests)) == (1, 2)
    assert count(repo.branch(found.replay.branch)) == 2


def test_later_prompts_commands_and_permissions_are_repeated(repo, main):
    agent, _ = record(main, prompt="first")
    agent.run("second", branch=main)
    main.exec("echo $WORD > mine", env={"WORD": "hello"})
    main.restrict(Permissions(read_only=["src"]))
    main.post("hurry", by="boss")
    agent.run("third", branch=main)
    what_if = (steps(main, "user")[1], "other")
    found = counterfactual(agent, main, replace=what_if, check="grep hello mine && ! touch src/x")
    said = steps(repo.branch(found.replay.branch), "user")
    assert [each.event.message.text for each in said] == ["first", "other", "third"]
    assert (found.replay.score, found.saved.calls) == (1, 2)
    assert "Not repeated" in found.replay.notices[0] and "hurry" in found.replay.notices[0]


@new_prefix
def test_a_change_to_what_the_model_is_sent_affects_its_first_turn_or_the_one_named(main):
    agent, model = record(main, use("price"))
    turns = steps(main, "model")
    renamed = tool(name="cost")(pricing("old"))
    for change in ({"tools": [renamed]}, {"system_prompt": "Be terse."}):
        found = counterfactual(agent, main, check="true", **change)
        assert (found.step, found.saved.calls, found.replay.spent.calls) == (turns[0], 0, 3)
    assert model.requests[-1].system.startswith("Be terse.")
    other = Worker(use("price"))
    found = counterfactual(agent, main, check="true", model=other, since=turns[1])
    assert [each.turn for each in other.requests] == [1, 2]


def test_a_change_reaches_only_the_subagents_that_it_concerns(main):
    def spec(name, first):
        model = Recording(first, DONE)
        return {"name": name, "description": "d", "system_prompt": "p", "model": model}

    team = [spec("looker", use("ls")), spec("buyer", use("price"))]
    tasks = [use("task", description="x", subagent_type=each["name"]) for each in team]
    agent, _ = record(main, *tasks, subagents=team)
    for change in ({"tools": [pricing("new")]}, {"subagents": [team[0], spec("buyer", use("ls"))]}):
        found = counterfactual(agent, main, check="true", **change)
        assert found.step == steps(main, "tool")[1]
        assert (found.saved.calls, found.replay.spent.calls) == (4, 4)


def test_a_change_that_affects_nothing_calls_no_model(main):
    agent, model = record(main)
    found = counterfactual(agent, main, tools=[pricing("new")], check="ls seen")
    assert (found.step, model.requests, found.replay.output) == (None, [], "done")
    assert found.saved == found.original.spent


def test_what_cannot_be_replayed_is_refused_before_any_fork(repo, main):
    agent, _ = record(main, use("price"))
    result, empty = steps(main, "tool")[0], repo.branch("empty")
    for bad, cause in [
        ({}, "Nothing is changed"),
        ({"modle": "x"}, "no 'modle'"),
        ({"replace": "text"}, "a pair"),
        ({"replace": (steps(main, "model")[0], "x")}, "type 'model'"),
        ({"replace": (empty.head, "x")}, "no step of the run"),
        ({"replace": (result, "x"), "system_prompt": "y"}, "never come"),
    ]:
        with pytest.raises(UsageError, match=cause):
            counterfactual(agent, main, check="true", **bad)
    with pytest.raises(UsageError, match="no conversation"):
        counterfactual(agent, empty, check="true", system_prompt="y")
    assert len(repo.branches()) == 2


@pytest.fixture
def shop(repo):
    """An agent whose tool knows only the price of tea, with a run for each of three items."""

    def play(messages):
        report = use("write_file", file_path="seen", content=messages[-1].text)
        return {1: use("price", item=messages[0].text), 3: report}.get(len(messages), DONE)

    agent = create_deep_agent(Recording(play), knowing("tea")["tools"])
    runs = {agent.run(item, branch=repo.branch(item)).branch: "grep yes seen" for item in ITEMS}
    return agent, runs


ITEMS = ("tea", "jam", "egg")


def knowing(*items):
    return {"tools": [pricing(lambda item: "yes" if item in items else "no")]}


def test_an_edit_is_kept_only_if_it_fixes_a_run_and_breaks_none(repo, shop):
    edits = [knowing("tea"), knowing("jam", "egg"), {"typo": 1}, knowing("tea", "jam")]
    edits += [knowing("tea", "egg"), knowing(*ITEMS), knowing()]
    found = optimize(*shop, edits)
    assert [each.kept for each in found.trials] == [False, False, False, True, False, True]
    assert "breaks tea" in found.trials[1].reason and "breaks jam" in found.trials[4].reason
    assert len(found.trials[0].replays) == 2  # It fixed nothing, so the passing run was spared.
    assert not found.failing and found.agent.arguments["tools"] == edits[5]["tools"]
    assert repo.resolve(found.outcomes[repo.branch("egg")].branch).event.data == {"kept": True}


def test_a_proposer_sees_the_failures_and_the_budget_stops_it(shop):
    def propose(so_far):
        return knowing("tea", *(run.name for run in so_far.failing))

    found = optimize(*shop, propose, budget=Budget(steps=5))
    assert [(each.kept, "budget" in each.reason) for each in found.trials] == [(False, True)]
    assert found.agent is shop[0]
    assert not optimize(*shop, propose).failing
