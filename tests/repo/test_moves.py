"""Fork, revert and discard, and undoing them."""

import fcntl
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from forkback import ForkbackError, Repo
from forkback.errors import BusyError, UsageError
from forkback.repo.core import Core
from forkback.repo.repo import core_of, writer_of
from forkback.trace.events import ExecOutcome, Undo
from tests.support.files import sh
from tests.support.waiting import host_processes, unique_sleep, wait_until


def test_a_revert_by_mistake_is_undone_with_what_ran_in_the_background(repo, main, tmp_path):
    start = main.head
    sh(main, f"echo work > work; echo away > {tmp_path}/away; (sleep 0.2; echo late > late) &")
    wait_until(lambda: not repo.ps())
    main.revert(start)
    assert main.head == start
    repo.undo()
    assert sh(main, f"cat work {tmp_path}/away late") == "work\naway\nlate\n"


def test_two_forks_of_one_commit_run_at_once_and_stay_apart(repo, main):
    forks = [repo.fork(main, name) for name in ("one", "two")]
    with ThreadPoolExecutor() as pool:
        seen = pool.map(lambda fork: sh(fork, f"touch {fork.name}.x; sleep 0.3; ls *.x"), forks)
    assert list(seen) == ["one.x\n", "two.x\n"]
    assert main.exec("ls *.x").exit_code != 0


def test_discard_ends_the_processes_and_leaves_no_mount(repo, main, forkback_home):
    side, sleep = repo.fork(main, "side"), unique_sleep()
    sh(side, f"echo kept > file; {sleep} &")
    wait_until(lambda: host_processes(sleep))
    repo.discard(side)
    wait_until(lambda: not host_processes(sleep))
    assert str(forkback_home) not in Path("/proc/self/mountinfo").read_text()
    assert [branch.name for branch in repo.branches()] == ["main"]
    with pytest.raises(UsageError, match="discarded"):
        side.exec("true")
    repo.undo()
    assert sh(side, "cat file") == "kept\n"


def test_undo_sets_later_steps_aside_and_redo_has_them_again(repo, main):
    side = repo.fork(main, "side")
    sh(side, "echo later > file")
    [notice] = repo.undo().notices
    assert "1 later step of side" in notice
    assert [branch.name for branch in repo.branches()] == ["main"]
    repo.redo()
    assert sh(side, "cat file") == "later\n"


def test_undoing_a_discard_keeps_a_new_branch_of_that_name_for_redo(repo, main):
    sh(main, "echo old > file")
    repo.discard(main)
    sh(repo.branch("main"), "echo new > file")
    assert "Set aside 2 later steps" in repo.undo().notices[0]
    assert sh(main, "cat file") == "old\n"
    repo.redo()
    assert sh(main, "cat file") == "new\n"


def test_a_branch_has_one_writer_across_repos(repo, main, workspace):
    with writer_of(main), Repo.open(workspace) as other:
        for attempt in (lambda: other.branch().exec("true"), lambda: other.discard("main")):
            with pytest.raises(BusyError, match="forkback fork main"):
                attempt()
        assert sh(other.fork("main", "side"), "echo fine") == "fine\n"


def test_a_child_process_keeps_no_lock_of_its_parent(repo, main):
    with writer_of(main), core_of(repo).workspace.locked(), core_of(repo).store.pinned():
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
    try:
        assert sh(main, "echo free | tee new") == "free\n"
        assert repo.apply(main).paths == ("new",)
        repo.gc()
    finally:
        child.kill()
        child.join()


def test_a_branch_that_is_gone_leaves_no_lock_file(repo, main):
    locks = Path(core_of(repo).store.path, "locks")
    repo.discard(repo.fork(main, "first"))
    before = set(locks.iterdir())
    repo.discard(repo.fork(main, "discarded"))
    repo.fork(main, "undone")
    repo.undo()
    assert set(locks.iterdir()) == before


def test_a_lock_that_is_removed_as_it_is_taken_still_has_one_holder(repo, monkeypatch):
    locks, flock = core_of(repo).store.locks, fcntl.flock
    first = locks.take("contested", wait=False)

    def after_the_first_has_left(descriptor, mode):
        monkeypatch.setattr(fcntl, "flock", flock)
        locks.remove("contested")
        os.close(first)
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", after_the_first_has_left)
    second = locks.take("contested", wait=False)
    with pytest.raises(BlockingIOError):
        locks.take("contested", wait=False)
    os.close(second)


