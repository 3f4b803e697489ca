"""`wrap` and `rewind`, around a stand-in for Claude Code. `tests/agents` has the real programs."""

import json
import os
import sys
import threading
import time
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from psutil import process_iter

from forkback.meta import best_of
from forkback.repo.repo import core_of
from forkback.trace.wrapped import Called
from tests.support.files import stored_bytes
from tests.support.servers import when_listening
from tests.support.waiting import host_processes, unique_sleep, wait_until
from tests.support.wrapping import suspend, wrapping

KEY, TOKEN, RENEWED = "sk-made-up-key-1", "made-up-token-1", "made-up-token-2"
BOTH_DRIVERS = pytest.mark.parametrize("driver", ["linux", "portable"])


def summaries(repo, name="main"):
    return [step.event.summary() for step in reversed(repo.log(name))][1:]


def step_of(repo, text):
    return next(step for step in repo.log() if step.event.summary().startswith(f"Bash {text}"))


@pytest.fixture
def gateway():
    """A server on the host's loopback, in the place of a model."""
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@BOTH_DRIVERS
def test_a_rewind_takes_files_server_and_conversation_back(
    terminal, cli, repo, workspace, monkeypatch, driver, port
):
    monkeypatch.setenv("FORKBACK_DRIVER", driver)
    terminal.start("wrap", "--", "claude").see("ready>")
    assert "already" in cli("wrap", "--", "claude", status=1).stderr
    (workspace / "mine").write_text("edited-meanwhile")
    serve = f"echo $$ >pid; exec {sys.executable} -m http.server {port} # background"
    look = f"cat mine; {when_listening(port)}"  # The server may start too slowly for its own step.
    terminal.send(f"{serve} ;; {look} ;; rm -r src; kill $(cat pid); echo gone", "gone]")
    wait_until(lambda: repo.log()[0].type == "wrap_reply")
    assert [step.type for step in repo.log()][::-1] == [
        *("start", "sync", "wrap_prompt", *["wrap_tool"] * 3, "wrap_reply")
    ]
    served, prompted = repo.log()[3:5]
    assert core_of(repo).snapshot(served).processes or served.time - prompted.time >= 2

    cli("rewind", step_of(repo, "cat mine").id)
    terminal.see("Starting claude.\nready>")
    fetch = f"curl -s --retry 9 --retry-connrefused localhost:{port}/src/app.py | head -c 9"
    terminal.send(fetch, "I remember [started edited-meanwhile def greet]")
    assert "Undid revert" in cli("undo").stdout
    terminal.see("Starting claude.\nready>", times=2)
    terminal.send("ls src 2>&-", "I remember [started edited-meanwhile gone]")

    terminal.press("C-]")
    terminal.see("Rewind to just after which step?")
    terminal.type("Bash gone")
    terminal.see("-def greet")
    terminal.press("Enter")
    terminal.see("Starting claude.\nready>", times=3)
    terminal.send("quit", "Not applied to your files: pid, src", "exit status 0")


def test_an_agent_follows_a_move_that_comes_while_it_is_starting(terminal, repo, main, home):
    terminal.start("wrap", "--", "claude").see("ready>")
    terminal.send("echo one ;; echo two", "I remember [one two]")
    wait_until(lambda: repo.log()[0].type == "wrap_reply")
    one, two = step_of(repo, "echo one"), step_of(repo, "echo two")

    for pause in (0, 0.01, 0.02, 0.04, 0.08):  # These meet it at different points of its start.
        for step in (two, one):
            time.sleep(pause)
            main.revert(step)
    program = str(home / "bin/claude")  # Keys that are typed before it runs may be dropped.
    wait_until(
        lambda: any(program in (each.info["cmdline"] or ()) for each in process_iter(["cmdline"]))
    )
    terminal.send("echo three", "I remember [one three]")


