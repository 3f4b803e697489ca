import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from forkback.errors import BusyError
from forkback.repo.repo import core_of, writer_of
from forkback.sandbox.protocol import Job
from tests.support.files import write
from tests.support.waiting import host_processes, unique_sleep, wait_until


@pytest.fixture
def start(workspace):
    """Start `forkback exec` on a shell line, and wait for its first line of output."""
    started = []

    def run(line):
        command = [Path(sys.executable).with_name("forkback"), "exec", "--", "sh", "-c", line]
        process = subprocess.Popen(
            command,
            cwd=workspace,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        assert process.stdout.readline()
        return process

    yield run
    for process in started:
        with process:
            process.kill()


def summaries(cli):
    return [step["summary"] for step in json.loads(cli("log", "--json").stdout)]


def test_status_streams_and_arguments_pass_through(cli):
    arguments = ["a b", "$HOME", "it's", "*", "", "-b", b"\xff\n"]
    script = 'printf "[%s]" "$@"; echo oops >&2; exit 7'
    done = cli("exec", "--", "sh", "-c", script, "sh", *arguments, status=7, text=False, input=b"")
    assert done.stdout == b"[a b][$HOME][it's][*][][-b][\xff\n]"
    assert done.stderr == b"oops\n"


def test_the_workspace_is_found_upward_and_the_command_runs_where_it_was_called(
    cli, workspace, tmp_path
):
    cli("log", cwd=workspace / "src")  # A look must not make a workspace of this directory.
    cli("-C", workspace, "exec", "touch", "top", cwd=tmp_path)
    done = cli("exec", "sh", "-c", "pwd; ls ../top", cwd=workspace / "src")
    assert done.stdout == f"{workspace}/src\n../top\n"


def test_an_empty_git_folder_above_is_not_taken_for_the_workspace(cli, workspace):
    (workspace.parent / ".git").mkdir()
    cli("exec", "--", "touch", "new")
    assert "diff --git a/new b/new" in cli("diff", "main").stdout


def test_only_the_variables_named_are_passed_in(cli):
    line = ["sh", "-c", "echo $ONE $TWO $SECRET_TOKEN"]
    env = {"ONE": "1", "SECRET_TOKEN": "s"}
    assert cli("exec", "-e", "ONE", "-e", "TWO=a=b", *line, env=env).stdout == "1 a=b\n"
    failed = cli("exec", "printenv", "SECRET_TOKEN", env=env, status=1)
    assert "--pass-env SECRET_TOKEN" in failed.stderr


def test_a_timeout_gives_124_and_keeps_the_output(cli):
    done = cli("exec", "--timeout", "2.5", "sh", "-c", "echo part; sleep 60", status=124)
    assert done.stdout == "part\n"
    assert "timed out after 2.5 s" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-b", "bad name"], "not a valid branch name"),
        (["--timeout", "nan"], "above zero"),
        (["-e", "NOT_SET_ANYWHERE"], "is not set"),
        (["-e", "1-1=x"], "cannot name a variable"),
    ],
)
def test_its_own_failures_give_125(cli, options, message):
    done = cli("exec", *options, "true", status=125)
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_workspace_past_the_limit_is_refused(cli):
    done = cli("exec", "true", status=125, env={"FORKBACK_MAX_FILES": "2"})
    assert "raise FORKBACK_MAX_FILES" in done.stderr


def test_ctrl_c_ends_the_command_and_records_the_step(cli, start):
    sleep = unique_sleep()
    process = start(f"touch made; echo ready; {sleep}")
    assert "is running in main" in cli("stop", "main", status=1).stderr
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 130
    assert not host_processes(sleep)
    assert summaries(cli)[0].endswith("(interrupted)")
    assert "added    made" in cli("show", "main").stdout
    assert "never finished" in cli("replay", "main", "--verify").stderr


def test_the_next_writer_closes_a_step_that_was_killed(cli, start):
    sleep = unique_sleep()
    process = start(f"touch made; echo ready; {sleep}")
    process.kill()
    process.wait()
    cli("exec", "test", "-e", "made")
    assert summaries(cli)[1].endswith("(outcome unknown)")
    wait_until(lambda: not host_processes(sleep))


@pytest.mark.parametrize(
    ("line", "status"), [("seq 200000; touch made", 0), ("touch made; yes", 141)]
)
def test_a_closed_pipe_loses_no_step(cli, start, line, status):
    process = start(line)
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (status, b"")
    cli("exec", "test", "-e", "made")


