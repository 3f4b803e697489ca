"""A wrapped agent keeps its login, its approvals and its sandbox."""

import json
import os
import time
from hashlib import sha256

import pytest

from forkback import Repo
from tests.agents.model import Call
from tests.agents.programs import write
from tests.agents.user import DELETION, only, run, say, steps
from tests.support.files import stored_bytes
from tests.support.programs import needs
from tests.support.waiting import wait_until
from tests.support.wrapping import suspend, wrapping

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def login(agent, model, home, monkeypatch):
    """The file of a subscription whose token has expired."""
    login = agent.log_in(home, model.issue(lifetime=-60))
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in model.pose_as_vendors(home).items():
        monkeypatch.setenv(name, value)
    return login


def test_a_renewed_login_outlasts_a_rewind_and_is_stored_nowhere(
    agent, login, model, cli, workspace, tmp_path
):
    homes = "$CLAUDE_CONFIG_DIR $CODEX_HOME ${OPENCODE_DB%/*}"
    copies = f"find {homes} -name {login.name} -exec cat {{}} +"
    lasting = "setsid sleep 600 >/dev/null 2>&1 </dev/null & sleep .2"  # Its memory is stored.
    model.script(agent.shell(copies), agent.shell(lasting), "Finished")
    cli("wrap", "--network", "none", "--", *agent.headless, "Do it", timeout=120)
    _, renewed = model.issued
    assert renewed.refresh in login.read_text() and renewed.refresh in model.requests[1].text
    assert not any(step["event"].get("connections") for step in steps(cli))
    cli("push", "--yes", pushed := tmp_path / "remote")
    kept = b"".join(path.read_bytes() for path in pushed.rglob("*") if path.is_file())
    kept += cli("export", "main").stdout.encode()

    cli("rewind", steps(cli)[0]["id"])
    model.script("Wrapped", "On the host")
    cli("wrap", "--", *agent.headless, "Again", timeout=120)
    run(*agent.headless, "Once more", cwd=workspace)
    assert len(model.issued) == 2 and len(model.requests) == 5
    assert all(renewed.access in request.headers for request in model.requests)
    cli("stop")
    cli("pull", pushed, cwd=(clone := tmp_path / "clone").mkdir() or clone)
    for folder in (workspace, clone):
        with Repo.open(folder) as repo:
            kept += stored_bytes(repo)
    assert b"[redacted]" in kept
    assert not [token for pair in model.issued for token in pair if token.encode() in kept]


def test_a_login_that_is_renewed_just_before_a_rewind_is_kept(
    agent, login, model, cli, repo, main, workspace
):
    main.exec("touch later")
    with wrapping(workspace, *agent.headless, "Do it") as wrap:
        model.before_renewal = lambda: suspend(wrap, repo)
        wait_until(lambda: len(model.issued) == 2, 90)
        renewed = model.issued[1].refresh
        has_it = f"grep -rqs {renewed} --include={login.name} /dev/.forkback/scratch"
        wait_until(lambda: not cli("exec", *has_it.split(), status=None).returncode, 60)
        assert renewed not in login.read_text()
        cli("rewind", steps(cli)[0]["id"])
        assert renewed in login.read_text()


def test_the_agent_still_asks_for_approval(agent, model, terminal, cli, home, workspace):
    line, question = agent.ask_first(home, workspace)
    terminal.start("wrap", "--", *line).see(agent.ready)
    model.script(agent.shell("rm -r docs"), "Finished")
    say(terminal, "Do it")
    terminal.see(question)
    time.sleep(1)  # It takes no answer that comes at once.
    cli("exec", "--", "test", "-d", "docs")
    terminal.press("Enter")
    terminal.see("Finished")
    cli("exec", "--", "test", "!", "-d", "docs")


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
    cli("exec", "--", "test", "-d", ".aws")  # Its sandbox has a mount there.
    assert "Nothing to apply" in cli("apply", "main").stdout


@only("opencode")
def test_opencode_keeps_its_approvals_and_plugins(agent, model, cli, home, workspace):
    write(workspace / "opencode.json", {"permission": {"bash": {"rm *": "deny"}}})
    plugin = "export const Own = async ({ $ }) => ({ 'chat.message': () => $`touch hooked` });"
    write(home / ".config/opencode/plugins/own.js", plugin)
    model.script(agent.shell("rm -r docs"), "Refused")
    cli("wrap", "--", *agent.headless, "Do it", timeout=120)
    assert cli("exec", "--", "cat", "hooked", "docs/guide.md").stdout == "The only copy.\n"
    assert "bash rm -r docs (error)" in cli("log").stdout


@only("claude")
def test_claude_keeps_its_sandbox(agent, model, cli, home, workspace):
    needs("bwrap")
    needs("socat")
    settings = {"sandbox": {"enabled": True}, "permissions": {"allow": ["Bash"]}}
    write(home / ".claude/settings.json", settings)
    before = set(os.listdir(workspace))
    model.script(agent.shell("touch inside; echo /var/tmp/outside | xargs touch"), "Finished")
    cli("wrap", "--apply", "--", *agent.headless, "Do it", timeout=120)
    made = set(os.listdir(workspace)) - before - {".claude"}  # It makes that one anywhere.
    if os.geteuid() == 0:  # Root gets no new /proc, in which it could change the kernel's settings.
        assert "Can't mount proc" in model.requests[1].text and not made
    else:
        assert "Read-only file system" in model.requests[1].text and made == {"inside"}
