import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from forkback.repo.repo import core_of
from tests.models.fake_provider import MODELS, FakeProvider, Reply
from tests.support.agents import DONE, call, turn, use

CUSTOM = """
from forkback import create_deep_agent
from forkback.testing import ScriptedModel

def deploy() -> str:
    return "deployed"

def helper(name):
    model = ScriptedModel([{"tool_calls": [{"name": "ls"}]}, {"text": "\\x1b[2Jreport"}])
    return {"name": name, "description": "d", "system_prompt": "p", "model": model}

tasks = [{"name": "task", "args": {"description": "x", "subagent_type": n}} for n in "ab"]
model = ScriptedModel([{"tool_calls": [*tasks, {"name": "deploy"}]}, {"text": "shipped"}])
agent = create_deep_agent(
    model, [deploy], subagents=[helper("a"), helper("b")], interrupt_on=["deploy"]
)
"""


def test_run_stops_at_the_limit_and_resume_needs_no_model(cli, script, workspace):
    plan = call("write_todos", todos=[{"content": "Greet", "status": "in_progress"}])
    model = script(turn(plan, call("execute", command="echo hi > hi.txt")), {"text": "\x1b[2Jdone"})
    stopped = cli("run", "-m", model, "--max-steps", "1", "-", input="\ufeffGreet\r\n", status=3)
    assert "[>] Greet" in stopped.stderr and "forkback resume main" in stopped.stderr
    (workspace / "README.md").write_text("edited")
    resumed = cli("resume", "main")
    assert resumed.stdout == "\\x1b[2Jdone\n"
    assert "forkback sync main" in resumed.stderr


def test_another_process_decides_and_keeps_the_rules(cli, script, repo):
    model = script(
        use("execute", command="echo 1 >> n"), use("execute", command="echo 2 >> n"), DONE
    )
    paused = json.loads(
        cli("run", "-m", model, "--ask", "execute", "--json", "go", status=3).stdout
    )
    assert paused["interrupts"][0]["args"] == {"command": "echo 1 >> n"}
    assert "echo 2" in cli("resume", "main", "--approve", status=3).stderr
    cli("resume", "main", "--decide", '{"type": "edit", "args": {"command": "echo 3 >> n"}}')
    assert repo.branch().exec("cat n").output == "1\n3\n"


def test_a_custom_agent_with_parallel_subagents(cli, workspace):
    (workspace / "team.py").write_text(CUSTOM)
    shown = cli("run", "--agent", "team:agent", "go", status=3).stderr
    assert "[a 1] > ls" in shown and "[b 2] > ls" in shown and "\x1b" not in shown
    assert "--agent" in cli("resume", "main", "--approve", status=2).stderr
    assert cli("resume", "main", "--approve", "--agent", "team:agent").stdout == "shipped\n"


@pytest.mark.parametrize(
    ("how", "status", "told"),
    [(signal.SIGINT, 130, "Interrupted"), (signal.SIGKILL, -9, "Outcome unknown")],
)
def test_a_run_that_is_stopped_mid_command_resumes(cli, script, workspace, repo, how, status, told):
    model = script(
        use("execute", command="echo once >> n"), use("execute", command="sleep 60"), DONE
    )
    command = [Path(sys.executable).with_name("forkback"), "run", "-m", model, "go"]
    with subprocess.Popen(command, cwd=workspace, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "sleep 60" in line)
        while repo.branch().head.type != "tool_intent":
            assert process.poll() is None
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status
    assert cli("resume", "main").stdout == "done\n"
    assert told in repo.branch().log()[1].event.details()
    assert repo.branch().exec("cat n").output == "once\n"


def test_a_provider_is_streamed_and_its_cost_is_logged(cli):
    with FakeProvider() as server:
        server.replies += [Reply(calls=[("ls", "{}")]), Reply("Two files.")]
        done = cli("run", "-m", MODELS["anthropic"], "go", env=server.environment())
    assert done.stdout == "Two files.\n"
    assert "2,000 in, 1,200 cached, 100 out, $" in done.stderr
    assert "600 cached" in cli("log").stdout


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["run", "go"], None, "ANTHROPIC_API_KEY"),
        (["run", " "], 2, "empty"),
        (["run", "--agent", "missing:agent", "go"], 2, "No module named 'missing'"),
        (["resume", "nowhere"], 2, "nowhere"),
        (["resume", "main", "--decide", "{"], 2, "not valid JSON"),
    ],
)
def test_bad_input_is_explained_and_starts_no_branch(cli, repo, args, status, message):
    done = cli(*args, status=status)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
    assert not core_of(repo).history.tips()
