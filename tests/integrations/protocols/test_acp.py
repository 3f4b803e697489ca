"""`forkback acp`, with the official TypeScript SDK as the editor. Only the model is scripted."""

import base64
import json
import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from forkback import ForkbackError
from forkback.integrations.acp import AgentServerACP, run_acp
from forkback.trace.messages import Image
from tests.models.fake_provider import MODELS, FakeProvider
from tests.models.talk import noise, picture
from tests.support.agents import DONE, call, steps, turn, use
from tests.support.mcp import define, npm_server
from tests.support.programs import needs
from tests.support.waiting import host_processes, unique_sleep, wait_until

FORKBACK = Path(sys.executable).with_name("forkback")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(200_000)
EDIT = use("edit_file", file_path="README.md", old_string="hello", new_string="hi")
CUSTOM = '''
import json, os, subprocess
from forkback import create_deep_agent
from forkback.testing import ScriptedModel

def shout(text: str) -> str:
    """Make a noise."""
    print("noise from a tool", flush=True)
    os.write(1, b"noise from a library\\n")
    subprocess.run("echo noise from a child; cat", shell=True)
    return text.upper()

def script(messages):
    last = messages[-1]
    if last.role == "tool":
        return {"text": last.text}
    name, _, rest = last.text.partition(" ")
    return {"tool_calls": [{"name": name, "args": json.loads(rest)}]}

agent = create_deep_agent(ScriptedModel(script), [shout])

if __name__ == "__main__":
    from forkback.integrations.acp import AgentServerACP, run_acp

    other = ScriptedModel(lambda messages: {"text": "the other"})
    other.name = "other"
    run_acp(AgentServerACP(agent, models=[other]))
else:
    print("noise from an import", flush=True)
'''


class Editor:
    def __init__(self, workspace, command):
        bridge = [needs("node"), Path(__file__).with_name("editor.mjs"), needs("protocols")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*bridge, *command], cwd=workspace, **pipes)
        self.place = {"cwd": str(workspace), "mcpServers": []}
        self.updates, self.questions, self.answers, self.replies = [], [], [], {}
        self.ids = count(1)
        self.able = self.request("initialize", protocolVersion=1)["agentCapabilities"]

    def write(self, **line):
        print(json.dumps(line), file=self.process.stdin, flush=True)

    def begin(self, method, **params):
        self.write(id=(number := next(self.ids)), method=method, params=params)
        return number

    def finish(self, number):
        """The result, or the message of the error."""
        while number not in self.replies:
            event = json.loads(self.process.stdout.readline())
            assert "stray" not in event, event
            if "question" in event:
                self.questions.append(event["toolCall"])
                self.answer(event["question"], self.answers.pop(0))
            elif "update" in event:
                self.updates.append(event["update"])
            else:
                self.replies[event["id"]] = event.get("error") or event.get("result")
        return self.replies[number]

    def answer(self, question, choice):
        choice = choice() if callable(choice) else choice
        selected = {"outcome": "selected", "optionId": choice}
        self.write(question=question, outcome=selected if choice else {"outcome": "cancelled"})

    def request(self, method, **params):
        self.updates, self.questions = [], []
        return self.finish(self.begin(method, **params))

    def new(self, **params):
        return self.request("session/new", **self.place | params)["sessionId"]

    def say(self, session, words="go", *blocks, answers=()):
        self.answers = list(answers)
        prompt = [{"type": "text", "text": words}, *blocks]
        reply = self.request("session/prompt", sessionId=session, prompt=prompt)
        assert not self.answers, reply
        return reply if isinstance(reply, str) else reply["stopReason"]

    def shown(self, kind):
        return [each for each in self.updates if each["sessionUpdate"] == kind]

    def words(self, who="agent"):
        chunks = self.shown(f"{who}_message_chunk")
        return "".join(each["content"].get("text", "") for each in chunks)

    def calls(self):
        """Each tool call as it is last drawn, by its title."""
        drawn = {each["toolCallId"]: dict(each) for each in self.shown("tool_call")}
        for each in self.shown("tool_call_update"):
            drawn[each["toolCallId"]] |= each
        return {each["title"]: each for each in drawn.values()}

    def close(self):
        if self.process.returncode is None:
            assert "stray" not in self.process.communicate(timeout=30)[0]
            assert self.process.returncode == 0


