"""`forkback wrap` around the real agents. Only their model is scripted."""

import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from forkback import Repo
from forkback.meta import best_of
from tests.agents.model import Call
from tests.agents.programs import KEY, write
from tests.agents.user import DELETION, SERVER, assert_extends, only, say, steps, turn
from tests.support.files import stored_bytes
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(300)

COUNTER = """
import itertools, socket
server = socket.create_server(("127.0.0.1", 8123))
for number in itertools.count(1):
    with server.accept()[0] as client:
        client.recv(4096)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nvisit-%d" % number)
"""


def in_a_shell(terminal, workspace):
    terminal.tmux("new-session", "-d", "-x", "110", "-y", "40", "-c", workspace, "bash --norc")
    return terminal


def assert_sane(terminal):
    """The user's shell has the terminal, with no mode that an agent has set."""
    modes = "#{alternate_on} #{mouse_any_flag} #{cursor_flag} #{wrap_flag}"
    wait_until(lambda: terminal.tmux("display", "-p", modes) == "0 0 1 1\n")
    terminal.send("clear; stty -a | grep -Eo -- '-?\\b(isig|icanon|opost)' | xargs")
    terminal.see("opost isig icanon")


def test_one_rewind_brings_back_the_folder_and_the_server(
    agent, driver, model, terminal, cli, workspace
):
    with socket.create_server(("127.0.0.1", 0)) as free:  # Portable branches share their ports.
        guide = f"localhost:{(port := free.getsockname()[1])}/docs/guide.md"
    model.script(
        agent.serve(SERVER.format(port)),
        agent.create("notes.txt", "An edit"),
        agent.shell(f"{DELETION}; xargs kill < pid"),
        "Tidied away",
    )
    terminal.start("wrap", "--", agent.name).see(agent.ready)
    say(terminal, "Tidy up")
    terminal.see("Tidied away")
    wait_until(lambda: steps(cli)[-1]["type"] == "wrap_reply")
    recorded = [step for step in steps(cli) if step["type"].startswith("wrap_")]
    kinds = [step["type"] for step in recorded]
    assert kinds == ["wrap_prompt", *["wrap_tool"] * 3, "wrap_reply"]
    assert not any(step["event"].get("connections") for step in recorded)
    edit, deletion = (step["id"] for step in recorded[-3:-1])
    assert "-The only copy." in cli("diff", edit, deletion).stdout
    assert "wiped-out" in cli("show", deletion).stdout

    def restarted_by(action):
        seen = len(terminal.raw)
        action()
        start = f"Starting {agent.name}.".encode()
        wait_until(lambda: re.search(b"Tid|Went", terminal.raw[seen:].partition(start)[2]), 90)

    restarted_by(lambda: cli("rewind", edit))
    model.script(agent.shell(f"curl -s {guide}; cat notes.txt"), "Went on")
    say(terminal, "Look again")
    terminal.see("Went on")
    after_edit, resumed, last = (model.requests[index] for index in (2, 4, 5))
    assert_extends(resumed, after_edit)
    assert "Look again" in resumed.text
    assert not any(word in json.dumps(last.body) for word in ("rm -r docs", "wiped-out", "Tidied"))
    assert "The only copy." in last.text and "An edit" in json.dumps(last.messages[-2:])

    wait_until(lambda: steps(cli)[-1]["type"] == "wrap_reply")
    restarted_by(lambda: cli("undo"))
    model.script("Back again")
    say(terminal, "And now")
    terminal.see("Back again")
    assert_extends(model.requests[-1], model.requests[3])
    assert "Tidied away" in model.requests[-1].text and "Look again" not in model.requests[-1].text

    terminal.press("C-]")
    terminal.see("Rewind to just after which step?")
    terminal.type(recorded[2]["id"][:10])
    terminal.see("+An edit")
    restarted_by(lambda: terminal.press("Enter"))
    assert cli("exec", "--", "curl", "-s", guide).stdout == "The only copy.\n"
    assert KEY in model.requests[0].headers and not (workspace / "notes.txt").exists()
    assert "renderer" not in terminal.text and "shell-snapshots" not in terminal.text
    cli("stop")
    with Repo.open(workspace) as repo:
        assert KEY.encode() not in stored_bytes(repo)