def test_logins_stay_out_of_the_store_and_outlast_a_rewind(cli, repo, home, gateway, tmp_path):
    login = home / ".claude/.credentials.json"
    login.parent.mkdir()
    login.write_text(json.dumps({"accessToken": TOKEN}))
    copy = "$CLAUDE_CONFIG_DIR/.credentials.json"
    calls = [
        f"curl -so /dev/null -w %{{http_code}} {gateway}",
        f"cat {copy}; grep -z ^ANTHROPIC_API /proc/$PPID/environ | tr -d '\\0'",
        "sleep 600 >&- 2>&- & (sleep 600; true) >&- 2>&- &",
        f"sed -i s/n-1/n-2/ {copy}; cat {copy}",
    ]
    env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": gateway}
    done = cli("wrap", "--network", "none", "--", "claude", "-p", " ;; ".join(calls), env=env)
    assert all(text in done.stdout for text in ("[200 ", KEY, TOKEN, RENEWED))
    assert RENEWED in login.read_text() and login.stat().st_mode & 0o777 == 0o600
    assert not any(step.event.connections for step in repo.log())
    assert cli("exec", "--", "curl", "-s", gateway, status=None).returncode

    cli("rewind", step_of(repo, "sleep").id)
    assert RENEWED in cli("wrap", "--", "claude", "-p", f"cat {copy}", env=env).stdout
    cli("stop")
    exported = cli("export", "main").stdout
    stored = stored_bytes(repo) + exported.encode()
    assert not [secret for secret in (KEY, TOKEN, RENEWED) if secret.encode() in stored]
    trajectory = json.loads(exported)
    calling = [step for step in trajectory["steps"] if "tool_calls" in step]
    assert trajectory["agent"]["name"] == "claude"
    assert calling[0]["tool_calls"][0]["arguments"] == {"command": calls[0]}
    assert calling[0]["observation"]["results"][0]["content"] == "200"
    assert len(cli("export", "main", "--format", "jsonl").stdout.splitlines()) == 5


@BOTH_DRIVERS
@pytest.mark.parametrize("ending", ["rewind", "wrap killed", "newer login"])
def test_a_token_that_is_renewed_at_the_last_moment_is_kept(
    cli, repo, main, home, workspace, monkeypatch, driver, ending
):
    monkeypatch.setenv("FORKBACK_DRIVER", driver)
    login = home / ".claude/.credentials.json"
    login.parent.mkdir()
    login.write_text(json.dumps({"accessToken": TOKEN}))
    start, before, after = main.head, unique_sleep(), unique_sleep()
    renew = "until [ -e go ]; do sleep .02; done; sed -i s/n-1/n-2/ $CLAUDE_CONFIG_DIR/.cred*"
    with wrapping(workspace, "claude", "-p", f"{before} & {renew}; {after}") as wrap:
        wait_until(lambda: host_processes(before))
        suspend(wrap, repo)
        cli("exec", "touch", "go")
        wait_until(lambda: host_processes(after))
        assert TOKEN in login.read_text()
        if ending == "newer login":
            login.write_text(json.dumps({"accessToken": "of-another-account"}))
        if ending == "wrap killed":
            wrap.kill()
        else:
            cli("rewind", start.id)
        expected = "of-another-account" if ending == "newer login" else RENEWED
        wait_until(lambda: expected in login.read_text())
    assert os.listdir(login.parent) == [login.name]


def test_a_mistyped_program_is_an_error_that_leaves_no_branch(cli, repo):
    said = cli("wrap", "--", "cluade", status=2).stderr
    assert "no program 'cluade'. Did you mean claude?" in said and not repo.branches()

    cli("exec", "cp", "/bin/true", "own")
    cli("wrap", "--", "./own")
    assert "Install it, or give its path" in cli("wrap", "--", "./other", status=2).stderr
    assert [step.type for step in repo.log()] == ["exec", "start"]


