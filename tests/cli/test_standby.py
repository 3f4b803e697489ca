"""A command that a standby runs does what it would have done in a process of its own."""

import json
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from forkback.cli.standby.control import stop_standbys
from tests.support.waiting import host_processes, is_alive, unique_sleep, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has standbys")

FORKBACK = str(Path(sys.executable).with_name("forkback"))
SECRET = "sk-made-up-for-the-standby"


class Standbys:
    def __init__(self, home, workspace):
        self.folder = home / "stores/standby"
        self._workspace = workspace

    def sockets(self):
        """Each standby's address, with the time at which it was ready."""
        found = {}
        for path in self.folder.glob("?" * 16 + "*.*"):
            with suppress(FileNotFoundError):
                found[path.name] = path.stat().st_ctime_ns
        return found

    def processes(self, folder=None):
        """Those that work in a folder, which by default is that of the standbys."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd().startswith(str(folder or self.folder)):
                    found.append(process)
        return found

    def run(self, *args, env=None, under=(), **options):
        """The result's `is_warm` tells whether the standby ran it, by what had to be imported."""
        done = subprocess.run(
            [*under, FORKBACK, *args],
            env=os.environ | (env or {}),
            capture_output=True,
            **{"cwd": self._workspace, "input": "", "text": True} | options,
        )
        lines = done.stderr.splitlines(keepends=True)
        done.is_warm = "forkback.cli.entry" not in done.stderr
        done.stderr = "".join(line for line in lines if not line.startswith("import time:"))
        return done

    def warm_up(self, *args, **options):
        """Run a command that no standby is fit for, and wait for the one that it starts."""
        before = self.sockets().items()
        done = self.run(*args or ["ps"], **options)
        assert not done.is_warm
        wait_until(lambda: self.sockets().items() - before)
        return done


@pytest.fixture
def standbys(forkback_home, workspace, monkeypatch):
    monkeypatch.delenv("FORKBACK_STANDBY")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    yield Standbys(forkback_home, workspace)
    stop_standbys()


def test_commands_give_the_same_results(standbys, workspace):
    standbys.warm_up("exec", "--", "true")
    line = "cat; pwd; echo $GIVEN >&2; exit 7"
    cases = [
        (["exec", "-i", "-e", "GIVEN", "--", "sh", "-c", line], 7),
        (["-C", "..", "show", "né\udcff"], 2),
        (["log", "--no-such-flag"], 2),
        (["branches", "--json"], 0),
    ]
    for args, status in cases:
        options = {"cwd": workspace / "src", "input": "piped é\n"}
        warm = standbys.run(*args, env={"GIVEN": "value"}, **options)
        cold = standbys.run(*args, env={"GIVEN": "value", "FORKBACK_STANDBY": "0"}, **options)
        assert (warm.is_warm, cold.is_warm) == (True, False)
        assert (warm.returncode, warm.stdout, warm.stderr) == (status, cold.stdout, cold.stderr)
    piped = standbys.run(
        "exec", "--", "yes", under=["bash", "-c", '"$@" | head -1; exit $PIPESTATUS', ""]
    )
    assert (piped.is_warm, piped.returncode, piped.stdout) == (True, 141, "y\n")


def test_an_agent_gets_only_its_own_variables_and_descriptors(standbys, script, tmp_path):
    first = ["run", "-m", script({"text": "one"}), "Go."]
    assert standbys.warm_up(*first, env={"FIRST_KEY": SECRET}).stdout == "one\n"
    [standby] = standbys.processes()
    assert SECRET not in str([standby.environ(), standby.cmdline()])

    with open(script({"text": "two"}).removeprefix("script:")) as file:
        second = ["run", "-b", "other", "-m", f"script:/dev/fd/{file.fileno()}", "Go."]
        done = standbys.run(*second, env={"OPENAI_API_KEY": SECRET}, pass_fds=[file.fileno()])
    assert (done.is_warm, done.stdout) == (True, "two\n")
    done = standbys.run("run", "-b", "third", "Go.")
    assert done.is_warm and "no key is set" in done.stderr
    # A library reads this one as it is imported.
    assert not standbys.run("run", "--no-such-flag", env={"PYDANTIC_DISABLE_PLUGINS": "1"}).is_warm


