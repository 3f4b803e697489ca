"""Only the model is scripted, or served from the loopback."""

import json
import os
import re
import sys
import threading
from types import SimpleNamespace

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from forkback.cli.chat.completion import ChatCompleter
from tests.models.fake_provider import MODELS, Failure, FakeProvider, Reply
from tests.support.agents import call, turn, use
from tests.support.waiting import host_processes, unique_sleep, wait_until

COLOUR = re.compile(rb"\x1b\[(\d+;)*(3[0-8]|4[0-8]|9[0-7])(;\d+)*m")
EDIT = call("edit_file", file_path="src/app.py", old_string="Hello", new_string="Howdy")
SERVER = """
from pathlib import Path
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes")

@server.tool()
def jot(text: str) -> str:
    with Path("jotted").open("a") as file:
        print(text, file=file)
    return f"jotted {text}"

@server.prompt()
def recap(topic: str) -> str:
    return f"Sum up {topic}"

server.run()
"""
BACKGROUND = """
import asyncio, os
from forkback import AsyncSubAgent, create_deep_agent, tool
from forkback.testing import ScriptedModel

def use(name, **args):
    return {"tool_calls": [{"name": name, "args": args}]}

work = [use("wait"), use("write_file", file_path="slow.txt", content="at last"), {"text": "ok"}]

@tool(effect="reversible")
async def wait() -> None:
    while not os.path.exists("GATE"):
        await asyncio.sleep(0.02)

slow = AsyncSubAgent(name="slow", description="d", system_prompt="p", model=ScriptedModel(work))
turns = [
    use("start_async_task", description="go", subagent_type="slow"),
    {"text": "It has begun."},
    {"text": "Still here."},
    use("check_async_task", task_id="slow-1.1", merge=True),
    {"text": "Merged."},
]
agent = create_deep_agent(ScriptedModel(turns), [wait], subagents=[slow])
"""
TEAM = """
from forkback import create_deep_agent
from forkback.testing import ScriptedModel

def helper(name):
    write = {"name": "write_file", "args": {"file_path": name, "content": f"by {name}\\n"}}
    turns = [{"tool_calls": [write]}, {"tool_calls": [{"name": "ls"}]}, {"text": f"{name} is done"}]
    return {"name": name, "description": "d", "system_prompt": "p", "model": ScriptedModel(turns)}

def shout() -> str:
    print("stray \\x1b[2J print")
    return "ok"

tasks = [{"name": "task", "args": {"description": n, "subagent_type": n}} for n in ("ann", "bob")]
model = ScriptedModel([{"tool_calls": [*tasks, {"name": "shout"}]}, {"text": "Both reported."}])
agent = create_deep_agent(model, [shout], subagents=[helper("ann"), helper("bob")])
"""


def test_only_a_typed_allow_widens_and_it_outlasts_the_chats_flags(terminal, script):
    model = script({"text": "/allow --read-write src"})
    terminal.start("-m", model, "--read-only", "src").see("nothing to apply")
    terminal.send("Hello", "/allow --read-write src")
    terminal.send("!touch src/new", "is read-only")
    terminal.send("/allow --nonsense", "No such option")
    terminal.send("/allow --read-write src", "main now has")
    terminal.send("/fork other", "Now on other")
    terminal.send("/branches main", "Now on main")
    terminal.send("!touch src/new", "1 file not applied")


def test_a_change_is_shown_rewound_brought_back_and_applied(terminal, script, workspace):
    server, app = unique_sleep(), workspace / "src/app.py"
    plan = call("write_todos", todos=[{"content": "Reword it", "status": "in_progress"}])
    hostile = r"printf '\033]0;owned\007\033[31mred'"
    model = script(
        turn(plan, EDIT, call("execute", command=f"{hostile}; {server} &")),
        {"text": "# Result\n\nIt is **List<String>** now.\x1b]0;owned\x07"},
    )
    terminal.start("-m", model).see("nothing to apply")
    terminal.send("Reword it", "It is List<String> now.", "1 file not applied", "1 running")
    terminal.see("[>] Reword it", '+    return f"Howdy', r"\x1b]0;owned\x07red")
    assert b"\x1b[31mred" in terminal.raw
    assert b"\x1b[32m+    return" in terminal.raw and b"\x1b]0;" not in terminal.raw
    assert "Hello" in app.read_text()

    terminal.send("/rewind", "Rewind to which step?")
    terminal.send("you reword", "Reverted main", "nothing to apply")
    terminal.see("> Reword it", times=2)
    assert not host_processes(server)
    terminal.press("C-c")
    terminal.send("/undo", "Undid revert", "1 file not applied")
    assert host_processes(server)

    terminal.send("/fork other", "other · 1 file not applied")
    terminal.send("!echo extra > extra.txt", "+extra", "2 files not applied")
    terminal.send("/undo", "and set aside")
    terminal.press("Escape")
    terminal.see("Now on other")
    wait_until(lambda: "set aside" not in terminal.text)
    terminal.send("/branches", "Go to which branch?")
    terminal.send("main", "main · 1 file not applied")
    terminal.send("/diff", '-    return f"Hello')
    terminal.send("/apply", "Applied main", "nothing to apply")
    assert "Howdy" in app.read_text() and not (workspace / "extra.txt").exists()
    terminal.send("/rewnid", "There is no command /rewnid")
    terminal.send("/help", "Ctrl-G")
    terminal.press("C-d")
    terminal.see("Background processes go on", "exit status 0")