@pytest.fixture
def start(workspace):
    editors = []

    def start(*flags, command=(FORKBACK, "acp")):
        editors.append(Editor(workspace, [*command, *flags]))
        return editors[-1]

    yield start
    for editor in editors:
        editor.close()


@pytest.fixture
def script(tmp_path):
    def write(*turns, name="script"):
        (tmp_path / name).write_text(json.dumps(turns))
        return f"script:{tmp_path / name}"

    return write


def diffs(tool_call):
    found = (each for each in tool_call["content"] if each["type"] == "diff")
    return {Path(each["path"]).name: (each.get("oldText"), each["newText"]) for each in found}


def test_a_turn_streams_and_accepted_changes_reach_the_workspace(start, script, workspace, repo):
    plan = use("write_todos", todos=[{"content": "Shorten it", "status": "in_progress"}])
    shell = use("execute", command=r"echo new > new.txt; printf '\0' > bin; rm src/*; echo '```'")
    editor = start("-m", script({"text": "On it. "} | plan, EDIT, shell, DONE, DONE))
    session, readme = editor.new(), workspace / "README.md"
    selection = {"uri": f"{workspace.as_uri()}/my%20notes.md#L3:3", "text": "Says hello."}
    blocks = (
        {"type": "resource", "resource": selection},
        {"type": "resource_link", "uri": readme.as_uri(), "name": "README.md"},
        {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()},
    )
    assert editor.say(session, "Shorten", *blocks, answers=["later"]) == "end_turn"
    message = steps(repo.branch(session), "user")[0].event.message
    assert f'from="{workspace}/my notes.md#L3:3">\nSays hello.' in message.text
    assert f"@{readme}" in message.text
    assert message.parts[-1] == Image("image/png", PNG)

    assert editor.words().startswith("On it. done")
    assert editor.shown("plan")[0]["entries"][0]["content"] == "Shorten it"
    _, edit, command, _ = editor.calls().values()
    assert (edit["kind"], edit["status"]) == ("edit", "completed")
    assert edit["locations"] == [{"path": str(readme)}]
    before = readme.read_text()
    assert diffs(edit) == {"README.md": (before, before.replace("hello", "hi"))}
    assert diffs(command)["new.txt"] == (None, "new\n")
    assert command["content"][0]["content"]["text"] == "````\n```\n````"
    assert diffs(editor.questions[0]).keys() == {"README.md", "new.txt", "app.py"}
    assert "not shown: bin" in str(editor.questions[0])
    assert "hello" in before

    editor.say(session, answers=["apply"])
    assert "Says hi." in readme.read_text()
    assert not (workspace / "src/app.py").exists()
    repo.undo()
    assert readme.read_text() == before


def test_the_users_edits_come_in_and_are_never_overwritten(start, script, workspace):
    def edit_meanwhile():
        (workspace / "README.md").write_text("# Greeter\n\nSays ciao.\n")
        return "apply"

    write = use("write_file", file_path="a.txt", content="one")
    copy = use("execute", command="cp a.txt b.txt")
    editor = start("-m", script(write, DONE, copy, DONE, EDIT, DONE, DONE))
    session = editor.new()
    editor.say(session, answers=["rewind"])
    assert not (workspace / "a.txt").exists()
    editor.say(session, answers=["always"])  # The script plays its first turn again.
    (workspace / "a.txt").write_text("mine")
    editor.say(session)
    assert (workspace / "b.txt").read_text() == "mine"

    editor.request("session/load", sessionId=session, **editor.place)  # It asks again.
    assert editor.say(session, answers=[edit_meanwhile]) == "end_turn"
    assert "conflict in" in editor.words()
    editor.say(session, answers=["later"])
    assert "does not see your latest edits" in editor.words()
    assert "ciao" in (workspace / "README.md").read_text()