def test_a_cloud_library_is_not_loaded_ahead_as_it_may_read_keys(standbys, tmp_path):
    (package := tmp_path / "library/modal").mkdir(parents=True)
    (package / "exception.py").write_text("AuthError = NotFoundError = AttributeError")
    read = f"print('read', file=open('{tmp_path}/reads', 'a'))"
    (package / "__init__.py").write_text(f"{read}\ndef __getattr__(name): return object")
    env = {"PYTHONPATH": str(package.parent)}
    done = standbys.warm_up("exec", "--driver", "modal", "--", "true", env=env)
    assert "needs a key" in done.stderr
    assert (tmp_path / "reads").read_text() == "read\n"


def test_changed_code_is_never_served(standbys, tmp_path):
    (library := tmp_path / "library").mkdir()
    (module := library / "sitecustomize.py").write_text("import os; os.getcwd")
    env = {"PYTHONPATH": str(library), "PYTHONDONTWRITEBYTECODE": "1"}
    standbys.warm_up(env=env)
    os.link(module, tmp_path / "in-another-venv.py")
    assert standbys.run("ps", env=env).is_warm
    module.write_text("import os; os.getpid")
    standbys.warm_up(env=env)
    (library / "installed-1.0.dist-info").mkdir()
    assert not standbys.run("ps", env=env).is_warm


def test_a_caller_who_is_unlike_the_standby_runs_the_command(standbys):
    standbys.warm_up()
    [standby] = standbys.processes()
    [name] = standbys.sockets()
    with open(standbys.folder / "lock", "r+") as lock:
        os.lockf(lock.fileno(), os.F_LOCK, lock.seek(1))  # No other standby can load meanwhile.
        for under in (
            ["sh", "-c", 'umask 0073; exec "$@"', ""],
            ["prlimit", "--nofile=333:"],
            ["nice"],
            ["sh", "-c", 'trap "" USR2; exec "$@"', ""],
            ["setpriv", "--no-new-privs"],
            ["env", "PYTHONPATH=/elsewhere"],
        ):
            done = standbys.run("ps", under=under)
            assert (done.is_warm, done.returncode) == (False, 0), under
        assert standbys.run("ps").is_warm

        # Knowing the socket's name and the key is not enough, and neither is being alike.
        ask = [sys.executable, "-c", ASK, standbys.folder, name]
        key = standby.environ()["FORKBACK_STANDBY_KEY"]
        answers = [
            subprocess.run(command, env=os.environ, input=b"", capture_output=True).stdout[:5]
            for command in ([*ask, key], [*ask, "wrong"], ["setpriv", "--nnp", *ask, key])
        ]
        assert answers == [b"True\n", b"False", b"False"]


ASK = """
import marshal, os, socket, sys
os.chdir(sys.argv[1])
(connection := socket.socket(socket.AF_UNIX)).connect(sys.argv[2])
request = marshal.dumps((sys.argv[3].encode(), ["forkback", "--version"], dict(os.environ), [1]))
socket.send_fds(connection, [len(request).to_bytes(4)], [os.open(".", os.O_PATH), 2])
connection.sendall(request)
print(any(connection.recv(4)))
"""


@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_a_sandbox_cannot_get_the_key(standbys, driver):
    standbys.warm_up()
    [standby] = standbys.processes()
    line = f"cat /proc/{standby.pid}/environ; env; echo ran"
    done = standbys.run("exec", "--driver", driver, "--", "sh", "-c", line)
    assert done.is_warm and done.stdout.endswith("ran\n")
    assert "STANDBY_KEY" not in done.stdout