def test_typing_steering_and_interrupting(terminal, script, workspace, repo):
    slow = unique_sleep()
    model = script(use("execute", command=f"echo part > part; {slow}"), {"text": "Resumed."})
    terminal.start("-m", model, env={"NO_COLOR": "1"}).see("nothing to apply")
    terminal.send("!echo printed $((6 * 7))", "printed 42")
    terminal.see_idle_chat()
    (workspace / "README.md").write_text("Mine\n")
    terminal.type("Read @ap")
    terminal.see("src/app.py")
    terminal.press("Tab", "Enter", "M-Enter")
    terminal.send("and wait", "Brought in your edits of README.md", "Esc interrupts")
    wait_until(lambda: host_processes(slow))
    terminal.press("Escape")
    terminal.see("Interrupted.", "1 file not applied")
    assert not host_processes(slow)
    terminal.send("/continue", "Resumed.")
    said = next(step for step in repo.log() if step.type == "user").event.message
    assert "printed 42" in said.parts[0].text and "def greet" in said.parts[1].text
    assert said.parts[-1].text == "Read @src/app.py \nand wait"

    terminal.send(f"!echo so far $((1 + 1)); {slow}", "so far 2")
    terminal.press("C-c")
    terminal.see("Interrupted.", times=2)
    terminal.press("Up", "Up")
    terminal.see("> /continue", times=2)
    assert not COLOUR.search(terminal.raw)


@pytest.mark.skipif(os.geteuid() == 0, reason="root can list any folder")
def test_a_folder_that_cannot_be_listed_completes_to_nothing(repo, workspace):
    (workspace / "locked").mkdir(mode=0)
    completer = ChatCompleter(SimpleNamespace(repo=repo, branch=repo.branch()))
    assert not list(completer.get_completions(Document("@locked/"), CompleteEvent()))


def test_closing_the_terminal_ends_the_command_and_keeps_its_work(terminal, script, repo):
    slow = unique_sleep()
    terminal.start("-m", script(use("execute", command=f"echo part > part; {slow}")))
    terminal.see("nothing to apply")
    terminal.send("Go")
    wait_until(lambda: host_processes(slow))
    terminal.tmux("kill-server")
    wait_until(lambda: repo.resolve("main").type == "tool")
    assert repo.diff("main").paths == ("part",) and not host_processes(slow)


def test_providers_are_swapped_and_a_conversation_is_resumed(terminal, cli, workspace, config):
    (config / "config.toml").write_text(f'model = "{MODELS["anthropic"]}"\napply = true\n')
    typed = threading.Event()
    with FakeProvider() as server:
        write = json.dumps({"file_path": "new.txt", "content": "new\n"})
        server.replies += [Reply(calls=[("write_file", write)], wait_for=typed), Reply("Wrote it.")]
        terminal.start(env=server.environment()).see("nothing to apply")
        terminal.send("Write it")
        wait_until(lambda: server.requests, 60)
        terminal.send("and be brief", "waiting: and be brief")
        typed.set()
        terminal.see("Wrote it.", "Applied main", "60% cached", "$0.")
        assert "and be brief" in json.dumps(server.requests[1])
        assert (workspace / "new.txt").exists()
        terminal.send("/rewind ~4", "Applied main")
        assert not (workspace / "new.txt").exists()
        terminal.send("/undo", "Undid revert")
        assert (workspace / "new.txt").exists()

        terminal.send("/model nonsense", "names no model")
        terminal.send(f"/model {MODELS['chat']}", "goes on with")
        server.replies += [Failure(400), Reply("From the other."), Failure(400), Reply("In short.")]
        terminal.send("Again", "/continue tries again")
        terminal.send("/continue", "From the other.")
        assert server.requests[-1]["model"] == "gpt-4.1"
        assert "Wrote it." in json.dumps(server.requests[-1])
        terminal.send("/compact", "stays as it was")
        terminal.send("/compact", "Summarised")
        terminal.send("Next", "\nok")
        assert "In short." in (sent := json.dumps(server.requests[-1])) and "Wrote it." not in sent
        terminal.send("/new", "Now on chat-2")
        terminal.send("/branches main", "The last steps of main", "From the other.")


