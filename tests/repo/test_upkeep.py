"""gc and fsck."""

import os
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from forkback import ForkbackError, Repo
from forkback.errors import UsageError
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.client import shut_down
from forkback.sandbox.daemon.request import Unsaved
from tests.support.files import sh, write
from tests.support.waiting import wait_until

RANDOM = "head -c 3000000 /dev/urandom >"


def packs(repo):
    return list(Path(core_of(repo).store.path, "packs").iterdir())


def test_gc_keeps_what_recent_operations_reach_and_frees_it_a_month_on(repo, main, monkeypatch):
    start = main.head
    digest = sh(main, f"{RANDOM} big; md5sum big")
    abandoned = main.head
    main.revert(start)
    assert "Removed 0 commits" in repo.gc().summary
    repo.undo()
    assert sh(main, "md5sum big") == digest
    repo.redo()
    repo.stop()  # What is still mounted is kept.
    next_month = time.time() + 31 * 86400
    with monkeypatch.context() as patched:
        patched.setattr(time, "time", lambda: next_month)
        assert "Removed 4 commits" in repo.gc().summary
    assert packs(repo) == []
    with pytest.raises(ForkbackError, match="`gc` removed it"):
        repo.fork(abandoned, "late")
    assert repo.fsck().problems == ()


def test_gc_keeps_the_steps_of_an_undone_fork_that_cannot_be_redone(repo, main):
    aside = repo.fork(main, "side").exec("echo kept > file").commit
    repo.undo()
    repo.fork(main, "other")
    repo.gc()
    assert sh(repo.fork(aside, "back"), "cat file") == "kept\n"


def test_a_pack_is_rewritten_without_its_dead_objects(repo, main, workspace):
    write(workspace, {name: os.urandom(3_000_000) for name in ("dead", "live")})
    repo.discard(repo.branch("first"))
    (workspace / "dead").unlink()
    second = repo.branch("second")
    write(Path(core_of(repo).store.path), {"packs/orphan": "left by a crash"})
    repo.gc(keep_days=0)
    assert sum(pack.stat().st_size for pack in packs(repo)) < 3_001_000
    assert repo.fsck().problems == ()
    assert sh(second, "wc -c < live") == "3000000\n"


@pytest.mark.parametrize("other_driver", ["portable", "daytona"])
def test_gc_under_another_driver_keeps_what_a_parked_branch_has_not_saved(workspace, other_driver):
    with Repo.open(workspace) as repo:
        step = repo.branch("main").exec("(sleep 600; echo late > file) &").commit
        [pid] = wait_until(lambda: [each.pid for each in repo.ps() if each.command == "sleep 600"])
        # This takes no step, so the write is sure to come after the last one.
        core_of(repo).driver.sandbox("main").stop_process(step.snapshot, pid)
        wait_until(Unsaved(core_of(repo).store).snapshots)
        shut_down(core_of(repo).store.path)
        with Repo.open(workspace, driver=other_driver) as other:
            other.gc(keep_days=0)
        assert sh(repo.branch("main"), "cat file") == "late\n"
        assert repo.fsck().problems == ()


def test_gc_under_a_remote_driver_keeps_what_the_local_daemon_uses(repo, main):
    sh(main, "sleep 600 &")
    core = core_of(repo)
    with Repo.open(repo.workspace, driver="daytona") as other:
        in_use = core.driver.snapshots_in_use()
        assert in_use - core.history.snapshots()
        other.gc(keep_days=0)
    assert all(each in core.store.objects for each in in_use)


def test_applies_and_running_branches_work_after_gc(repo, main, workspace):
    sh(main, "echo agent >> README.md; sleep 600 &")
    write(workspace, {"README.md": "# Mine\n\nSays hello.\n"})
    repo.apply(main)
    repo.gc()
    repo.undo()
    assert (workspace / "README.md").read_text() == "# Mine\n\nSays hello.\n"
    repo.redo()
    repo.gc(keep_days=0)
    sh(main, "touch more")
    assert repo.apply(main).paths == ("more",)
    assert sh(repo.branch("new"), "tail -1 README.md") == "agent\n"
    assert repo.fsck().problems == ()


def test_no_object_is_read_again_for_each_step_or_apply(repo, workspace, monkeypatch):
    write(workspace, {"big": bytes(1_000_000)})
    for number in range(8):
        sh(repo.branch(), f"echo {number} > file")
        repo.apply("main")
    reads, get = Counter(), core_of(repo).store.objects.get
    monkeypatch.setattr(
        core_of(repo).store.objects, "get", lambda key: reads.update([key]) or get(key)
    )
    for job in (repo.fsck, repo.gc):
        reads.clear()
        job()
        assert max(reads.values()) <= 3
    reads.clear()
    assert repo.diff("main").paths == ()
    assert len(reads) < 8


@pytest.mark.parametrize("days", [-1, float("nan")])
def test_a_bad_number_of_days_is_refused(repo, days):
    with pytest.raises(UsageError, match="zero or more"):
        repo.gc(keep_days=days)


def test_fsck_names_the_path_and_the_steps_that_damage_affects(repo, main):
    sound = main.head
    hurt = main.exec(f"{RANDOM} src/big").commit
    [pack] = packs(repo)
    with pack.open("r+b") as file:
        file.write(b"rot" * 10)
    problems = "\n".join(repo.fsck().problems)
    assert f"src/big is damaged in 1 step: {hurt.short_id}" in problems
    assert sound.short_id not in problems
    with pytest.raises(ForkbackError, match="forkback fsck"):
        repo.apply(main)


@pytest.mark.parametrize("damage", ["start = -1", "length = -1", "length = 1 << 60"])
def test_fsck_names_a_file_whose_place_in_a_pack_is_impossible(repo, workspace, damage):
    write(workspace, {"big": os.urandom(2_000_000)})
    repo.branch()
    core_of(repo).store.database.write(f"UPDATE objects SET {damage} WHERE pack IS NOT NULL")
    assert "big is damaged in 1 step" in "".join(repo.fsck().problems)


def test_a_damaged_commit_is_found_and_stops_gc(repo, main, workspace):
    hurt = main.exec("echo secret").commit
    with closing(sqlite3.connect(core_of(repo).store.database.path)) as database, database:
        database.execute("UPDATE commits SET body = x'00' WHERE id = ?", [bytes.fromhex(hurt.id)])
    with Repo.open(workspace) as fresh:
        assert f"Commit {hurt.short_id} is damaged" in fresh.fsck().problems[0]
        with pytest.raises(ForkbackError, match="forkback fsck"):
            fresh.gc(keep_days=0)
