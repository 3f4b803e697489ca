"""`forkback wrap` around the real agents. Only their model is scripted."""

import json
import os
import re
import subprocess
import time
from hashlib import sha256
from pathlib import Path

import pytest

from forkback import Repo
from tests.agents.conftest import KEY, write
from tests.agents.model import Call
from tests.support.files import stored_bytes
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(300)

SERVER = "sh -c 'echo $$ > pid; exec python3 -m http.server 8123'"
DELETION = "rm -r docs; echo wiped-out"


def only(*names):
    return pytest.mark.parametrize("agent", names, indirect=True)


def steps(cli, branch="main"):
    return json.loads(cli("log", branch, "--json").stdout)[::-1]


def blocks(request):
    """A request's messages in pieces, without the marks that move with the prompt cache."""
    found = []
    for message in request.messages:
        content = message.get("content")
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        rest = {key: value for key, value in message.items() if key != "content"}
        for block in content or [{}]:
            found.append(rest | {key: block[key] for key in block if key != "cache_control"})
    return found


def assert_extends(later, earlier):
    for new, old in zip(blocks(later), blocks(earlier), strict=False):
        assert json.dumps(new, sort_keys=True) == json.dumps(old, sort_keys=True)
    assert len(blocks(later)) > len(blocks(earlier))


def say(terminal, prompt):
    """An interface drops keys as it starts, and takes an Enter that comes too soon as pasted."""

    def typed():
        terminal.type(prompt)
        time.sleep(1)
        return prompt in terminal.text

    wait_until(typed, 20)
    terminal.press("Enter")


def test_one_rewind_brings_back_the_folder_and_the_server(agent, model, terminal, cli, workspace):
    model.script(
        agent.serve(SERVER),
        agent.create(workspace / "notes.txt", "An edit"),
        agent.shell(f"{DELETION}; xargs kill < pid"),
        "Tidied away",
    )
    terminal.start("wrap", "--", agent.name).see(agent.ready)
    say(terminal, "Tidy up")
    terminal.see("Tidied away")
    wait_until(lambda: steps(cli)[-1]["type"] == "wrap_reply")
    recorded = [step for step in steps(cli) if step["type"].startswith("wrap_")]
    kinds = [step["type"] for step in recorded]
    patches = agent.name == "codex"  # It reports a patch from its shell as a call of its own too.
    assert kinds == ["wrap_prompt", *["wrap_tool"] * (3 + patches), "wrap_reply"]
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
    model.script(agent.shell("curl -s localhost:8123/docs/guide.md; cat notes.txt"), "Went on")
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
    terminal.type(recorded[2]["id"][:10])  # Of Codex's two steps, the first holds the change.
    terminal.see("+An edit")
    restarted_by(lambda: terminal.press("Enter"))
    assert (
        cli("exec", "--", "curl", "-s", "localhost:8123/docs/guide.md").stdout == "The only copy.\n"
    )
    assert KEY in model.requests[0].headers and not (workspace / "notes.txt").exists()
    assert "renderer" not in terminal.text and "shell-snapshots" not in terminal.text
    cli("stop")
    with Repo.open(workspace) as repo:
        assert KEY.encode() not in stored_bytes(repo)


