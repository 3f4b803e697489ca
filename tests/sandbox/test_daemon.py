"""The helper process: it comes and goes unseen, and its death loses no step."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import forkback
from forkback import Repo
from forkback.errors import UsageError
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.messages import VERSION
from forkback.sandbox.daemon.wire import socket_address
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.waiting import host_processes, unique_sleep, wait_until


def helpers(repo) -> list[int]:
    """The daemon, the parent of inits and the inits, oldest first."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.fsencode(core_of(repo).store.path) in (process / "cmdline").read_bytes().split(
                b"\0"
            ):
                started = int((process / "stat").read_text().rpartition(")")[2].split()[19])
                found.append((started, int(process.name)))
        except OSError:
            continue
    return [pid for _, pid in sorted(found)]


def test_killing_it_ends_the_sandboxes_and_loses_no_step(repo, main):
    sleep = unique_sleep()
    sh(main, f"echo kept > file; {sleep} &")
    os.kill(helpers(repo)[0], signal.SIGKILL)
    wait_until(lambda: not helpers(repo) and not host_processes(sleep))
    assert sh(main, "cat file") == "kept\n"
    assert len(host_processes(sleep)) == 1


def test_it_leaves_when_its_store_is_deleted(repo, main):
    sh(main, f"{unique_sleep()} &")
    os.unlink(core_of(repo).store.database.path)
    wait_until(lambda: not helpers(repo))


def test_an_empty_sandbox_goes_away_and_its_files_stay(repo, main):
    sh(main, "echo kept > file")
    wait_until(lambda: not core_of(repo).driver.sandbox("main").is_up())
    assert sh(main, "cat file") == "kept\n"


def test_containers_kept_from_a_burst_of_forks_show_nothing_of_it_and_then_go(repo, main):
    def burst(name):
        forks = [repo.fork(main, f"{name}{number}") for number in range(8)]
        assert [sh(fork, f"ls; touch {name}") for fork in forks] == ["mine\n"] * 8
        for fork in forks:
            repo.stop(fork)

    sh(main, "rm -rf *; touch mine")
    burst("first")
    burst("second")
    assert len(helpers(repo)) >= 2 + 8
    wait_until(lambda: len(helpers(repo)) <= 2 + 2)


def test_paths_with_commas_colons_and_spaces_work(tmp_path, monkeypatch):
    workspace = tmp_path / "a, b: 'c' é"
    workspace.mkdir()
    monkeypatch.setenv("FORKBACK_HOME", str(workspace / ("store, here: " + "x" * 120)))
    with Repo.open(workspace) as repo:
        try:
            sh(repo.branch("main"), "echo one > file")
            assert sh(repo.fork("main", "fork"), "pwd; find -type f") == f"{workspace}\n./file\n"
        finally:
            repo.stop()


def in_private_namespaces(setup: str, *command: str, cwd: Path, real_root=False, **env: str):
    """Run the command line after a set-up that is confined to new namespaces."""
    forkback = Path(sys.executable).with_name("forkback")
    unshare = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--user", "-r"]
    if real_root:
        del unshare[-2:]
    script = f'{setup}; forkback() {{ {forkback} "$@"; }}; {"; ".join(command)}'
    return subprocess.run(
        [*unshare, "sh", "-c", script],
        cwd=cwd,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )


def test_a_kernel_that_refuses_namespaces_is_explained(workspace):
    setup = "echo 0 > /proc/sys/user/max_net_namespaces"
    done = in_private_namespaces(setup, "forkback exec --driver linux -- true", cwd=workspace)
    assert done.returncode == 125
    assert "`forkback setup`" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to make a small disk")