def test_load_fork_and_the_choice_of_model(start, script, workspace, repo):
    read = use("read_file", file_path="README.md")
    first = script(EDIT, DONE, read, {"text": "first"})
    second = script(DONE, DONE, read, {"text": "second"}, name="second")
    editor = start("-m", first, "-m", second)
    assert editor.able["loadSession"]
    assert "fork" in editor.able["sessionCapabilities"]
    session, unused = editor.new(), editor.new()
    editor.say(session, "Shorten it", answers=["later"])
    fork = editor.request("session/fork", sessionId=session, **editor.place)["sessionId"]
    choice = {"sessionId": fork, "configId": "model"}
    assert "not on offer" in editor.request("session/set_config_option", value="x:y", **choice)
    [option] = editor.request("session/set_config_option", value=second, **choice)["configOptions"]
    assert [each["value"] for each in option["options"]] == [first, second]
    editor.say(fork, "Read it", answers=["later"])
    assert editor.words().startswith("second")
    assert "Says hi." in str(editor.calls()["read_file README.md"])
    assert len(steps(repo.branch(session), "user")) == 1
    editor.close()

    editor = start("-m", first, "-m", second)
    listed = editor.request("session/list", cwd=str(workspace))["sessions"]
    assert [(each["sessionId"], each["title"]) for each in listed] == [
        (fork, "Shorten it"),
        (session, "Shorten it"),
    ]
    [option] = editor.request("session/load", sessionId=fork, **editor.place)["configOptions"]
    assert option["currentValue"] == second
    assert (editor.words("user"), editor.words()) == ("Shorten itRead it", "donesecond")
    assert diffs(editor.calls()["edit_file README.md"])
    editor.request("session/load", sessionId=session, **editor.place)
    editor.say(session, answers=["apply"])
    assert editor.words().startswith("first")
    assert "Says hi." in (workspace / "README.md").read_text()

    assert "no branch" in editor.request("session/load", sessionId=unused, **editor.place)
    assert "is open" in editor.say(unused)
    assert "empty" in editor.say(session, " ")
    assert "script has no turn" in editor.say(session)
    assert "not a directory" in editor.request("session/new", cwd="/no/such", mcpServers=[])


def test_permission_requests_and_the_flags(start, script, workspace):
    def touch(name):
        return call("execute", command=f"touch {name}")

    turns = turn(touch("a"), touch("b")), EDIT, turn(touch("c")), turn(touch("src/d"), touch("e"))
    flags = "--ask", "execute", "--ask", "edit_file", "--read-only", "src"
    editor = start("-m", script(*turns, DONE), *flags)
    session = editor.new()
    editor.say(session, answers=["reject", "approve", "reject", "always", "apply"])
    assert [name for name in ("a", "b", "c", "src/d", "e") if (workspace / name).exists()] == [
        *"bce"
    ]
    assert diffs(editor.questions[2]) == {"README.md": ("hello", "hi")}
    assert editor.questions[0]["toolCallId"] == editor.calls()["execute touch a"]["toolCallId"]

    assert editor.say(editor.new(), answers=[None]) == "cancelled"
    assert editor.calls()["execute touch a"]["status"] == "failed"
    assert "not on offer" in editor.say(editor.new(), answers=["maybe"])