def test_a_signal_for_the_caller_reaches_the_command(standbys, workspace, cli):
    standbys.warm_up("exec", "--", "true")
    [standby] = standbys.processes()
    for number, status in (signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9):
        sleep = unique_sleep()
        command = [FORKBACK, "exec", "--", "sh", "-c", f"touch made-{number}; echo ready; {sleep}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=workspace, env=os.environ, **pipes) as caller:
            assert caller.stdout.readline() == b"ready\n"
            is_warm = any(map(is_alive, standby.children()))
            caller.send_signal(number)
            assert (is_warm, caller.wait(20), caller.stdout.read()) == (True, status, b"")
        wait_until(lambda sleep=sleep: not host_processes(sleep))
    assert cli("exec", "--", "sh", "-c", "echo made-*").stdout == "made-15 made-2 made-9\n"


def test_on_a_terminal_the_command_is_part_of_the_job(standbys, terminal, workspace, script):
    (workspace / ".mcp.json").write_text(json.dumps({"mcpServers": {"a": {"command": "true"}}}))
    run = shlex.join([FORKBACK, "run", "-m", script({"text": "Yes."}), "Go."])
    shell = "exec env -u PYTHONPROFILEIMPORTTIME bash --norc -b"
    terminal.tmux("new-session", "-d", "-x", "200", "-c", workspace, shell)
    terminal.send(run, "[y/N]")
    terminal.send("n", "Done.")
    wait_until(standbys.sockets)
    [standby] = standbys.processes()

    terminal.send(f"{run} -b two &", "[y/N]", "Stopped")  # It may not read in the background.
    [child] = filter(is_alive, standby.children())
    assert child.status() == "stopped"
    terminal.send("fg")
    wait_until(lambda: child.status() != "stopped")
    terminal.press("C-z")
    terminal.see("Stopped", times=2)
    wait_until(lambda: child.status() == "stopped")
    terminal.send("fg; echo status $?")
    wait_until(lambda: child.status() != "stopped")
    terminal.send("n", "Done.", "status 0")

    terminal.send(run, "[y/N]")
    terminal.press("C-c")
    terminal.see("Aborted!")
    terminal.send("echo status $?", "status 1")

    terminal.send(run, "[y/N]")
    running = [standby, *standby.children()]
    terminal.tmux("kill-server")
    wait_until(lambda: not any(map(is_alive, running)))


def test_a_closed_terminal_leaves_none_behind(standbys, terminal, workspace, script, tmp_path):
    chat = shlex.join([FORKBACK, "-m", script({"text": "Yes."})])
    line = f"trap : HUP; env -u PYTHONPROFILEIMPORTTIME {chat}; touch {tmp_path}/ended"
    terminal.tmux("new-session", "-d", "-x", "200", "-c", workspace, "sh", "-c", line)
    terminal.see("nothing to apply")
    terminal.tmux("kill-server")
    wait_until((tmp_path / "ended").exists)
    assert not standbys.folder.exists()


def test_workspaces_share_a_standby_and_their_commands_leave_nothing_in_it(standbys, tmp_path):
    standbys.warm_up()
    [standby] = standbys.processes()
    for folder in (folders := [tmp_path / name for name in "abcd"]):
        folder.mkdir()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda folder: standbys.run("ps", cwd=folder).is_warm, folders))
    wait_until(lambda: not standby.children())
    assert standbys.processes() == [standby]


def test_standbys_are_few_and_end_with_stop_or_in_time(standbys, cli, workspace):
    for zone in "ABCD":
        standbys.warm_up(env={"TZ": zone})
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda zone: standbys.run("ps", env={"TZ": zone}), "EFGHI"))
    wait_until(lambda: not standbys.processes(workspace))  # That is where each one starts.
    wait_until(lambda: len(standbys.processes()) == len(standbys.sockets()) == 3)
    running = standbys.processes()
    cli("stop")
    assert not any(map(is_alive, running))

    standbys.warm_up(env={"FORKBACK_STANDBY": "2.5"})
    wait_until(lambda: not standbys.processes() and not standbys.sockets())


def test_none_is_started_if_it_is_off_or_for_other_commands(standbys, cli):
    cli("ps", env={"FORKBACK_STANDBY": "0"})
    cli("run", "--agent=no:such", "Go.", status=2)
    cli("--version")
    assert "Set it to a number" in cli("ps", env={"FORKBACK_STANDBY": "no"}, status=2).stderr
    assert not standbys.folder.exists()