def test_a_full_disk_is_explained_and_loses_nothing(workspace, forkback_home):
    done = in_private_namespaces(
        f"mount -t tmpfs -o size=16M small {forkback_home}",
        "forkback exec -- sh -c 'echo first > kept'",
        "forkback exec -- sh -c 'head -c 10M /dev/urandom > large'; echo status $?",
        f"mount -o remount,size=99M {forkback_home}",
        "forkback exec -- sh -c 'cat kept; wc -c large'",
        "forkback fsck",
        cwd=workspace,
        real_root=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("status 125\nfirst\n10485760 large\n")
    assert "full" in done.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to make a small disk")
@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_a_sync_that_fills_the_disk_leaves_none_of_it(workspace, forkback_home, driver):
    sleep = unique_sleep()
    done = in_private_namespaces(
        f"mount -t tmpfs -o size=16M small {forkback_home}",
        f"forkback exec -- sh -c '{sleep} &'",
        "echo new > added; yes | head -c 20M > large; forkback sync; echo status $?",
        "rm added large; forkback exec -- ls; forkback ps; forkback stop",
        cwd=workspace,
        real_root=True,
        FORKBACK_DRIVER=driver,
    )
    assert done.stdout.startswith("status 1\nREADME.md\nsrc\n"), done.stdout + done.stderr
    assert sleep in done.stdout
    assert "Traceback" not in done.stderr


def test_the_root_of_a_user_namespace_gets_a_working_sandbox(workspace):
    commands = "forkback exec -- touch made", "forkback exec -- ls made", "forkback stop"
    done = in_private_namespaces("true", *commands, cwd=workspace)
    assert done.returncode == 0, done.stderr
    assert "made" in done.stdout.split()


def test_the_default_store_works_inside_the_home_that_commands_write_to(workspace, tmp_path):
    """Without root, a home with a mount below it cannot be a single overlay."""
    (home := tmp_path / "home" / "me" / "mounted").mkdir(parents=True)
    (home.parent / ".profile").write_text("from the host\n")
    done = in_private_namespaces(
        f"mount -t tmpfs none {home}",
        "forkback exec -- sh -c 'cd; echo added | tee -a .profile .local/file mounted/file'",
        "forkback stop >&2",
        "forkback exec -- sh -c 'cd; cat .profile .local/file mounted/file; ls .local/share/*/*/'",
        "forkback stop >&2; ls ~/mounted; cat ~/.profile",
        cwd=workspace,
        HOME=str(home.parent),
        FORKBACK_HOME="",
        XDG_DATA_HOME="",
    )
    assert done.stdout == "added\nfrom the host\nadded\nadded\nadded\nfrom the host\n", done.stderr


def test_a_resting_daemon_is_used_again_only_if_a_new_one_would_be_the_same(
    repo, workspace, tmp_path, monkeypatch
):
    forkback_copy = release_with_version(VERSION, tmp_path / "copy")
    server = tmp_path / "copy/forkback/sandbox/daemon/server.py"
    server.write_text(server.read_text().replace("_AFTER = 10.0,", "_AFTER = 0.0,"))

    def daemon_of_a_command(*launcher) -> int:
        subprocess.run([*launcher, *forkback_copy, "exec", "--", "true"], cwd=workspace, check=True)
        wait_until(lambda: len(helpers(repo)) == 2)  # It rests, and keeps no container.
        return helpers(repo)[0]

    first = daemon_of_a_command()
    with socket.socket(socket.AF_UNIX) as caller, socket_address(core_of(repo).store.path) as at:
        caller.connect(at)
        wait_until(lambda: len(helpers(repo)) > 2)  # It has begun on a container, unasked.
    wait_until(lambda: len(helpers(repo)) == 2)
    monkeypatch.setenv("SOME_KEY", "is no reason")
    assert daemon_of_a_command() == first
    server.write_text(server.read_text() + "# Upgraded.\n")
    assert (second := daemon_of_a_command()) != first
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert (third := daemon_of_a_command()) != second
    assert daemon_of_a_command("prlimit", "--fsize=1000000000") != third


@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_an_upgrade_replaces_a_daemon_that_holds_processes(repo, workspace, tmp_path, driver):
    needs("criu")
    command = [*release_with_version(VERSION, tmp_path / "copy"), "exec", f"--driver={driver}"]
    sleep = unique_sleep()
    subprocess.run([*command, "--", "sh", "-c", f"{sleep} &"], cwd=workspace, check=True)
    before = helpers(repo)
    with open(tmp_path / "copy/forkback/sandbox/daemon/server.py", "a") as source:
        source.write("# Upgraded.\n")

    def run(name):
        line = [*command, "-b", name, "--", "true"]
        return subprocess.run(line, cwd=workspace, capture_output=True, text=True)

    with ThreadPoolExecutor() as threads:
        results = list(threads.map(run, ["main", "second", "third"]))
    assert [done.returncode for done in results] == [0] * 3, results
    assert ("restarted" in results[0].stderr) == (driver == "portable")
    assert len(host_processes(sleep)) == 1
    assert not set(before) & set(helpers(repo))


def release_with_version(version: int, folder: Path):
    """The command line of a copy of this package that speaks another version of the messages."""
    copy = shutil.copytree(Path(forkback.__file__).parent, folder / "forkback")
    source = Path(copy, "sandbox/daemon/messages.py")
    source.write_text(source.read_text().replace(f"VERSION = {VERSION}", f"VERSION = {version}"))
    program = f"import sys; sys.path.insert(0, {str(folder)!r}); import forkback.cli as c; c.main()"
    return [sys.executable, "-c", program]


@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_an_older_daemon_is_replaced_and_its_processes_live_on(
    cli, repo, workspace, tmp_path, monkeypatch, driver
):
    needs("criu")
    monkeypatch.setenv("FORKBACK_DRIVER", driver)
    older = [*release_with_version(VERSION - 1, tmp_path / "older"), "exec", "--", "sh", "-c"]
    late = "until [ -e go ]; do sleep 0.02; done; echo $$ >> late"
    with subprocess.Popen(
        [*older, f"sh -c '{late}; exec {(sleep := unique_sleep())}' & echo; exec {sleep}1"],
        cwd=workspace,
        stdout=subprocess.PIPE,
    ) as at_work:
        at_work.stdout.readline()
        assert "older version of Forkback is running a command" in cli("ps", status=1).stderr
        os.kill(*wait_until(lambda: host_processes(f"{sleep}1")), signal.SIGTERM)
    subprocess.run([*older, "(sleep 0.3; touch go) &"], cwd=workspace, check=True)
    wait_until(lambda: host_processes(sleep))
    before = helpers(repo)

    done = cli("exec", "--", "sh", "-c", "wc -l < late")
    assert (done.stdout, "restarted" in done.stderr) == ("1\n", driver == "portable")
    assert len(host_processes(sleep)) == 1
    assert not set(before) & set(helpers(repo))
    refused = subprocess.run([*older, "true"], cwd=workspace, capture_output=True, text=True)
    assert "Another version of Forkback" in refused.stderr


def test_messages_keep_odd_bytes_and_the_codes_of_notices(repo, main, monkeypatch):
    monkeypatch.setenv("FORKBACK_CRIU", "/nonexistent/criu")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/not\udcffutf8")
    assert sh(main, f"""[[ $PATH == *$'\\xff'* ]] && echo kept; {unique_sleep()} &""") == "kept\n"
    [notice] = core_of(repo).driver.sandbox("other").wake(main.head.snapshot)
    assert notice.code == "processes-restarted"
    with pytest.raises(UsageError, match="No background process has the id 7"):
        core_of(repo).driver.sandbox("main").read_process(main.head.snapshot, 7)


def test_a_workspace_that_was_mounted_ahead_serves_only_its_own_snapshot(repo, main):
    for text in "abcd":
        sh(main, f"echo {text} >step")
        unused = repo.fork(main, f"unused-{text}")
        sh(main, f"echo {text}{text} >step")
        fork = repo.fork(main, f"fork-{text}")
        assert [sh(fork, "cat step; rm step"), sh(unused, "cat step")] == [
            f"{text * 2}\n",
            f"{text}\n",
        ]