def test_a_server_s_memory_goes_back_and_the_agent_s_is_not_kept(agent, model, cli, workspace):
    write(workspace / "count.py", COUNTER)
    count = "curl -s --retry 20 --retry-connrefused --retry-delay 1 localhost:8123"
    serve = f"setsid python3 count.py >/dev/null 2>&1 </dev/null & {count}"
    model.script(agent.shell(serve), agent.shell(count), agent.shell(count), "Finished")
    cli("wrap", "--", *agent.headless, "Do it", timeout=120)
    assert "visit-3" in model.requests[-1].text
    assert "restored with their memory: `python3 count.py`." in cli("rewind", "~2").stderr
    assert len(json.loads(cli("ps", "--json").stdout)) == 1
    model.script(agent.shell(count), "Finished")
    cli("wrap", "--", *agent.headless, "Again", timeout=120)
    assert re.findall(r"visit-(\d)", model.requests[-1].text) == ["1", "2", "3"]


def test_a_fork_in_mid_turn_goes_on_headless(agent, model, cli, home, workspace, driver):
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    both = [agent.shell("echo one > a"), agent.shell("echo two > b")]
    leak = agent.shell(f"echo {KEY}; false")
    model.script(both, agent.shell(DELETION), leak, "Finished")
    done = cli("wrap", "--", *agent.headless, "Do it", timeout=120)
    assert "Finished" in done.stdout and "Not applied to your files: a, b, docs" in done.stderr
    calls = [step for step in steps(cli) if step["type"] == "wrap_tool"]
    assert len(calls) == 4 and "[redacted]" in calls[3]["event"]["result"]
    assert [step["event"].get("is_error", False) for step in calls] == [False, False, False, True]

    cli("fork", calls[1]["id"], "retry")
    model.script(agent.shell("cat a b docs/guide.md > seen"), "Retried")
    cli("wrap", "-b", "retry", "--apply", "--", *agent.headless, "Again", timeout=120)
    if driver == "linux":  # Under the other, a fork is in another directory, which requests name.
        assert_extends(model.requests[4], model.requests[1])
    assert "echo two" in model.requests[4].text and "wiped-out" not in model.requests[4].text
    assert (workspace / "seen").read_text() == "one\ntwo\nThe only copy.\n"
    assert before == {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    cli("stop")
    with Repo.open(workspace) as repo:
        assert KEY.encode() not in stored_bytes(repo)


def test_a_call_that_the_transcript_lacks_is_still_resumed(agent, model, cli, workspace):
    model.script(agent.shell("echo first-output"), "Last-words")
    cli("wrap", "--", *agent.headless, "Do it", timeout=120)
    assert [step["type"] for step in steps(cli)] == [
        "start",
        "wrap_prompt",
        "wrap_tool",
        "wrap_reply",
    ]
    cli("rewind", "~1")
    cli("gc", "--keep-days", "0")  # The call's result was in the commits that this removes.
    model.script("Resumed")
    cli("wrap", "--", *agent.headless, "Go on", timeout=120)
    assert model.requests[-1].text.count("first-output") == 2
    assert "Last-words" not in model.requests[-1].text


def test_a_headless_agent_follows_a_rewind(agent, model, cli):
    model.script(agent.shell("echo first-output"), agent.shell(DELETION))
    with ThreadPoolExecutor() as threads:
        running = threads.submit(cli, "wrap", "--", *agent.headless, "Do it", timeout=200)
        wait_until(lambda: len(model.requests) == 3, 90)
        model.abandon_waiting()
        model.script(agent.shell("cat docs/guide.md"), "Finished")
        cli("rewind", "~1")
        assert "Finished" in running.result().stdout
    assert_extends(model.requests[3], model.requests[1])
    assert "The only copy." in model.requests[4].text and "wiped" not in model.requests[4].text


def test_ctrl_z_and_fg(agent, model, terminal, workspace):
    in_a_shell(terminal, workspace).send(f"forkback wrap -- {agent.name}", agent.ready)
    turn(terminal, model, "Before", agent.serve(SERVER.format(8123)))
    terminal.press("C-z")  # The turn's last step is being captured about now.
    terminal.see("Stopped")
    assert_sane(terminal)
    terminal.send("forkback exec touch meanwhile; echo status $?", "status 0")
    terminal.send("fg", "Reply-0-given")
    assert "meanwhile" in turn(terminal, model, "After", agent.shell("ls")).text


@pytest.mark.parametrize("ending", ["agent killed", "wrap killed", "terminal closed"])
def test_a_sudden_end_keeps_every_finished_step(agent, model, terminal, cli, workspace, ending):
    last = "kill -9 $PPID" if ending == "agent killed" else "sleep 600"
    model.script(agent.shell("echo first-output | tee kept"), agent.shell(f"touch half; {last}"))
    line = f"sh -c 'echo $$ > ../wrap.pid; exec forkback wrap --apply -- {agent.name}'"
    in_a_shell(terminal, workspace).send(line, agent.ready)
    pid = int((workspace.parent / "wrap.pid").read_text())
    say(terminal, "Begin")
    wait_until(lambda: not cli("exec", "--", "test", "-e", "half", status=None).returncode, 60)
    if ending == "terminal closed":
        terminal.tmux("kill-server")
    elif ending == "wrap killed":
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}/cwd"))
    if ending != "terminal closed":
        assert_sane(terminal)
    assert not (workspace / "kept").exists()

    model.script(agent.shell("ls; ps -e | grep -c sleep"), "Finished")
    cli("wrap", "--", *agent.headless, "Go on", timeout=120)
    assert_extends(model.requests[2], model.requests[1])
    calls = [step["event"] for step in steps(cli) if step["type"] == "wrap_tool"]
    assert calls[0]["result"].strip() == "first-output"
    assert calls[-1]["result"].split() == ["README.md", "docs", "half", "kept", "src", "0"]


