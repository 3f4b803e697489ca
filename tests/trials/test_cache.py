"""The cache stays within three times the live branches' files, and forks are right after it."""

import os
import sqlite3
from contextlib import closing, suppress

import pytest

from forkback import ForkbackError, Repo
from forkback.repo.repo import core_of
from tests.support.files import sh
from tests.support.waiting import unique_sleep, wait_until
from tests.trials.form import IS_LONG, sized

SETTINGS = [("linux", False), ("linux", True), ("portable", False)]
UPDATE = """python3 -IS -c 'import sqlite3
with sqlite3.connect("app.db") as database:
    database.execute("UPDATE rows SET data = randomblob(1000) WHERE rowid = {row}")'"""


def size_of(directory) -> int:
    size = 0
    for top, folders, names in os.walk(directory):
        for name in folders + names:
            with suppress(OSError):
                size += os.lstat(f"{top}/{name}").st_blocks * 512
    return size


def cache_of(repo) -> int:
    return size_of(f"{core_of(repo).store.path}/cache")


def run_steps(workspace, driver, is_live, name, lines, final_size):
    with Repo.open(workspace, driver=driver) as repo:
        main, steps, peak = repo.branch("main"), [], 0
        if is_live:
            sh(main, f"{unique_sleep()} &")
        for line in lines:
            steps.append(main.exec(f"{line} && cksum {name}"))
            assert steps[-1].exit_code == 0, steps[-1].output
            peak = max(peak, cache_of(repo))
            # Eviction runs in the background, which the quick form's short steps may outrun.
            wait_until(lambda: cache_of(repo) <= 3 * final_size)
        print(f"{driver}, {is_live=}: {peak / final_size:.2f} times the files at the most")
        assert not IS_LONG or peak <= 3 * final_size
        for is_restarted in (False, True):
            for step in (steps[-1], steps[0], steps[len(steps) // 2 + is_restarted]):
                fork = repo.fork(step.commit, "fork")
                assert sh(fork, f"cksum {name}") == step.output
                repo.discard(fork)
            repo.stop()


@pytest.fixture(autouse=True)
def no_checkpoints(monkeypatch):
    monkeypatch.setenv("FORKBACK_IMAGE_BUDGET", "0")


@pytest.mark.parametrize(("driver", "is_live"), SETTINGS)
def test_one_row_updates_of_a_database(workspace, driver, is_live):
    with closing(sqlite3.connect(workspace / "app.db")) as database, database:
        database.execute("CREATE TABLE rows (data)")
        database.executemany(
            "INSERT INTO rows VALUES (randomblob(1000))", [()] * sized(5000, 146000)
        )
    lines = [UPDATE.format(row=row) for row in range(1, 15)]
    run_steps(workspace, driver, is_live, "app.db", lines, size_of(workspace))


@pytest.mark.parametrize(("driver", "is_live"), SETTINGS)
def test_a_growing_log(workspace, driver, is_live):
    count, size = sized((20, 280_000), (800, 7000))
    lines = [f"head -c {size} /dev/urandom >> app.log"] * count
    run_steps(workspace, driver, is_live, "app.log", lines, count * size)


def test_what_no_branch_shows_goes_unasked_and_what_one_does_stays(repo, main):
    describe = "find . -type f -exec cksum {} + | sort"
    first = main.exec(f"mkdir a; head -c 6M /dev/urandom > a/large; {describe}")
    # As root, the renamed directory's file stays in the lower layer, under its old path.
    sh(main, "mv a b; mkdir a; head -c 2M /dev/urandom > a/large")
    other = repo.fork(main, "other")
    moved = other.exec(f"head -c 16M /dev/urandom > b/more; {describe}")
    sh(other, "rm -r b/more; touch $(seq 30)")
    wait_until(lambda: cache_of(repo) < 12 << 20)
    assert sh(main, "wc -c < b/large") == f"{6 << 20}\n"
    for step in (first, moved):
        assert sh(repo.fork(step.commit, "fork"), describe) == step.output
        repo.discard("fork")
    repo.discard(other)
    sh(main, "rm -r a b; touch $(seq 30)")
    wait_until(lambda: cache_of(repo) < 9 << 20)


@pytest.mark.parametrize("driver", ["linux", "portable"])
def test_the_cache_counts_in_the_quota(workspace, driver, monkeypatch):
    """The store keeps the repeated block once, so only the cache is large."""
    with Repo.open(workspace, driver=driver) as repo:
        main = repo.branch("main")
        start = main.head
        sh(main, "yes | head -c 8M > large")
        sh(main, "touch small")  # So the revert ends a sandbox that stands on the large file.
        monkeypatch.setenv("FORKBACK_STORE_QUOTA", "4M")
        with pytest.raises(ForkbackError, match="with its cache, over its quota"):
            wait_until(lambda: sh(main, "true"))
        main.revert(start)
        repo.gc(keep_days=0)
        assert sh(main, "ls") == "README.md\nsrc\n"
