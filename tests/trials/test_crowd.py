"""Sixteen processes on one store, while another runs `gc` over and over."""

import multiprocessing
import random

import pytest

from forkback import Repo
from tests.support.files import sh
from tests.trials.form import SEED, sized
from tests.trials.world import CHECKSUM, check_step, make_project, promised, step

WORKERS = 16
_processes = multiprocessing.get_context("fork")


def work(workspace, worker, rounds):
    """Workers draw on the same few contents, so one needs what another has just let go of."""
    chance = random.Random(f"{SEED} {worker}")
    with Repo.open(workspace) as repo:
        mine = repo.branch(f"worker{worker}")
        expected = step(mine, 0)
        for _ in range(rounds):
            number, earlier = chance.randrange(12), mine.head
            match chance.choice(("step", "revert", "merge", "discard")):
                case "step":
                    expected = step(mine, number)
                case "revert":
                    step(mine, number)
                    mine.revert(earlier)
                case "merge":
                    expected = step(side := repo.fork(mine, f"side{worker}"), number, "b")
                    repo.merge(side, mine)
                    repo.discard(side)
                case "discard":
                    step(side := repo.fork(mine, f"side{worker}"), number)
                    repo.discard(side)
            assert sh(mine, CHECKSUM) == expected


def collect(workspace, done, runs):
    with Repo.open(workspace) as repo:
        while not done.wait(0.05):
            repo.gc(keep_days=0)
            runs.value += 1


@pytest.mark.parametrize("driver", sized(["linux"], ["linux", "portable"]))
def test_no_call_fails_and_no_step_is_harmed(tmp_path, driver, monkeypatch):
    monkeypatch.setenv("FORKBACK_DRIVER", driver)
    workspace, rounds = make_project(tmp_path / "project"), sized(1, 50)
    done, runs = _processes.Event(), _processes.Value("i")
    collector = _processes.Process(target=collect, args=(workspace, done, runs), daemon=True)
    workers = [
        _processes.Process(target=work, args=(workspace, each, rounds), daemon=True)
        for each in range(WORKERS)
    ]
    for process in (collector, *workers):
        process.start()
    for process in workers:
        process.join()
    done.set()
    collector.join()
    assert [process.exitcode for process in (collector, *workers)] == [0] * (WORKERS + 1)
    assert runs.value
    with Repo.open(workspace) as repo:
        assert repo.fsck().problems == ()
        steps = [each for branch in repo.branches() for each in branch.log() if promised(each)]
        for commit in random.Random(SEED).sample(steps, sized(4, 200)):
            check_step(repo, commit)
    print(f"\n{WORKERS * rounds} rounds beside {runs.value} runs of gc, on the {driver} driver")