def test_two_at_once_each_have_their_own_server_on_one_port(
    agent, model, new_terminal, cli, workspace
):
    write(workspace / ".gitignore", ".env\nnode_modules/\n")
    write(workspace / ".env", "of-the-user\n")
    cli("exec", "sh", "-c", "mkdir node_modules; echo installed > node_modules/package")
    first, second = new_terminal().start("wrap", "--", agent.name), new_terminal()
    first.see(agent.ready)
    turn(first, model, "Said-to-both")
    wait_until(lambda: steps(cli)[-1]["type"] == "wrap_reply")
    cli("fork", "main", "retry")
    second.start("wrap", "-b", "retry", "--", agent.name).see("Said-to-both")
    both = {"main": first, "retry": second}
    for name, terminal in both.items():
        page = agent.shell("echo $FORKBACK_BRANCH | cat - .env node_modules/package | xargs > page")
        turn(terminal, model, f"Serve-{name}", page, agent.serve(SERVER.format(8123)))
    for name, terminal in both.items():
        asked = turn(terminal, model, "Fetch", agent.shell("curl -s localhost:8123/page")).text
        assert f"{name} of-the-user installed" in asked and "Said-to-both" in asked
        assert set(re.findall(r"Serve-(\w+)", asked)) == {name}


def test_edits_go_both_ways_at_each_turn(agent, driver, model, terminal, cli, workspace):
    terminal.start("wrap", "--apply", "--", agent.name).see(agent.ready)
    copy = workspace / "copy"
    for text in ("first edit", "second edit"):
        write(workspace / "mine", text)
        turn(terminal, model, f"Copy the {text}", agent.shell("cp mine copy"))
        wait_until(lambda text=text: copy.exists() and copy.read_text() == text)
    one_turn = ["sync", "wrap_prompt", "wrap_tool", "wrap_reply"]
    assert [step["type"] for step in steps(cli)] == ["start", *one_turn * 2]
    wait_until(lambda: b"Applied" in terminal.raw)  # opencode shows it for a few seconds only.
    say(terminal, "/exit")
    terminal.see("To go on with this conversation", "exit status 0")
    assert "Not applied" not in terminal.text
    assert "Git's own" not in cli("apply", "main").stderr