def test_input_is_passed_on_request_and_never_dropped_in_silence(cli):
    data = bytes(range(256)) * 4096
    digest = hashlib.sha256(data).hexdigest().encode()
    assert digest in cli("exec", "-i", "sha256sum", input=data, text=False).stdout
    unread = cli("exec", "--", "cat", input="secret")
    assert unread.stdout == "" and "`forkback exec -i`" in unread.stderr
    # A terminal holds at most 4,095 bytes of a line, and the last line here has no end.
    cli("exec", "-it", "sh", "-c", "cat >typed", input="x" * 9000 + "\n" + "y" * 5000)
    assert cli("exec", "wc", "-c", "typed").stdout == "14001 typed\n"
    assert cli("exec", "-t", "sh", "-c", "cat; test -t 0 && echo yes", input="").stdout == "yes\n"
    assert "not run again" in cli("replay", "main", "--verify").stderr


def test_no_editor_is_waited_for(cli):
    line = "git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit"
    done = cli("exec", "--timeout", "30", "sh", "-c", line, status=1, env={"EDITOR": "sleep 99;"})
    assert "empty commit message" in done.stderr


def test_commands_run_at_once_and_each_is_a_step(cli, start):
    sleep = unique_sleep()
    waiting = start(f"touch one; echo ready; until test -e go; do sleep 0.1; done; {sleep}; exit 4")
    killed = start("echo ready; sleep 600")
    killed.kill()
    killed.wait()
    cli("exec", "mv", "one", "go")
    # It may end only now, or its step could come before that of the command which woke it.
    os.kill(*wait_until(lambda: host_processes(sleep)), signal.SIGTERM)
    assert waiting.wait(30) == 4
    last, moved, lost, _ = summaries(cli)
    assert last.endswith("(exit 4)") and moved == "$ mv one go"
    assert lost.endswith("sleep 600'  (outcome unknown)")
    cli("fsck")
    assert not any(step["processes"] for step in json.loads(cli("log", "--json").stdout))


def test_a_command_ignores_no_signal_and_has_no_stray_descriptor(cli, main):
    line = "grep SigIgn /proc/self/status; ls /proc/self/fd"
    assert cli("exec", "sh", "-c", line).stdout == main.exec(line).output


def test_a_revert_ends_a_command_and_keeps_what_it_wrote(cli, start):
    cli("exec", "touch", "first")
    process = start("touch made; echo ready; sleep 600")
    assert "was still running" in cli("revert", "main", "main~1").stderr
    assert process.wait(30) == 137 and b"moved from elsewhere" in process.stderr.read()
    assert len(summaries(cli)) == 1
    cli("undo")
    assert summaries(cli)[0].endswith("(interrupted)")
    cli("exec", "test", "-e", "made")


def test_a_sync_does_not_overwrite_what_a_command_writes_meanwhile(
    start, main, workspace, monkeypatch
):
    start("echo ready; sleep 600")
    write(workspace, {"README.md": "from the user"})
    core = core_of(main)
    scan = core.workspace.scan

    def write_and_scan(*args, **options):
        core.driver.sandbox("main").run(main.head.snapshot, Job("echo late >README.md"))
        return scan(*args, **options)

    with monkeypatch.context() as patch, pytest.raises(BusyError, match="is writing README"):
        patch.setattr(core.workspace, "scan", write_and_scan)
        main.sync()
    assert main.exec("cat README.md").output == "late\n"


def test_a_command_waits_for_another_writer_to_record_and_none_starts_beside_it(cli, start, main):
    process = start("echo ready; until test -e go; do sleep 0.1; done")
    with writer_of(main) as writer:
        assert "already has a writer" in cli("exec", "true", status=125).stderr
        writer.run(Job("touch go"))
        assert b"another writer" in process.stderr.readline()
    assert process.wait(30) == 0
    assert summaries(cli)[0].endswith("done'")


def test_edits_to_a_small_workspace_are_pointed_out(cli, workspace):
    assert cli("exec", "true").stderr == ""
    write(workspace, {"README.md": "edited"})
    for command in (["exec", "true"], ["diff", "main"], ["apply", "main"]):
        assert "README.md. `forkback sync main`" in cli(*command).stderr
    assert "main (1 file)" in cli("branches").stderr
    cli("sync")
    assert cli("exec", "cat", "README.md").stdout == "edited"


def test_exec_loads_nothing_heavy(cli):
    loaded = cli("exec", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in loaded.splitlines()}
    assert "forkback.repo.repo" in modules
    assert not modules & {"click", "pydantic", "rich", "asyncio", "forkback.agent"}
