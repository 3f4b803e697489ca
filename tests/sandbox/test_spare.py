"""The processes that are restored ahead of a fork."""

import os
import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from forkback.repo.repo import core_of
from forkback.sandbox.linux.checkpoints.countdowns import has_countdown
from tests.support.files import sh
from tests.support.programs import needs
from tests.support.servers import count, start_counter
from tests.support.waiting import host_processes, unique_sleep, wait_until


@pytest.fixture(autouse=True)
def criu():
    needs("criu")


def state(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return ""


class Marker:
    """A process beside a server, by whose copies the host tells the sandboxes apart."""

    def __init__(self, repo, main):
        self.command = unique_sleep()
        start_counter(main)
        sh(main, f"{self.command} &")
        self.seen = set(host_processes(self.command))
        assert len(self.seen) == 1
        repo.discard(repo.fork(main.head, "first"))
        self.seen.add(self.spare())
        count(main, "add")

    def spare(self) -> int:
        """Wait for the one copy that no branch has."""

        def others():
            pids = set(host_processes(self.command)) - self.seen
            return [state(pid) for pid in pids] == ["T"] and pids

        return wait_until(others).pop()


def test_a_fork_of_the_head_takes_the_spare_and_no_other_fork_does(repo, main):
    marker = Marker(repo, main)
    spare = marker.spare()
    assert {process.branch for process in repo.ps()} == {"main"}
    fork = repo.fork(main.head, "second", strict=True)
    assert (count(fork, "add"), count(main)) == (2, 1)
    wait_until(lambda: state(spare) == "S")

    past = main.head
    assert count(repo.fork(past, "third", strict=True)) == 1
    assert count(main, "add") == 2
    assert count(repo.fork(past, "past", strict=True)) == 1
    assert count(repo.fork(main.head, "head", strict=True)) == 2


def test_a_spare_that_lost_a_process_is_not_used(repo, main):
    marker = Marker(repo, main)
    os.kill(spare := marker.spare(), signal.SIGKILL)
    wait_until(lambda: state(spare) in "Z")
    fork = repo.fork(main.head, "second", strict=True)
    assert sh(fork, f"pgrep -cfx '{marker.command}'") == "1\n"


def early_shell(spare: int) -> int:
    """Wait for the shell that stands by for the first command of a spare's fork."""

    def find():
        with suppress(OSError):  # CRIU's own processes may still be ending.
            parent = Path(f"/proc/{spare}/stat").read_text().rpartition(")")[2].split()[1]
            for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
                if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"/bin/bash\0"):
                    return int(pid)
        return None

    return wait_until(find)


def test_the_shell_that_waits_in_a_spare_is_no_process_of_its_fork(repo, main):
    early_shell(Marker(repo, main).spare())
    fork = repo.fork(main.head, "second", strict=True)
    assert len(repo.ps()) == 4
    third = repo.fork(fork, "third", strict=True)
    assert sh(third, "pgrep -cf '[.]forkback/go '") == "1\n"  # That is the parent shell.
    assert count(third, "add") == count(fork, "add") == 2


def test_a_fork_keeps_its_processes_if_that_shell_is_killed(repo, main):
    shell = early_shell(Marker(repo, main).spare())
    fork = repo.fork(main.head, "second", strict=True)
    os.kill(shell, signal.SIGKILL)
    wait_until(lambda: state(shell) == "")
    fork.exec("true")  # The daemon may learn of the death only from this command.
    assert count(fork, "add") == 2


def test_stop_ends_the_spare(repo, main):
    spare = Marker(repo, main).spare()
    repo.stop("main")
    assert state(spare) == ""


def test_gc_does_not_wait_for_a_spare_that_waits_for_gc(repo, main):
    start_counter(main)
    repo.fork(main.head, "first")
    core = core_of(repo)
    with core.store.locks.exclusive():
        time.sleep(0.7)  # The daemon begins a spare within half a second.
        core.driver.trim(set())
    assert count(repo.fork(main.head, "second", strict=True), "add") == 1


FULL_BACKLOG = """
server = socket.create_server(("127.0.0.1", 8000), backlog=0)
clients = [socket.socket() for _ in range(3)]
for client in clients:
    client.setblocking(False)
    client.connect_ex(("127.0.0.1", 8000))
"""
IN_A_MINUTE = "(ctypes.c_long * 4)(0, 0, 60, 0)"
COUNTDOWNS = {
    "alarm": "signal.alarm(60)",
    "posix": f"libc.timer_create(1, None, ctypes.byref(timer := ctypes.c_void_p()))\n"
    f"libc.timer_settime(timer, 0, {IN_A_MINUTE}, None)",
    "timerfd": f"libc.timerfd_settime(libc.timerfd_create(1, 0), 0, {IN_A_MINUTE}, None)",
    "connecting": FULL_BACKLOG,
    "none": "libc.timerfd_create(1, 0); server = socket.create_server(('127.0.0.1', 8000))",
}


@pytest.mark.parametrize("kind", COUNTDOWNS)
def test_what_would_run_down_in_a_spare_is_found(repo, main, kind):
    program = f"""import ctypes, signal, socket\nlibc = ctypes.CDLL(None)\n{COUNTDOWNS[kind]}
open("ready", "w"); signal.pause()"""
    sh(main, f"python3 -c {shlex.quote(program)} & until [ -e ready ]; do sleep 0.01; done")
    assert not repo.stop("main").notices
    store = core_of(repo).store
    key = store.snapshot(main.head.snapshot).checkpoint
    [directory] = Path(store.path).glob(f"cache/*/checkpoints/{key.hex()}")
    assert has_countdown(str(directory)) == (kind != "none")