def test_a_headless_agent_goes_on_after_a_rewind_and_a_kill_keeps_its_steps(cli, repo, main):
    results = []
    prompt = "echo one ;; echo two ;; sleep 600"
    thread = threading.Thread(
        target=lambda: results.append(cli("wrap", "--", "claude", "-p", prompt))
    )
    thread.start()
    wait_until(lambda: "Bash echo two" in summaries(repo))
    cli("rewind", "~1")
    thread.join()
    assert results[0].stdout == "I remember [one]\n"

    unfinished = "echo three ;; touch half; kill -9 $PPID"
    killed = cli("wrap", "--apply", "--", "claude", "-p", unfinished, status=137)
    assert "Not applied to your files: half" in killed.stderr
    assert summaries(repo)[-2:] == ["Bash echo three", "changes by claude"]
    done = cli("wrap", "--apply", "--", "claude", "-p", "ls half")
    assert done.stdout == "I remember [one three half]\n" and "Not applied" not in done.stderr


@BOTH_DRIVERS
def test_an_agent_s_death_ends_its_unfinished_commands(cli, repo, driver, port):
    calls = [
        "sleep 601 >&- 2>&- &",
        f"setsid {sys.executable} -m http.server {port} &>/dev/null & "
        f"until curl -so /dev/null localhost:{port}; do sleep .05; done; "
        "sleep 602 & kill -9 $PPID; wait",
    ]
    env = {"FORKBACK_DRIVER": driver}
    cli("wrap", "--", "claude", "-p", " ;; ".join(calls), env=env, status=137)
    running = cli("ps", env=env).stdout
    assert "sleep 601" in running and "http.server" in running and "sleep 602" not in running


def test_ctrl_z_gives_the_terminal_to_the_users_shell(terminal, repo, workspace, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=":")
    terminal.tmux("new-session", "-d", "-x", "110", "-c", workspace, "bash --norc")
    terminal.send("forkback wrap -- claude", "ready>")
    terminal.send("echo one ;; echo two", "I remember [one two]", "ready>")
    terminal.press("C-z")
    terminal.see("Stopped")
    terminal.send("fg", "Drawn again\nready>")
    terminal.send("echo three", "I remember [one two three]", "ready>")

    terminal.press("C-z")
    terminal.see("Stopped", times=2)
    terminal.send(f"forkback rewind {step_of(repo, 'echo one').id[:10]}", "Reverted")
    terminal.send("fg", "ready>")
    terminal.send("echo four", "I remember [one four]", "ready>")
    terminal.send("quit", "To go on with this conversation, run `forkback wrap -- claude`.")


def test_a_notice_outlasts_the_agent_s_full_screen(terminal):
    terminal.start("wrap", "--", "claude", env={"DISABLE_HOOKS": "1"}).see("ready>")
    # The notice may come as soon as a call is in the transcript, so no call can set the screen up.
    terminal.send("/fullscreen")
    wait_until(lambda: terminal.tmux("display-message", "-p", "#{alternate_on}") == "1\n")
    terminal.send("touch made", "I remember")
    terminal.see("hooks of claude are not firing")
    assert terminal.text.startswith("forkback: The hooks")
    terminal.send("quit", "exit status 0")
    assert "hooks of claude are not firing" in terminal.text


def test_what_an_agent_caches_is_no_step_whoever_saves_it(cli, repo):
    prompt = f"echo one ;; echo cached > ~/cache; {(waiting := unique_sleep())}"
    thread = threading.Thread(target=lambda: cli("wrap", "--", "claude", "-p", prompt, status=None))
    thread.start()
    wait_until(lambda: host_processes(waiting))
    cli("sync", "main")
    cli("stop")
    thread.join()
    assert summaries(repo)[1:] == ["Bash echo one"]
    assert repo.branch().exec("cat ~/cache").output == "cached\n"


def test_a_step_holds_one_moment_of_a_call_that_runs_beside_it(cli, repo, workspace):
    (workspace / "count.py").write_text(
        "import time\n"
        "while True:\n"
        "    for name in 'first', 'second':\n"
        "        print(file=open(name, 'a'))\n"
        "    time.sleep(0.0005)\n"
    )
    calls = ["touch first second", f"exec {sys.executable} count.py # background", *["true"] * 30]
    cli("wrap", "--", "claude", "-p", " ;; ".join(calls))
    core = core_of(repo)
    states = [core.snapshot(step) for step in repo.log() if isinstance(step.event, Called)]
    assert len(states) == len(calls) and not any(state.processes for state in states)
    for tree in (state.workspace for state in states):
        first, second = (core.store.trees.find(tree, name) for name in (b"first", b"second"))
        assert first.size - second.size in (0, 1)