@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_a_fork_in_mid_turn_goes_on_headless(agent, model, cli, home, workspace, driver):
    env = {"FORKBACK_DRIVER": driver}
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    both = [agent.shell("echo one > a"), agent.shell("echo two > b")]
    leak = agent.shell(f"echo {KEY}; false")
    model.script(both, agent.shell(DELETION), leak, "Finished")
    done = cli("wrap", "--", *agent.headless, "Do it", env=env, timeout=120)
    assert "Finished" in done.stdout and "Not applied to your files: a, b, docs" in done.stderr
    calls = [step for step in steps(cli) if step["type"] == "wrap_tool"]
    assert len(calls) == 4 and "[redacted]" in calls[3]["event"]["result"]

    cli("fork", calls[1]["id"], "retry", env=env)
    model.script(agent.shell("cat a b docs/guide.md > seen"), "Retried")
    cli("wrap", "-b", "retry", "--apply", "--", *agent.headless, "Again", env=env, timeout=120)
    if driver == "linux":  # Under the other, a fork is in another directory, which requests name.
        assert_extends(model.requests[4], model.requests[1])
    assert "echo two" in model.requests[4].text and "wiped-out" not in model.requests[4].text
    assert (workspace / "seen").read_text() == "one\ntwo\nThe only copy.\n"
    assert before == {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    cli("stop", env=env)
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


@only("claude", "opencode")
def test_ctrl_z_and_fg(agent, model, terminal, cli, workspace):
    terminal.tmux("new-session", "-d", "-x", "110", "-y", "40", "-c", workspace, "bash --norc")
    terminal.send(f"forkback wrap -- {agent.name}", agent.ready)
    model.script("First-reply", "Second-reply")
    say(terminal, "Before")
    terminal.see("First-reply")
    wait_until(lambda: steps(cli)[-1]["type"] == "wrap_reply")  # A capture would wake the agent.
    terminal.press("C-z")
    terminal.see("Stopped")
    terminal.send("fg", "First-reply")
    say(terminal, "After")
    terminal.see("Second-reply")


@only("claude")
def test_claude_keeps_its_approvals_hooks_and_login(agent, model, cli, home, monkeypatch):
    token = "sk-ant-oat01-made-up-0123456789"
    login = {"accessToken": token, "expiresAt": 1 << 42, "scopes": ["user:inference"]}
    write(home / ".claude/.credentials.json", {"claudeAiOauth": login})
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    hooks = {"Stop": [{"hooks": [{"type": "command", "command": "echo ran >> hooked"}]}]}
    write(home / ".claude/settings.json", {"hooks": hooks, "permissions": {"deny": ["Bash(rm *)"]}})
    model.script(agent.shell("rm -r docs"), "Refused")
    given = json.dumps({"hooks": {"UserPromptSubmit": hooks["Stop"]}})
    cli("wrap", "--", "claude", "--settings", given, "-p", "Do it", timeout=120)
    assert token in model.requests[0].headers
    assert (
        cli("exec", "--", "cat", "hooked", "docs/guide.md").stdout == "ran\nran\nThe only copy.\n"
    )
    assert "Bash rm -r docs (error)" in cli("log").stdout


@only("codex")
def test_codex_keeps_its_sandbox_and_trusts_no_further_hook(agent, model, cli, home, workspace):
    def hook(name):
        return {"type": "command", "command": f"touch {name}", "timeout": 5, "async": False}

    identity = {"event_name": "stop", "hooks": [hook("trusted")]}
    digest = sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode())
    write(home / ".codex/hooks.json", {"hooks": {"Stop": [{"hooks": [hook("trusted")]}]}})
    write(workspace / ".codex/hooks.json", {"hooks": {"Stop": [{"hooks": [hook("untrusted")]}]}})
    with (home / ".codex/config.toml").open("a") as config:
        config.write(f'[hooks.state."{home}/.codex/hooks.json:stop:0:0"]\n')
        config.write(f'trusted_hash = "sha256:{digest.hexdigest()}"\n')
    model.script(
        agent.shell("touch inside /var/tmp/outside; echo key=$GATEWAY_LOGIN."),
        Call("exec_command", {"cmd": "sleep 60", "yield_time_ms": 1000}),
        "Finished",
    )
    cli("wrap", "--apply", "--", "codex", "exec", "-s", "workspace-write", "Do it", timeout=120)
    assert "Read-only file system" in model.requests[1].text and "key=." in model.requests[1].text
    assert set(os.listdir(workspace)) - {".git", ".gitignore", ".codex", "README.md"} == {
        *("src", "docs", "inside", "trusted")
    }


@only("codex")
def test_a_server_comes_back_inside_the_sandbox_of_codex(agent, model, cli, workspace):
    model.script(
        agent.serve("touch /var/tmp/outside; python3 -m http.server 8123"),
        agent.shell(DELETION),
        "Finished",
    )
    sandbox = ("-s", "workspace-write", "-c", "sandbox_workspace_write.network_access=true")
    cli("wrap", "--", "codex", "exec", *sandbox, "Do it", timeout=120)
    (served, _) = (step["id"] for step in steps(cli) if step["type"] == "wrap_tool")
    assert "not restored: `python3 -m http.server 8123`" in cli("rewind", served).stderr
    fetch = "curl -s --retry 9 --retry-connrefused localhost:8123/docs/guide.md"
    assert cli("exec", "--", *fetch.split()).stdout == "The only copy.\n"
    cli("exec", "--", "test", "!", "-e", "/var/tmp/outside")


@only("claude")
def test_best_of_takes_a_command(agent, model, cli):
    model.script(agent.shell("touch solved"), "One", "Two")
    options = ("--best-of", "2", "--check", "test -e solved")
    cli("run", *options, "Solve it", "--", "claude", timeout=120)
    assert "Solve it" in model.requests[0].text
    cli("exec", "--", "test", "-e", "solved")


@only("claude")
def test_the_mcp_recipe_for_claude(agent, model, cli, workspace):
    server = {"command": "forkback", "args": ["mcp", "-b", "claude"], "alwaysLoad": True}
    run("claude", "mcp", "add-json", "forkback", json.dumps(server), cwd=workspace)
    model.script(Call("mcp__forkback__execute", {"command": "touch made"}), "Finished")
    run("claude", "-p", "Do it", "--tools", "", "--allowedTools", "mcp__forkback", cwd=workspace)
    cli("exec", "-b", "claude", "--", "test", "-e", "made")
    assert not (workspace / "made").exists()


@only("codex")
def test_the_mcp_recipe_for_codex(agent, model, cli, home, workspace):
    manual = Path(__file__).parents[2] / "docs/guides/mcp.md"
    (recipe,) = re.findall(
        r"```toml\n(\[mcp_servers.forkback\].*?)```", manual.read_text(), re.DOTALL
    )
    with (home / ".codex/config.toml").open("a") as config:
        config.write(recipe)
    model.script(Call("execute", {"command": "touch made"}, "mcp__forkback"), "Finished")
    run("codex", "exec", "--sandbox", "read-only", "Do it", cwd=workspace)
    cli("exec", "-b", "codex", "--", "test", "-e", "made")
    assert not (workspace / "made").exists()


def run(*command, cwd):
    subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, check=True, timeout=120)