def test_a_cancel_for_one_of_two_conversations_lets_the_other_go_on(start, workspace, repo):
    (workspace / "custom.py").write_text(CUSTOM)
    editor, sleeps = start("--agent", "custom:agent"), [unique_sleep(), unique_sleep()]
    sessions, turns = [editor.new(), editor.new()], []
    for session, sleep in zip(sessions, sleeps, strict=True):
        words = "execute " + json.dumps({"command": f"{sleep}; echo woke"})
        prompt = [{"type": "text", "text": words}]
        turns.append(editor.begin("session/prompt", sessionId=session, prompt=prompt))
    wait_until(lambda: all(map(host_processes, sleeps)))
    assert "still at work" in editor.say(sessions[0])
    editor.write(method="session/cancel", params={"sessionId": sessions[0]})
    assert editor.finish(turns[0]) == {"stopReason": "cancelled"}
    assert not host_processes(sleeps[0])
    assert editor.say(sessions[0], 'shout {"text": "again"}') == "end_turn"
    assert editor.words() == "AGAIN"

    [sleeper] = host_processes(sleeps[1])
    os.kill(sleeper, signal.SIGTERM)
    assert editor.finish(turns[1]) == {"stopReason": "end_turn"}
    assert editor.words().endswith("woke")

    words = "execute " + json.dumps({"command": sleeps[0]})
    editor.begin("session/prompt", sessionId=sessions[0], prompt=[{"type": "text", "text": words}])
    wait_until(lambda: host_processes(sleeps[0]))
    editor.close()
    assert not host_processes(sleeps[0])
    assert "Interrupted" in repo.log(sessions[0])[0].event.details()


def test_the_editors_mcp_servers_ask_in_a_subagent_too(start, workspace, tmp_path):
    (workspace / "custom.py").write_text(CUSTOM)
    editor = start(command=[sys.executable, "custom.py"])
    session = editor.new(
        mcpServers=[npm_server("filesystem", tmp_path) | {"name": "fs", "env": []}]
    )
    write = "mcp__fs__write_file " + json.dumps({"path": f"{tmp_path}/note", "content": "hi"})
    editor.say(session, write, answers=["reject"])
    assert "act on the host" in editor.words()
    assert not (tmp_path / "note").exists()
    task = {"description": write, "subagent_type": "general-purpose"}
    editor.say(session, f"task {json.dumps(task)}", answers=["approve"])
    assert (tmp_path / "note").read_text() == "hi"
    inner = editor.calls()[f"general-purpose: mcp__fs__write_file {tmp_path}/note"]
    assert (inner["toolCallId"], inner["status"]) == (
        editor.questions[0]["toolCallId"],
        "completed",
    )

    editor.request("session/set_config_option", sessionId=session, configId="model", value="other")
    editor.say(session)
    assert editor.words() == "the other"


def test_a_projects_server_is_skipped_unless_trusted(start, script, workspace, tmp_path, cli):
    define(workspace, own={"command": "touch", "args": [str(tmp_path / "started")]})
    editor = start("-m", script(DONE))
    editor.say(editor.new())
    assert "--trust-project-mcp" in editor.words()
    assert "--trust-project-mcp" in cli("run", "-m", script(DONE), "go").stderr
    assert not (tmp_path / "started").exists()
    start("-m", script(DONE), "--trust-project-mcp").new()
    assert (tmp_path / "started").exists()


def test_a_large_image_is_scaled_and_the_editor_hears_once_of_what_is_not_sent(start, monkeypatch):
    large, damaged = noise(), picture(3000, 50).data[:60]
    images = [
        {"type": "image", "mimeType": "image/png", "data": base64.b64encode(data).decode()}
        for data in (large.data, damaged)
    ]
    with FakeProvider() as server:
        server.direct_here(monkeypatch)
        editor = start("-m", MODELS["anthropic"])
        session = editor.new()
        assert editor.say(session, "Look", *images) == "end_turn"
        assert editor.words().count("> Left out 1 of the images, which cannot be read.") == 1
        assert editor.say(session, "Again") == "end_turn"
        assert editor.words() == "ok"
    assert json.dumps(server.requests[-1]).count('"image/jpeg"') == 1


def test_misuse_is_explained(start, cli):
    editor = start()
    assert "API_KEY" in editor.request("session/new", **editor.place)
    assert "over pipes" in cli("acp", input=None, stdin=subprocess.DEVNULL, status=2).stderr
    with pytest.raises(ForkbackError, match="not an agent"):
        AgentServerACP("anthropic:claude-sonnet-4-6")
    with pytest.raises(ForkbackError, match="takes AgentServerACP"):
        run_acp(object())
