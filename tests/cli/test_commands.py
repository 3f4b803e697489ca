"""The commands other than `exec`, called in this process on real stores and sandboxes."""

import json

import pytest
from click.testing import CliRunner

from forkback.cli.group import commands
from forkback.cli.views.graph import draw
from tests.support.files import git, sh, write
from tests.support.waiting import host_processes, unique_sleep, wait_until


@pytest.fixture
def run(workspace):
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(
            commands, [*arguments, "-C", str(workspace)], catch_exceptions=False, color=True
        )
        assert result.exit_code == status, result.output
        return result

    return invoke


def test_a_session_from_fork_to_apply(run, cli, repo, main, workspace):
    sh(main, "echo wrecked > src/app.py")
    run("fork", "main~1", "retry")
    assert "leaving 1 step behind" in run("revert", "main", "main~1").stdout
    sh(repo.branch("retry"), "echo fixed > src/app.py")
    run("merge", "retry", "main")
    run("discard", "retry")
    git(workspace, "apply", "--check", input=run("diff", "main").stdout_bytes)
    assert json.loads(run("apply", "main", "--json").stdout)["paths"] == ["src/app.py"]
    assert "Undid apply main" in run("undo").stdout
    run("redo")
    assert (workspace / "src/app.py").read_text() == "fixed\n"
    rows = [row.split("(main) ")[-1] for row in cli("log", "--graph").stdout.splitlines()]
    assert [row[:3] for row in rows] == ["mer", "├─╮", "│ ●", "├─╯", rows[-1][:3]]
    assert "Verified 2 steps" in run("replay", "main", "--verify").stdout
    assert "sound" in run("fsck").stdout
    assert "Removed 2 commits" in run("gc", "--keep-days", "0").stdout


def test_reports_as_json(run, repo, main):
    step = main.exec("echo hi; touch file").commit
    log = json.loads(run("log", "--json").stdout)
    assert [(each["id"], each["type"]) for each in log] == [
        (step.id, "exec"),
        (log[1]["id"], "start"),
    ]
    assert log[0]["parents"] == [log[1]["id"]]
    shown = json.loads(run("show", step.id[:6], "--json").stdout)
    assert (shown["event"]["output"], shown["changes"]) == ("hi\n", {"file": "added"})
    assert json.loads(run("branches", "--json").stdout)[0]["name"] == "main"
    assert json.loads(run("diff", "main", "--json").stdout)["paths"] == ["file"]
    assert len(json.loads(run("replay", "main", "--json").stdout)["steps"]) == 2
    assert len(json.loads(run("log", "-n1", "--json").stdout)) == 1
    assert "failed" not in {check["status"] for check in json.loads(run("doctor", "--json").stdout)}


def test_a_conflict_exits_with_1_and_lists_the_paths(run, main, workspace):
    sh(main, "echo agent > README.md")
    write(workspace, {"README.md": "user"})
    result = run("apply", "main", "--json", status=1)
    assert json.loads(result.stdout) == {"conflicts": ["README.md"]}
    assert "README.md" in result.stderr


def test_a_step_that_differs_exits_with_1(run, main):
    step = main.exec("date +%N").commit
    assert step.short_id in run("replay", "main", "--verify", status=1).stdout


def test_control_codes_are_spelled_out(run, main):
    sh(main, "printf '\x1b]0;title\x07\\r'; touch '\x1b]x' $'\\xff'")
    for command in (["log"], ["show", "main"], ["replay", "main"], ["branches"], ["apply", "main"]):
        output = run(*command).output
        assert "\\x1b]" in output
        assert not any(code in output for code in ("\x1b]", "\x07", "\r"))


def test_ps_and_stop(run, main):
    sleep = unique_sleep()
    sh(main, f"{sleep} &")
    wait_until(lambda: f"running  {sleep}" in run("ps").stdout)
    run("stop")
    wait_until(lambda: not host_processes(sleep))
    assert f"parked  {sleep}" in run("ps").stdout
    sh(main, "true")
    wait_until(lambda: host_processes(sleep))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["log", "nope"], 2, "Use a branch (main)"),
        (["show", "main~9"], 2, "too far"),
        (["fork", "main", "a b"], 2, "not a valid branch name"),
        (["revert", "nope", "main"], 2, "no branch 'nope'"),
        (["merge", "main", "nope"], 2, "no branch 'nope'"),
        (["sync", "nope"], 2, "no branch 'nope'"),
        (["stop", "nope"], 2, "no branch 'nope'"),
        (["undo"], 1, "forkback revert"),
        (["lgo"], 2, "Did you mean log?"),
        (["Fix the test"], 2, "`forkback run PROMPT`"),
    ],
)
def test_bad_input_gets_a_remedy(run, main, arguments, status, message):
    assert message in run(*arguments, status=status).stderr


def test_an_empty_store_reads_as_empty(run):
    assert (
        json.loads(run("log", "--json").stdout)
        == json.loads(run("branches", "--json").stdout)
        == []
    )
    assert "no steps yet" in run("log").stderr


def test_help_lists_every_command(cli):
    listed = cli("--help").stdout
    assert all(f"\n  {name} " in listed for name in commands.list_commands(None))
    assert "...\n" not in listed.partition("Commands:")[2]


def test_the_graph_joins_lanes_across_others():
    nodes = [("a", ["r"]), ("b", ["x"]), ("c", ["r"]), ("r", ["x"]), ("x", [])]
    rows = [row for row, _ in draw((node, parents, node) for node, parents in nodes)]
    assert rows == ["●", "│ ●", "│ │ ●", "├─│─╯", "● │", "├─╯", "●"]
