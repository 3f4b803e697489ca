import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkback import ForkbackError
from forkback.repo.repo import core_of, writer_of
from forkback.sandbox.protocol import Job
from forkback.trace.events import ExecOutcome
from tests.support.files import sh


def test_threads_that_share_a_writer_lose_no_write(main):
    with writer_of(main) as writer, ThreadPoolExecutor(8) as pool:

        def step(number):
            writer.run(Job(f"echo {number} >> numbers"))
            writer.settle(ExecOutcome(command="echo", exit_code=0))

        list(pool.map(step, range(80)))
    assert sorted(map(int, sh(main, "cat numbers").split())) == list(range(80))


def test_a_thread_that_outlives_its_writer_is_interrupted_and_refused(main):
    head, started = main.head, threading.Event()
    with ThreadPoolExecutor() as pool:
        with writer_of(main) as writer:
            job = pool.submit(writer.run, Job("echo go; sleep 600"), lambda *_: started.set())
            assert started.wait(20)
        assert job.result().exit_code == 130
    for late in (writer.settle, writer.append):
        with pytest.raises(ForkbackError, match="has ended"):
            late(ExecOutcome(command="late"))
    assert main.head == head


def test_a_command_that_the_sandbox_refuses_is_recorded_with_the_reason(main, monkeypatch):
    monkeypatch.setenv("FORKBACK_PARK_AFTER", "soon")
    with pytest.raises(ForkbackError, match="FORKBACK_PARK_AFTER"):
        main.exec("true")
    assert "FORKBACK_PARK_AFTER" in main.head.event.notices[0]


def test_a_write_too_large_to_store_does_not_block_the_command_that_removes_it(
    repo, main, monkeypatch
):
    """The full disk is simulated."""
    sandbox = core_of(repo).driver.sandbox("main")
    capture = sandbox.capture

    def capture_if_small(at):
        if sandbox.run(at, Job("test -e huge")).exit_code == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return capture(at)

    monkeypatch.setattr(sandbox, "capture", capture_if_small)
    with pytest.raises(ForkbackError, match="Free some space"):
        main.exec("touch huge small")
    sh(main, "rm huge")
    assert repo.diff(main).paths == ("small",)