def test_a_name_in_use_and_a_foreign_commit_are_refused(repo, main):
    with pytest.raises(UsageError, match="already exists"):
        repo.fork(main, "main")
    with Repo(Core.in_memory()) as other:
        for attempt in (lambda commit: repo.fork(commit, "side"), main.revert):
            with pytest.raises(ForkbackError, match="not in this store"):
                attempt(other.branch().head)


def test_a_branch_of_another_workspace_does_not_stand_for_its_namesake(repo, main, tmp_path):
    (tmp_path / "other").mkdir()
    with Repo.open(tmp_path / "other") as other, Repo.open(repo.workspace) as same:
        with pytest.raises(UsageError, match="another workspace"):
            repo.discard(other.branch())
        with pytest.raises(ForkbackError, match="not in this store"):
            repo.diff(main, other.branch())
        assert "Discarded main" in repo.discard(same.branch()).summary


class TestInMemory:
    @pytest.fixture
    def repo(self):
        UNDONE.clear()
        with Repo(Core.in_memory()) as repo:
            yield repo

    def test_repeated_undo_walks_back_and_redo_forward(self, repo, main):
        def heads():
            return {branch.name: branch.head for branch in repo.branches()}

        step(main, "one")
        states = [heads()]
        for move in (
            lambda: repo.fork(main, "a"),
            lambda: main.revert("a~1"),
            lambda: repo.discard("a"),
        ):
            move()
            states.append(heads())
        for expected in states[-2::-1]:
            repo.undo()
            assert heads() == expected
        with pytest.raises(ForkbackError, match="no operation to undo"):
            repo.undo()
        for expected in states[1:]:
            repo.redo()
            assert heads() == expected

    def test_arguments_of_the_wrong_kind_are_refused(self, repo, main):
        with pytest.raises(UsageError, match="A revision is a Commit"):
            repo.fork(None, "side")
        for attempt in (lambda: repo.branch(5), lambda: repo.merge(main, into=main.head)):
            with pytest.raises(UsageError, match="not a valid branch name"):
                attempt()

    @pytest.mark.parametrize("event", ["text", ExecOutcome(command="ls", output=None)])
    def test_an_event_that_could_not_be_read_back_is_not_recorded(self, repo, main, event):
        head = main.head
        with pytest.raises(UsageError, match="A trace cannot hold"):
            main.pick(head, event)
        assert main.head == head
        assert repo.fsck().problems == ()

    def test_a_new_operation_ends_what_can_be_redone(self, repo, main):
        repo.fork(main, "a")
        repo.undo()
        repo.fork(main, "b")
        with pytest.raises(ForkbackError, match="no undone operation"):
            repo.redo()

    def test_undo_functions_run_once_newest_first(self, repo, main):
        start = main.head
        for name in ("one", "two"):
            step(main, name, undo=Undo(f"{__name__}:take_back", {"name": name}))
        main.revert(start)
        assert UNDONE == ["two", "one"]
        assert "not done again" in repo.undo().notices[0]
        assert "already run once" in main.revert(start).notices[0]
        assert UNDONE == ["two", "one"]

    def test_a_fork_does_not_take_back_what_its_origin_did(self, repo, main):
        step(main, "one", undo=Undo(f"{__name__}:take_back", {"name": "one"}))
        [notice] = repo.fork(main, "side").revert("side~1").notices
        assert "done on main" in notice
        assert UNDONE == []

    def test_all_that_stays_done_is_listed(self, main):
        start = main.head
        step(main, "mail", effect="irreversible")
        step(main, "pip", effect="irreversible", connections=("example.invalid:443",))
        step(main, "lost", undo=Undo("no_such_module:function", {}))
        step(main, "refused", undo=Undo(f"{__name__}:refuse", {}))
        refused, lost, pip, mail = main.revert(start).notices
        assert "failed (changed since)" in refused
        assert "could not be loaded" in lost
        assert "example.invalid:443" in pip
        assert mail.startswith("Irreversible") and "$ mail" in mail
        assert main.log() == [start]


UNDONE = []


def take_back(name):
    UNDONE.append(name)


def refuse():
    raise RuntimeError("changed since")


def step(branch, command, **effects):
    with writer_of(branch) as writer:
        writer.append(ExecOutcome(command=command, exit_code=0, **effects))
