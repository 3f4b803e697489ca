"""Self-rewind in real sandboxes. Only the model is scripted."""

import runpy
from pathlib import Path

from forkback import create_deep_agent
from forkback.meta import Rewind, supervise
from tests.support.agents import DONE, Recording, call, results, steps, turn, use
from tests.support.waiting import host_processes, unique_sleep


def rewinding(*turns, **options):
    """Plays the turns in the order that it is asked, as a rewind takes the turn's number back."""
    script = iter(turns)
    model = Recording(lambda _: next(script))
    return create_deep_agent(model, middleware=[Rewind()], **options)


def test_a_dead_end_leaves_only_its_note(repo, main):
    sleep = unique_sleep()

    def page() -> str:
        return "paged"

    agent = rewinding(
        use("execute", command="touch kept"),
        use("execute", command=f"touch wrong; echo noise; {sleep} &> /dev/null &"),
        use("page"),
        use("rewind", turn=2, note="wrong is no use"),
        use("execute", command="ls kept wrong 2>&-; true"),
        DONE,
        tools=[page],
    )
    result = agent.run("go", branch=main)
    assert result.output == "done"
    assert results(result)[1].split() == ["kept", "[turn", "2]"]
    conversation = "\n".join(each.text for each in result.messages)
    assert "wrong is no use" in conversation and "noise" not in conversation
    assert "page" in result.messages[3].text  # What no revert can take back is listed.
    assert not host_processes(sleep)
    (record,) = steps(main, "note")
    assert repo.fork(record.event.data["left"], "dead-end").exec("ls wrong").exit_code == 0


def test_earlier_lessons_and_notes_outlast_a_rewind(main):
    def hear() -> None:
        main.post("Use tabs.", by="supervisor")

    agent = rewinding(
        use("hear"),
        use("ls"),
        use("rewind", turn=2, note="first lesson"),
        use("rewind", turn=1, note="second lesson"),
        DONE,
        tools=[hear],
    )
    _, note, _ = agent.run("go", branch=main).messages
    places = [note.text.index(each) for each in ("Use tabs.", "first lesson", "second lesson")]
    assert places == sorted(places)


def test_what_others_did_cannot_be_taken_back(main):
    rewinding(use("ls"), DONE).run("first", branch=main)
    agent = rewinding(
        use("ls"),
        turn(
            call("rewind", turn=1, note="n"),
            call("rewind", turn=9, note="n"),
            call("rewind", turn=3, note=" "),
        ),
        use("task", description="try"),
        use("rewind", turn=1, note="n"),
        DONE,
        DONE,
    )
    result = agent.run("second", branch=main)
    past, future, empty = results(result)[2:5]
    assert "what others said or did before turn 3" in past
    assert "no earlier turn 9" in future and "note is empty" in empty
    asked = agent.arguments["model"].requests
    assert "A subagent cannot rewind" in asked[4].messages[-1].text
    assert steps(main, "note") == []


def test_turns_that_were_taken_back_count_towards_the_limit():
    model = Recording(
        lambda messages: (
            use("rewind", turn=1, note="again") if messages[-1].role == "tool" else use("ls")
        )
    )
    result = create_deep_agent(model, middleware=[Rewind()]).run("go", max_steps=6)
    assert (result.status, len(model.requests)) == ("limit", 6)


def test_a_supervised_worker_can_rewind(main):
    agent = rewinding(
        use("execute", command="touch wrong"),
        use("rewind", turn=1, note="no"),
        use("execute", command="touch right"),
        DONE,
    )
    supervise({"a": (agent, "go")}, lambda _: None, branch=main)
    assert main.exec("ls right wrong 2>&-").output == "right\n"


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/rewind.py"), run_name="__main__")
    shown = capsys.readouterr().out
    assert "arithmetic" not in shown and "left yourself this note" in shown
    assert shown.endswith("12.5\n")