def test_a_conflict_names_the_command_that_settles_it(cli, main, workspace):
    main.exec("echo theirs > README.md")
    (workspace / "README.md").write_text("mine\n")
    said = cli("wrap", "--apply", "--", "claude", "-p", "true").stderr
    assert "conflict in README.md. Run `forkback sync main`" in said
    assert "Run `forkback apply main`" in said and "--ours" not in said


def test_what_apply_skips_is_said_once(terminal, workspace):
    terminal.start("wrap", "--apply", "--", "claude").see("ready>")
    for name in ("a", "b"):
        terminal.send(f"touch {name} /var/tmp/cache", "Applied main", "ready>")
    assert (workspace / "b").exists() and terminal.text.count("Skipped what was written") == 1


def test_a_hook_is_only_text(cli, repo, main):
    other = repo.fork(main, "other").head
    payloads = [
        "not JSON",
        '{"hook_event_name": 7}',
        '{"hook_event_name": "SessionStart", "transcript_path": "../../etc/passwd"}',
        '{"hook_event_name": "PostToolUse", "branch": "other", "tool_name": "\\u001b[2J\\ud800",'
        ' "tool_input": {"n": 123456789012345678901234567890}}',
    ]
    calls = (f"echo '{each}' | $CLAUDE_CONFIG_DIR/../../channel.*/ask" for each in payloads)
    cli("wrap", "--", "claude", "-p", " ;; ".join(calls))
    assert len([step for step in repo.log() if isinstance(step.event, Called)]) == 5
    assert "\x1b" not in cli("log").stdout and repo.branch("other").head == other
    assert {step.event.transcript.path[:17] for step in repo.log()[:-1]} == {".claude/projects/"}


def test_an_agent_whose_hooks_do_not_fire_is_watched_instead(cli, repo):
    env = {"DISABLE_HOOKS": "1"}
    done = cli("wrap", "--", "claude", "-p", "touch made; echo one", env=env)
    assert "hooks of claude are not firing" in done.stderr
    assert summaries(repo) == ["changes by claude"]
    assert "[one two]" in cli("wrap", "--", "claude", "-p", "echo two", env=env).stdout


@BOTH_DRIVERS
def test_any_program_gets_a_step_when_its_files_settle(terminal, cli, repo, monkeypatch, driver):
    monkeypatch.setenv("FORKBACK_DRIVER", driver)
    script = 'echo "has $(echo *)."; while read -r name; do touch $name; done'
    terminal.start("wrap", "--", "sh", "-c", script).see("has README.md src.")
    for count, name in enumerate(["a", "b"], 1):
        terminal.send(name)
        wait_until(lambda count=count: summaries(repo) == ["changes by sh"] * count)
    assert "needs a terminal" in cli("rewind", status=2).stderr
    cli("rewind", "main~1")
    terminal.see("has README.md a src.")
    terminal.press("C-d")
    terminal.see("Not applied to your files: a.", "exit status 0")


def test_files_that_come_and_go_are_no_failure(cli, repo):
    churn = "mkdir build; (cd build; seq 50 | xargs touch); rm -r build"
    done = cli("wrap", "--", "bash", "-c", f"until ((SECONDS > 3)); do {churn}; done; touch made")
    assert done.stderr.startswith("forkback: Not applied to your files: made.")


def test_best_of_takes_a_command(cli, main):
    attempt = "echo $FORKBACK_BRANCH | tail -c 2 | tee n"
    found = best_of("claude", attempt, branch=main, n=2, check="grep 2 n")
    assert found.best.output == "I remember [2]" and main.exec("cat n").output == "2\n"
    cli("run", "--best-of", "1", "--check", "test -e m", "touch m", "--", "sh")
