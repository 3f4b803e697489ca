"""`kill -9` at random moments of every operation, for the caller and for the sandbox's helpers."""

import random
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from forkback import Repo
from forkback.repo.repo import core_of
from tests.support.files import sh
from tests.support.waiting import wait_until
from tests.trials.family import adopting_orphans, kill
from tests.trials.form import SEED, sized
from tests.trials.operations import OPERATIONS, Attempt
from tests.trials.world import make_project

KILLS_PER_STOP = 5
KILLS_PER_STORE = KILLS_PER_STOP * len(OPERATIONS)


def choose_victims(chance, caller, helpers):
    """The oldest helper is the daemon."""
    choices = {"caller": [caller], "all": [caller, *helpers]}
    if helpers[1:]:
        choices |= {"daemon": helpers[:1], "another process": [chance.choice(helpers[1:])]}
    return chance.choice(sorted(choices.items()))


def strike(kind, workspace, family, chance, number) -> str | None:
    """Gives who was killed, unless the operation ended first."""
    with Repo.open(workspace) as repo:
        operation = kind(repo, number)
    attempt, who = Attempt(operation, workspace), None
    caller = psutil.Process(attempt.process.pid)
    helpers = family.living(but=caller)
    if attempt.run_to_a_random_moment(chance):
        who, victims = choose_victims(chance, caller, helpers)
        print(number, kind.__name__, who, victims, file=sys.stderr)
        kill(victims)
    acknowledged = attempt.acknowledged()
    with Repo.open(workspace) as repo:
        heads = [branch.head.id for branch in repo.branches()]
        assert {each.id for each in core_of(repo).history.reachable(heads)} >= set(acknowledged)
        attempt.check(repo, finished=attempt.process.exitcode == 0)
    return who


def check_for_orphans(workspace, family):
    with Repo.open(workspace) as repo:
        repo.stop()
    wait_until(lambda: not family.living())


@pytest.mark.parametrize(
    ("driver", "kills"), [("linux", sized(8, 800)), ("portable", sized(2, 200))]
)
def test_nothing_is_lost_or_left_behind(driver, kills, tmp_path, monkeypatch, forkback_home):
    monkeypatch.setenv("FORKBACK_DRIVER", driver)
    chance, numbers, tally = random.Random(SEED), count(step=5), Counter()
    with adopting_orphans() as family:
        for done in range(kills):
            if done % KILLS_PER_STORE == 0:
                workspace = make_project(tmp_path / str(done))
                with Repo.open(workspace) as repo:
                    sh(repo.branch(), "true" if done // KILLS_PER_STORE % 2 else "sleep 600 &")
            kind = OPERATIONS[done % len(OPERATIONS)]
            while not (who := strike(kind, workspace, family, chance, next(numbers))):
                pass
            tally[who] += 1
            if (done + 1) % KILLS_PER_STOP == 0 or done + 1 == kills:
                check_for_orphans(workspace, family)
    assert str(forkback_home) not in Path("/proc/self/mountinfo").read_text()
    print(f"\n{kills} kills on the {driver} driver: {dict(tally)}")


@pytest.mark.parametrize(
    ("driver", "chosen"),
    [
        pytest.param("linux", lambda helpers: helpers[1:2], id="the parent of inits"),
        pytest.param("linux", lambda helpers: named(helpers, "bash"), id="the waiting shells"),
        pytest.param("portable", lambda helpers: helpers[:3], id="the daemon with its subreaper"),
    ],
)
def test_the_next_command_works_after_a_kill_between_steps(workspace, driver, chosen):
    with adopting_orphans() as family, Repo.open(workspace, driver=driver) as repo:
        sh(repo.branch(), "sleep 600 &" if driver == "portable" else "true")
        victims = wait_until(lambda: chosen(family.living()))
        kill(victims)
        # The parent of inits is collected only once its daemon has noticed, and has left.
        wait_until(lambda: not set(victims) & set(family.living()))
        time.sleep(0.2)
        assert sh(repo.branch(), "echo works") == sh(repo.fork("main", "new"), "echo works")
        repo.stop()
        wait_until(lambda: not family.living())


def named(processes, name):
    found = []
    for each in processes:
        with suppress(psutil.NoSuchProcess):  # The daemon's compiler may have ended since.
            if each.name() == name:
                found.append(each)
    return found