def test_silent_hooks_are_said_and_the_files_are_watched(agent, model, terminal, cli):
    def changes():
        return [step["id"] for step in steps(cli) if step["type"] == "wrap_change"]

    terminal.start("wrap", "--", agent.name, *agent.without_hooks).see(agent.ready)
    turn(terminal, model, "First-prompt", agent.shell("touch made"))
    terminal.see(notice := f"The hooks of {agent.name} are not firing")
    (made,) = wait_until(changes)
    turn(terminal, model, "Second-prompt", agent.shell(DELETION))
    wait_until(lambda: len(changes()) == 2)
    terminal.see(notice)  # The agent has drawn its whole screen since.

    seen = len(terminal.raw)
    cli("rewind", made)
    wait_until(
        lambda: agent.ready.split()[0].encode() in terminal.raw[seen:].partition(b"Starting")[2], 90
    )
    asked = turn(terminal, model, "Third-prompt", agent.shell("cat docs/guide.md")).text
    assert "The only copy." in asked and "Second-prompt" not in asked
    assert ("First-prompt" in asked) == (agent.name != "opencode")  # Its plugin is its transcript.


def test_the_steps_serve_the_other_commands(agent, model, cli):
    model.script(agent.shell("touch fine"), agent.shell(DELETION), agent.shell("ls"), "Finished")
    cli("wrap", "--", *agent.headless, "Do it", timeout=120)
    assert "rm -r docs" in cli("log").stdout
    assert "rm -r docs" in cli("bisect", "main", "--", "test", "-d", "docs").stdout
    calling = [
        each for each in json.loads(cli("export", "main").stdout)["steps"] if "tool_calls" in each
    ]
    assert len(calling) == 3 and DELETION in calling[1]["tool_calls"][0]["arguments"].values()
    assert calling[1]["observation"]["results"][0]["content"].strip() == "wiped-out"


def test_a_new_conversation_is_followed_and_can_be_left_again(agent, model, terminal, cli):
    terminal.start("wrap", "--", agent.name).see(agent.ready)
    turn(terminal, model, "Old-topic", agent.shell("touch old"))
    say(terminal, "/clear")
    wait_until(lambda: "Old-topic" not in terminal.tmux("capture-pane", "-p"))
    turn(terminal, model, "New-topic")
    wait_until(lambda: len(replies(cli)) == 2)
    cli("stop")
    for name, back, topic in (("new", 0, "New-topic"), ("old", 2, "Old-topic")):
        cli("fork", f"main~{back}", name)
        model.script("Finished")
        cli("wrap", "-b", name, "--", *agent.headless, "Go on", timeout=120)
        assert set(re.findall(r"\w+-topic", model.requests[-1].text)) == {topic}


def test_steps_on_either_side_of_a_compaction_resume(agent, model, terminal, cli):
    terminal.start("wrap", "--", agent.name).see(agent.ready)
    turn(terminal, model, "Old-topic", agent.shell("echo long-output"))
    before = model.requests[-1]
    model.script(
        *["<summary>A title</summary>"] * (agent.name == "claude")
    )  # The others offer no tools for it.
    say(terminal, "/compact")
    wait_until(lambda: re.search("[Cc]ompact(ed|ion)", terminal.text), 60)
    after = turn(terminal, model, "New-topic")
    wait_until(lambda: len(replies(cli)) == 2)
    cli("stop")
    for name, back, earlier in (("after", 0, after), ("before", 2, before)):
        cli("fork", f"main~{back}", name)
        model.script("Finished")
        cli("wrap", "-b", name, "--", *agent.headless, "Go on", timeout=120)
        assert_extends(model.requests[-1], earlier)
    assert "A title" in after.text and "A title" not in model.requests[-1].text


