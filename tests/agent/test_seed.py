"""A run that starts from a given history, files and state."""

import pytest

from forkback import CompositeBackend, FilesystemBackend, StateBackend, create_deep_agent
from forkback.errors import UsageError
from forkback.trace.messages import AssistantMessage, Text, ToolCall, ToolMessage, UserMessage
from tests.support.agents import DONE, Recording, results, use

HELLO = UserMessage((Text("hello"),))
WRITE = AssistantMessage((ToolCall("w", "write_file", {"file_path": "/a", "content": "a"}),))


def test_one_runs_messages_start_another_and_none_of_their_calls_run():
    model = Recording(use("write_file", file_path="/a", content="a"), DONE)
    first = create_deep_agent(model).run("write")
    model = Recording(DONE)
    second = create_deep_agent(model).run("again", history=first.messages)
    assert list(model.requests[0].messages)[:-1] == first.messages
    assert second.files == {}
    assert [step.type for step in second.branch.log()[:3]] == ["model", "user", "history"]


def test_a_call_with_no_result_gets_one_and_a_history_needs_no_prompt():
    result = create_deep_agent(Recording(DONE)).run(history=[HELLO, WRITE, HELLO, WRITE])
    assert [each.role for each in result.messages[:-1]] == ["user", "assistant", "tool"] * 2
    assert result.messages[2].is_error and result.files == {}


def test_a_history_closes_the_calls_that_wait():
    agent = create_deep_agent(Recording(use("ls"), DONE), interrupt_on=["ls"])
    result = agent.run(history=[HELLO], branch=agent.run("look").branch)
    assert [each.role for each in result.messages[2:]] == ["tool", "user", "assistant"]


def test_files_are_there_before_skills_and_memory_are_read():
    model = Recording(DONE)
    files = {
        "AGENTS.md": "Use tabs.",
        "/skills/tea/SKILL.md": "---\nname: tea\ndescription: Brews tea\n---\n",
        "/blob": b"\xff\0",
    }
    agent = create_deep_agent(model, memory=True, skills=["/skills"])
    result = agent.run("go", files=files, state={"self": [1]})
    assert "Use tabs." in model.requests[0].system and "Brews tea" in model.requests[0].system
    assert result.files["/blob"] == b"\xff\0" and result.state == {"self": [1]}


def test_a_sandbox_gets_the_files_and_a_fork_has_them_with_the_history(repo, main, workspace):
    agent = create_deep_agent(Recording(use("execute", command="cat data/a.txt"), DONE))
    result = agent.run("go", branch=main, history=[HELLO], files={"data/a.txt": "one"})
    again = agent.run(branch=repo.fork("main~3", "again"))
    assert results(result) == results(again) == ["one"]
    assert again.messages[0] == HELLO and not (workspace / "data").exists()


def test_files_never_overwrite_the_users_own(workspace):
    backend = CompositeBackend(StateBackend(), {"/disk/": FilesystemBackend(workspace)})
    agent = create_deep_agent(Recording(DONE), backend=backend)
    with pytest.raises(UsageError, match=r"/disk/README\.md to a FilesystemBackend"):
        agent.run("go", files={"/a/../disk/README.md": ""})
    assert (workspace / "README.md").read_text()


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"history": [{"role": "user", "content": "hi"}]}, "forkback.trace.messages"),
        ({"history": [UserMessage("no parts")]}, "forkback.trace.messages"),
        ({"history": [HELLO, ToolMessage("x", "ls", ())]}, "Message 2 .* no such call"),
        ({"files": ["a"]}, "takes a dict"),
        ({"files": {"a": 1}}, "string or bytes"),
        ({"files": {"a": "a"}, "state": {"a": object()}}, "plain data"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(given, error):
    agent = create_deep_agent(Recording(DONE))
    branch = agent.run("go").branch
    head = branch.head
    with pytest.raises(UsageError, match=error):
        agent.run("again", branch=branch, **given)
    assert branch.head == head
