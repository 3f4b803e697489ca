import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from forkback import ToolRuntime, create_deep_agent, tool, wrap_tool_call
from forkback.agent.tools import as_tool
from forkback.errors import UsageError
from tests.support.agents import DONE, Recording, call, results, steps, turn, use


class Point(BaseModel):
    x: int


def test_the_schema_comes_from_the_signature():
    def search(query: Annotated[str, Field(description="Words")], rt: ToolRuntime, json: int = 5):
        """Search the web."""

    schema = as_tool(search).schema
    assert (schema.name, schema.description) == ("search", "Search the web.")
    assert schema.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "Words"},
            "json": {"type": "integer", "default": 5},
        },
    }


def test_arguments_are_typed_and_results_become_json():
    async def shift(point: Point, by: int) -> Point:
        return Point(x=point.x + by)

    agent = create_deep_agent(Recording(use("shift", point={"x": 1}), DONE), [partial(shift, by=2)])
    assert results(agent.run("go")) == ['{"x":3}']


def test_the_context_reaches_tools_and_is_neither_sent_nor_stored(main, forkback_home):
    @dataclass
    class User:
        token: str

    def measure(runtime: ToolRuntime[User]) -> int:
        return len(runtime.context.token)

    model = Recording(use("measure"), DONE)
    result = create_deep_agent(model, [measure]).run("go", branch=main, context=User("hunter22"))
    assert results(result) == ["8"]
    assert "hunter22" not in repr([(r.system, r.messages, r.tools) for r in model.requests])
    assert not any(b"hunter22" in f.read_bytes() for f in forkback_home.rglob("store.sqlite*"))


def remove_ticket(result: str) -> None:
    Path(result).unlink()


def test_a_revert_undoes_what_it_can_and_lists_the_rest(main, tmp_path):
    @tool(undo=remove_ticket)
    def open_ticket(title: str) -> str:
        (tmp_path / title).touch()
        return str(tmp_path / title)

    def send_mail() -> None: ...

    model = Recording(use("open_ticket", title="bug"), use("send_mail"), use("ls"), DONE)
    start = main.head
    create_deep_agent(model, [open_ticket, send_mail]).run("go", branch=main)
    effects = [step.event.effect for step in steps(main, "tool")]
    assert effects == ["compensable", "irreversible", "reversible"]
    assert (tmp_path / "bug").exists()
    notices = main.revert(start).notices
    assert not (tmp_path / "bug").exists()
    assert any("Irreversible" in each and "send_mail" in each for each in notices)


def ls() -> None: ...


def takes_a_lock(lock: type(ls)) -> None: ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: create_deep_agent(Recording(DONE), [ls, ls]), "two tools named 'ls'"),
        (lambda: create_deep_agent(Recording(DONE), ["search"]), "'search' is not a tool"),
        (lambda: create_deep_agent(Recording(DONE), ls), "tools must be a list"),
        (lambda: as_tool(lambda: 1), "not a valid tool name"),
        (lambda: as_tool(takes_a_lock), "takes_a_lock"),
        (lambda: tool(effect="safe"), "Unknown effect 'safe'"),
        (lambda: tool(effect="compensable"), "needs undo="),
        (lambda: tool(undo=lambda: 1), "top level of a module"),
    ],
)
def test_a_bad_tool_is_refused_at_once(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_each_try_of_a_retried_call_is_undone(main, tmp_path):
    @tool(undo=remove_ticket)
    def open_ticket() -> str:
        return tempfile.mkstemp(".ticket", dir=tmp_path)[1]

    twice = wrap_tool_call(lambda request, handler: handler(request) and handler(request))
    agent = create_deep_agent(
        Recording(use("open_ticket"), DONE), [open_ticket], middleware=[twice]
    )
    start = main.head
    agent.run("go", branch=main)
    assert len(list(tmp_path.glob("*.ticket"))) == 2
    main.revert(start)
    assert not list(tmp_path.glob("*.ticket"))


@pytest.mark.parametrize("value", [b"\xff", 1 << 80, "caf\udce9"], ids=["bytes", "int", "name"])
def test_a_result_that_no_undo_can_be_given_is_still_recorded(value):
    @tool(undo=remove_ticket)
    def open_ticket() -> object:
        return value

    with pytest.warns(UserWarning, match="open_ticket cannot be undone"):
        result = create_deep_agent(Recording(use("open_ticket"), DONE), [open_ticket]).run("go")
    assert result.output == "done" and not result.messages[2].is_error
    assert steps(result.branch, "tool")[0].event.effect == "irreversible"


def test_a_tool_of_the_users_own_replaces_the_built_in_one(main):
    def execute(query: str) -> str:
        """Run SQL."""
        return f"rows of {query}"

    model = Recording(use("execute", query="q"), DONE)
    helper = Recording(use("execute", command="echo shell"), DONE)
    other = {"name": "a", "description": "b", "system_prompt": "c", "tools": [], "model": helper}
    agent = create_deep_agent(model, [execute], subagents=[other])
    assert results(agent.run("go", branch=main)) == ["rows of q"]
    assert "fresh shell" not in model.requests[0].system

    delegate = Recording(use("task", description="go", subagent_type="a"), DONE)
    agent.override(model=delegate).run("go", branch=main.repo.branch("other"))
    assert helper.requests[1].messages[-1].text == "shell"


def test_parallel_updates_of_a_key_with_no_reducer_are_an_error_and_no_call_runs_twice():
    seen = []

    def note(text: str, runtime: ToolRuntime) -> str:
        seen.append(text)
        runtime.update(note=text)
        return text

    model = Recording(turn(call("note", text="a"), call("note", text="b")), DONE)
    agent = create_deep_agent(model, [note])
    branch = create_deep_agent(Recording(DONE)).run("hello").branch.repo.branch("notes")
    with pytest.raises(UsageError, match=r"note and note both updated 'note'.*reducer"):
        agent.run("go", branch=branch)
    result = agent.run(branch=branch)
    assert sorted(seen) == ["a", "b"]
    assert [text for text in results(result) if "not kept" not in text] == [result.state["note"]]


def test_calls_that_run_in_order_may_update_the_same_key():
    plans = [call("write_todos", todos=[{"content": text, "status": "pending"}]) for text in "ab"]
    result = create_deep_agent(Recording(turn(*plans), DONE)).run("go")
    assert result.state["todos"][0]["content"] == "b"