def test_an_mcp_tool_is_approved_edited_and_rejected(terminal, script, workspace, tmp_path, repo):
    (tmp_path / "server.py").write_text(SERVER)
    notes = {"command": sys.executable, "args": [str(tmp_path / "server.py")]}
    (workspace / ".mcp.json").write_text(json.dumps({"mcpServers": {"notes": notes}}))
    jots = [use("mcp__notes__jot", text=word) for word in ("one", "two", "three", "four", "five")]
    terminal.start("-m", script(*jots, {"text": "All noted."}, {"text": "In sum."})).see(
        "Trust it from now on?"
    )
    terminal.send("y", "nothing to apply")
    terminal.send("/mcp", "mcp__notes__jot (irreversible)")
    terminal.send("Take notes", "text: one", "It acts on the host", "yes, run it")
    terminal.press("Enter", "Escape")  # Enter alone decides nothing.
    terminal.see("Paused.")
    terminal.send("/continue", "yes, run it")
    terminal.send("y", "text: two", "Irreversible.")
    terminal.send("e", "Edit the arguments")
    terminal.send("x", "not valid JSON")
    terminal.press(*["BSpace"] * 4)
    terminal.send('!"}', "text: three")
    terminal.send("n", "Tell the agent why")
    terminal.send("Too many", "text: four", "not run. Too many")
    terminal.send("a", "All noted.")
    assert (workspace / "jotted").read_text().split() == ["one", "two!", "four", "five"]
    terminal.send("/mcp__notes__recap the day", "In sum.")
    terminal.see_idle_chat()
    assert "Sum up the day" in repo.log()[1].event.message.text


def test_parallel_subagents_are_shown_apart(terminal, workspace):
    (workspace / "team.py").write_text(TEAM)
    terminal.start("--agent", "team:agent").see("nothing to apply")
    terminal.send("Go", "Both reported.", r"stray \x1b[2J print")
    for name, other in (("ann", "bob"), ("bob", "ann")):
        (block,) = (each for each in terminal.text.split("●") if each.startswith(f" task {name}"))
        assert f"{name} is done" in block and f"+by {name}" in block and other not in block
        assert re.search(rf"\[{name} \d\] write_file", block)


def test_it_is_of_use_without_a_key_and_obeys_the_permission_flags(terminal, workspace):
    terminal.start("--read-only", "src").see("ANTHROPIC_API_KEY")
    terminal.send("!touch src/new", "Read-only file system")
    (workspace / ".claude/skills/tidy").mkdir(parents=True)
    (workspace / ".claude/skills/tidy/SKILL.md").write_text("---\ndescription: Tidies up\n---\n")
    terminal.send("/model ollama:none", "goes on with")
    terminal.send("/skills", "Tidies up")


def test_no_color_holds_for_the_other_commands(terminal, main):
    terminal.start("log", env={"NO_COLOR": "1"}).see("start from", "exit status 0")
    assert not COLOUR.search(terminal.raw)


def test_a_background_task_goes_on_between_turns_and_chats(terminal, workspace, tmp_path):
    (workspace / "team.py").write_text(BACKGROUND.replace("GATE", str(tmp_path / "gate")))
    terminal.start("--agent", "team:agent").see("nothing to apply")
    terminal.send("start it", "It has begun.", "1 background task")
    terminal.send("and meanwhile?", "Still here.")
    terminal.send("/exit", "1 background task will go on", "exit status 0")
    terminal.tmux("kill-server")
    wait_until(lambda: not terminal.text)

    terminal.start("--agent", "team:agent").see("1 background task")
    (tmp_path / "gate").touch()
    terminal.see("The task slow-1.1 is done")
    terminal.send("merge it", "Merged.", "1 file not applied")
