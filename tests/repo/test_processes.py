"""Live processes through the operations. The driver's own tests try real programs."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkback import ForkbackError, Repo
from forkback.errors import BusyError, UsageError
from forkback.repo.repo import core_of, writer_of
from tests.support.files import sh, write
from tests.support.programs import needs
from tests.support.waiting import wait_until

COUNTER = """
import itertools, os, socket
server = socket.create_server(("127.0.0.1", 8000))
if os.fork() == 0:
    for number in itertools.count(1):
        with server.accept()[0] as client:
            client.sendall(b"%d" % number)
"""


@pytest.fixture
def workspace(workspace):
    write(workspace, {"counter.py": COUNTER})
    return workspace


def ask(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        return connection.recv(10)


def test_forwarded_ports_reach_each_fork_and_follow_a_revert_and_its_undo(repo, main, monkeypatch):
    monkeypatch.setenv("FORKBACK_CRIU", str(needs("criu")))
    sh(main, f"{sys.executable} counter.py")
    started, side = main.head, repo.fork(main, "side", strict=True)
    assert "restored" in side.notices[0]
    assert core_of(repo).driver.sandbox("side").ports() == (8000,)
    with main.forward(8000) as first, side.forward(8000) as second:
        assert [ask(first), ask(first), ask(second)] == [b"1", b"2", b"1"]
        main.revert(started, strict=True)
        assert ask(first) == b"1"
        repo.undo()
        repo.stop(main)
        assert core_of(repo).driver.sandbox("main").ports() == ()
        repo.gc()
        assert ask(first) == b"3"
    with pytest.raises(ConnectionRefusedError):
        ask(first)


def test_a_forward_that_cannot_work_says_why(main):
    errors = []
    with main.forward(8000, on_error=errors.append) as port:
        assert ask(port) == b""
        with pytest.raises(BusyError, match="another host port"), main.forward(8000, port):
            pass
    assert "Nothing listens on port 8000" in str(errors[0])
    with pytest.raises(UsageError, match="1 to 65535"), main.forward(70000):
        pass


def test_without_criu_a_fork_restarts_and_a_strict_move_changes_nothing(
    repo, main, cli, monkeypatch
):
    monkeypatch.setenv("FORKBACK_CRIU", "/no/such/criu")
    sh(main, f"{sys.executable} counter.py")
    started = main.head
    head = main.exec("touch later").commit
    for move in (
        lambda: repo.fork(started, "side", strict=True),
        lambda: main.revert(started, strict=True),
    ):
        with pytest.raises(ForkbackError, match="cannot be restored"):
            move()
    assert (main.head, repo.branches(), len(repo.ps())) == (head, [main], 1)
    assert "would restart" in cli("log").stdout
    assert "restarted" in repo.fork(started, "side").notices[0]
    assert [bool(each.restarted) for each in repo.ps()] == [False, True]
    assert "could not be kept" in " ".join(repo.stop(main).notices)


def test_a_process_that_ended_since_the_last_step_is_not_listed(repo, main):
    sh(main, "sleep 0.3 &")
    wait_until(lambda: not repo.ps())


def test_a_bare_stop_leaves_a_busy_branch_alone(repo, main):
    side = repo.fork(main, "side")
    for branch in (main, side):
        sh(branch, "sleep 600 &")
    with writer_of(main), pytest.raises(BusyError, match="every branch but main"):
        repo.stop()
    assert [each.state for each in repo.ps()] == ["running", "parked"]


def test_readers_that_save_background_writes_never_make_a_command_fail(repo, main):
    sh(main, "(while sleep 0.01; do echo more >> out; done) &")
    wait_until(lambda: repo.diff(main).patch.count(b"+more") > 3)
    finished = threading.Event()

    def read():
        while not finished.is_set():
            repo.diff("main")

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            for _ in range(5):
                sh(main, "true")
        finally:
            finished.set()
    reading.result()
    with writer_of(main):
        assert [notice.code for notice in repo.diff(main).notices] == ["branch-at-work"]


@pytest.mark.parametrize("driver", ["linux", "portable"])
@pytest.mark.parametrize(
    "program",
    # `python3` may be a launcher, such as pyenv's, which is several processes until it is done.
    ["sleep 1000", f"{sys.executable} -ISc 'import time\nwhile 1: time.sleep(.01)'"],
    ids=["sleep", "python"],
)
def test_undo_and_redo_beside_an_idle_process_make_no_step(workspace, driver, program):
    with Repo.open(workspace, driver=driver) as repo:
        main = repo.branch()
        started = main.exec(f"{program} & sleep 0.3").commit
        main.exec("touch later")
        steps = main.log()
        main.revert(started)
        for _ in range(2):
            notices = [*repo.undo().notices]
            assert main.log() == steps
            notices += repo.redo().notices
            assert main.log() == steps[1:]
            assert "steps-set-aside" not in [each.code for each in notices]
        assert len(repo.ps()) == 1
