"""Power loss: the store and the workspace lie on a disk that keeps only what reached it."""

import ctypes
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil

from forkback import Repo
from forkback.repo.repo import core_of
from forkback.store.location import store_path
from tests.support.waiting import wait_until
from tests.trials.disks import Disk, needs_a_disk, with_private_mounts
from tests.trials.family import kill
from tests.trials.form import SEED, sized
from tests.trials.operations import OPERATIONS, Apply, Attempt
from tests.trials.world import CHECKSUM, check_step, make_project

pytestmark = needs_a_disk
CUTS_PER_DISK = len(OPERATIONS) * 2
_WRITE_AND_WAIT = 7


def new_project(directory):
    disk = Disk(directory, megabytes=200)
    os.environ["FORKBACK_HOME"] = str(disk.path / "home")
    workspace = make_project(disk.path / "project")
    with Repo.open(workspace) as repo:
        repo.branch()
    return disk, workspace


def write_back_some(disk, chance):
    """As the kernel may do at any time: scattered pages, and then perhaps its journal."""
    write_range = ctypes.CDLL(None).sync_file_range
    write_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    for path in sorted(disk.path.rglob("*")):
        if "cache" not in path.parts and path.is_file():
            with path.open("rb") as file:
                for start in range(0, path.stat().st_size, 1 << 16):
                    size = chance.choice((4096, 1 << 16, 1 << 16))
                    write_range(file.fileno(), start, size, _WRITE_AND_WAIT)
    if chance.random() < 0.5:
        with (disk.path / "unrelated").open("w") as file:
            os.fsync(file.fileno())


def end_all(family):
    wait_until(lambda: kill(left := family.living()) or not left)


def reboot(disk, workspace):
    """The caches are named after the boot that wrote them."""
    disk.cut_power()
    with suppress(FileNotFoundError):
        for cache in list(os.scandir(f"{store_path(str(workspace))}/cache")):
            os.rename(cache.path, f"{cache.path}-earlier")


def cut_at_random(family, tmp_path, cuts):
    chance, tally = random.Random(SEED), Counter()
    for number in range(cuts):
        if number % CUTS_PER_DISK == 0:
            disk, workspace = new_project(tmp_path / str(number))
        with Repo.open(workspace) as repo:
            operation = OPERATIONS[number % len(OPERATIONS)](repo, number * 5)
        disk.sync()
        attempt = Attempt(operation, workspace)
        caller = psutil.Process(attempt.process.pid)
        everyone = [caller, *family.living(but=caller)]
        tally["cuts in mid-operation"] += attempt.run_to_a_random_moment(chance)
        kill(everyone)
        acknowledged = attempt.acknowledged()
        end_all(family)
        if chance.random() < 0.5:
            write_back_some(disk, chance)
        reboot(disk, workspace)
        with Repo.open(workspace) as repo:
            kept = [each in core_of(repo).history for each in acknowledged]
            assert kept == sorted(kept, reverse=True), "A commit outlived an earlier one."
            tally["commits dropped"] += kept.count(False)
            is_synced = isinstance(operation, Apply) and attempt.process.exitcode == 0
            attempt.check(repo, finished=is_synced)
    print(f"\n{cuts} cuts: {dict(tally)}")


def test_the_store_opens_at_an_earlier_whole_commit(tmp_path):
    with_private_mounts(cut_at_random, tmp_path, sized(4, 200))


def cut_after_a_second(family, tmp_path):
    disk, workspace = new_project(tmp_path)
    disk.sync()
    with Repo.open(workspace) as repo:
        head = repo.branch().exec(CHECKSUM).commit
    # In short sleeps, so that a stall of the whole machine does not count as the daemon's time.
    for _ in range(30):
        time.sleep(0.05)
    end_all(family)
    reboot(disk, workspace)
    with Repo.open(workspace) as repo:
        assert repo.resolve("main") == head
        check_step(repo, head)


def test_a_step_is_on_the_disk_a_second_after_its_caller_has_left(tmp_path):
    with_private_mounts(cut_after_a_second, tmp_path)


def cut_beside_a_reader(family, tmp_path):
    disk, workspace = new_project(tmp_path)
    read = (
        "from forkback.repo.core import Core; database = Core.open('.').store.database; "
        "database.rows('BEGIN'); database.rows('SELECT * FROM branches'); "
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", read], cwd=workspace, **pipes) as reader:
        reader.stdout.readline()
        disk.sync()
        with Repo.open(workspace) as repo:
            repo.fork("main", "kept")
        end_all(family)
    reboot(disk, workspace)
    with Repo.open(workspace) as repo:
        assert [branch.name for branch in repo.branches()] == ["kept", "main"]


def test_a_long_read_in_another_process_holds_up_no_sync(tmp_path):
    with_private_mounts(cut_beside_a_reader, tmp_path)