def replies(cli):
    return [step["id"] for step in steps(cli) if step["type"] == "wrap_reply"]


def use_its_own_undo(agent, terminal, prompt):
    """Take the last turn back. Each agent then offers its prompt for editing."""
    screen = partial(terminal.tmux, "capture-pane", "-p")
    if agent.name == "codex":
        wait_until(lambda: "to interrupt" not in screen())
        terminal.press("Escape")
        terminal.see("esc again to edit")
        terminal.press("Escape")
        terminal.see("Browsing transcript")
        terminal.press("Enter")
    elif agent.name == "claude":
        say(terminal, "/rewind")
        terminal.see("(current)")
        terminal.press("Up", "Enter")
        terminal.see("Restore conversation")
        terminal.press("Enter")
    else:
        say(terminal, "/undo")
    wait_until(lambda: prompt in screen() and f"After-{prompt}" not in screen(), 60)


def test_steps_on_either_side_of_the_agents_own_undo_resume(agent, model, new_terminal, cli):
    # Claude Code notes where a conversation ends only once it has written enough.
    padding = "word " * 14_000 * (agent.name == "claude")
    for number, word in enumerate(("One", "Two", "Three", "Four", "Five")):
        if word in ("One", "Four"):  # The second undo is in a conversation that was resumed.
            cli("stop")
            (terminal := new_terminal()).start("wrap", "--", agent.name).see(agent.ready)
        topic = f"{word}-topic"
        model.script(agent.shell("true"), padding * (word == "Two") + f"\n\nAfter-{topic}")
        say(terminal, topic)
        terminal.see(f"After-{topic}")
        wait_until(lambda: replies(cli)[number:])  # noqa: B023
        if word in ("Two", "Four"):
            use_its_own_undo(agent, terminal, topic)
    cli("stop")
    expected = ("One", "One Two", "One Three", "One Three Four", "One Three Five")
    for number, (reply, topics) in enumerate(zip(replies(cli), expected, strict=True)):
        cli("fork", reply, name := f"fork{number}")
        for _ in range(1 + ("Five" in topics)):  # What was resumed must resume too.
            model.script("Finished")
            cli("wrap", "-b", name, "--", *agent.headless, "Go on", timeout=120)
            assert re.findall(r"After-(\w+)-topic", model.requests[-1].text) == topics.split()


@only("claude", "opencode")
def test_a_rewind_into_a_subagent_resumes_before_it(agent, model, cli):
    tool, kind = ("Agent", "general-purpose") if agent.name == "claude" else ("task", "general")
    task = {"description": "Help", "prompt": "Inner-task", "subagent_type": kind}
    task["run_in_background"] = False
    model.script(Call(tool, task), agent.shell("touch inner"), "Inner-reply", "Finished")
    cli("wrap", "--", *agent.headless, "Outer-task", timeout=120)
    inner, outer = (step for step in steps(cli) if step["type"] == "wrap_tool")
    assert inner["event"]["by_subagent"] and "Inner-reply" in outer["event"]["result"]
    cli("rewind", inner["id"])
    model.script("Resumed")
    cli("wrap", "--", *agent.headless, "Go on", timeout=120)
    assert_extends(model.requests[-1], model.requests[0])
    assert "Inner" not in model.requests[-1].text


def test_best_of_takes_a_command(agent, model, cli, main):
    model.script(agent.shell("touch solved"), "One", "Two")
    options = ("--best-of", "2", "--check", "test -e solved")
    cli("run", *options, "Solve it", "--", agent.name, timeout=120)
    assert "Solve it" in model.requests[0].text and main.exec("test -e solved").exit_code == 0

    model.script(agent.shell("touch polished"), "Polished")
    found = best_of(agent.name, "Polish it", branch=main, n=1, check="test -e polished")
    assert found.best.output == "Polished" and "touch solved" in model.requests[-1].text
