"""Nothing a command does reaches the host or another branch. Every target is the test's own."""

import os
import socket
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.files import sh, state
from tests.support.waiting import host_processes, unique_sleep, wait_until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root writes to system directories")


@pytest.mark.parametrize("parent", ["~", "/tmp", "/var/tmp", pytest.param("/opt", marks=as_root)])
def test_writes_outside_the_workspace_fork_and_revert_and_stay_off_the_host(repo, main, parent):
    with tempfile.TemporaryDirectory(dir=os.path.expanduser(parent)) as folder:
        for name in ("edited", "deleted", "tree/leaf", "moved/leaf"):
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text("host\n")
        on_host, before = state(Path(folder)), main.head
        listing = f"cd {folder}; grep -r . | sort"
        original = sh(main, listing)
        sh(main, f"cd {folder}; echo new | tee added >edited; rm -r deleted tree; mkdir tree")
        sh(main, f"cd {folder}; mv moved renamed")
        changed = "added:new\nedited:new\nrenamed/leaf:host\n"
        assert sh(repo.fork(main, "fork"), listing) == sh(main, listing) == changed
        main.revert(before)
        assert sh(main, listing) == original
        assert state(Path(folder)) == on_host


def test_shared_memory_files_fork_too(repo, main):
    name = f"/dev/shm/forkback-test-{os.urandom(4).hex()}"
    sh(main, f"echo kept > {name}")
    assert sh(repo.fork(main, "fork"), f"cat {name}") == "kept\n"
    assert not os.path.exists(name)


def test_the_workspace_is_a_frozen_copy(main, workspace):
    (workspace / "README.md").write_text("edited later")
    sh(main, "grep -q Greeter README.md && rm -r src")
    assert (workspace / "src/app.py").exists()


def test_the_store_cannot_be_seen(main, forkback_home):
    assert sh(main, f"find {forkback_home} -mindepth 2; ls /proc/1/cwd/ 2>/dev/null; true") == ""


def test_the_store_stays_hidden_when_its_parent_is_renamed(repo, main, forkback_home):
    sh(main, f"mv {forkback_home} {forkback_home}-moved")
    assert sh(repo.fork(main, "fork"), f"find {forkback_home}-moved -mindepth 2") == ""


@pytest.mark.parametrize(
    "line",
    [
        "umount -l $PWD",
        "mount -t tmpfs none src",
        "mount -o remount,rw /dev/.forkback",
        "touch /dev/.forkback/planted",
        "mknod disk b 7 200",
        "ls /proc/1/fd/0 -L",
        "test -w /proc/sys/kernel/core_pattern",
    ],
)
def test_commands_lack_the_power_to_undo_the_sandbox(main, line):
    assert main.exec(line).exit_code != 0


def test_each_branch_has_its_own_processes(repo, main):
    sleep = unique_sleep()
    sh(main, f"{sleep} &")
    assert host_processes(sleep)
    assert sleep not in sh(repo.branch("other"), "ps ax")
    assert main.exec(f"grep -q pytest /proc/{os.getpid()}/cmdline").exit_code != 0


def test_the_hosts_loopback_and_sockets_are_not_the_branchs(main, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(tmp_path / "s"))
        local.listen()
        assert "refused" in main.exec(f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}").output
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{tmp_path}/s')"
        assert "refused" in main.exec(f'python3 -c "{connect}"').output


def test_a_file_made_on_the_host_shows_to_the_next_caller_at_once(main, cli, tmp_path):
    assert main.exec(f"cat {tmp_path}/later").exit_code != 0
    (tmp_path / "later").write_text("live\n")
    assert cli("exec", "--", "cat", f"{tmp_path}/later").stdout == "live\n"


def test_a_sandbox_that_stays_up_sees_the_host_change(main, tmp_path):
    assert main.exec(f"{unique_sleep()} & cat {tmp_path}/later").exit_code != 0
    (tmp_path / "later").write_text("live\n")
    time.sleep(1.1)
    assert sh(main, f"cat {tmp_path}/later") == "live\n"


LEAVE_AND_LOOK = {
    "limit": ("prlimit -p $PPID -n321", "test $(prlimit -p $PPID -n -o SOFT --noheadings) = 321"),
    "file": ("touch /tmp/left-{mark}", "test -e /tmp/left-{mark}"),
    "ipc": ("ipcmk -Q", "ipcs -q | grep 0x"),
    "queue": ("{libc}.mq_open(b'/q', 66, 384, 0) < 0)\"", "{libc}.mq_open(b'/q', 0) < 0)\""),
    "connection": ("curl 127.0.0.1:61080", "test $(wc -l </proc/net/tcp) != 2"),
}


@pytest.mark.parametrize("kind", LEAVE_AND_LOOK)
def test_namespaces_are_reused_only_when_nothing_is_left_in_them(repo, main, kind):
    libc = 'python3 -c "import ctypes; exit(ctypes.CDLL(None)'
    values = {"mark": os.urandom(4).hex(), "libc": libc}
    leave, look = (line.format(**values) for line in LEAVE_AND_LOOK[kind])
    sh(first := repo.fork(main, "first"), f"{leave}; {look}")
    repo.discard(first)
    for number in range(5):
        assert repo.fork(main, f"next-{number}").exec(look).exit_code == 1


def test_both_ways_of_starting_the_parent_shell_confine_commands_alike(repo, main, forkback_home):
    """A daemon's first container forks Python for it, and later ones use the C library."""
    facts = "grep -E '^(Cap|NoNew|Groups|SigIgn)' /proc/$$/status; ls /proc/$PPID/fd; echo $PPID"
    first = sh(main, f"touch changed; {facts}")
    wait_until(lambda: list(forkback_home.glob("parent_shell-*.so")))
    for number in range(4):
        assert sh(repo.fork(main, f"fork-{number}"), f"touch {number}; {facts}") == first
