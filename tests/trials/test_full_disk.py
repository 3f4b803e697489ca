"""A real disk with no free byte: errors name the remedy, nothing is lost, and the remedy works."""

import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from forkback import Repo
from forkback.repo.repo import core_of
from forkback.store.location import store_path
from tests.support.files import sh
from tests.trials.disks import Disk, needs_a_disk, with_private_mounts
from tests.trials.form import SEED, sized
from tests.trials.operations import OPERATIONS, Attempt
from tests.trials.world import CHECKSUM, make_project, step

pytestmark = needs_a_disk


def fill(disk, spare=0):
    with (disk.path / "filler").open("ab", buffering=0) as filler:
        for size in (1 << 20, 4096):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, size)
        filler.truncate(max(os.fstat(filler.fileno()).st_size - spare, 0))


def small_home(tmp_path):
    disk = Disk(tmp_path, megabytes=128)
    os.environ["FORKBACK_HOME"] = str(disk.path / "home")
    return disk


def recover_by_command(family, tmp_path, workspace, cli):
    disk = small_home(tmp_path)
    with Repo.open(make_project(workspace)) as repo:
        kept = step(repo.branch(), 1)
        sh(repo.fork("main", "large"), "head -c 20M /dev/urandom > large")
        repo.stop()
    fill(disk)
    for command in (["log"], ["fsck"], ["discard", "large"], ["gc", "--keep-days", "0"]):
        fill(disk)
        cli(*command)
    assert os.statvfs(disk.path).f_bavail * 4096 > 30 << 20
    assert cli("exec", "--", "sh", "-c", CHECKSUM).stdout == kept


@pytest.mark.parametrize("driver", sized(["linux"], ["linux", "portable"]))
def test_with_no_byte_free_gc_gives_space_back(tmp_path, workspace, cli, driver, monkeypatch):
    monkeypatch.setenv("FORKBACK_DRIVER", driver)
    with_private_mounts(recover_by_command, tmp_path, workspace, cli)


def run_out_at_random(family, tmp_path, rounds):
    chance, tally = random.Random(SEED), Counter()
    for number in range(rounds):
        if number % len(OPERATIONS) == 0:
            disk = small_home(tmp_path / str(number))
            workspace = make_project(disk.path / "project")
            with Repo.open(workspace) as repo:
                repo.branch()
        with Repo.open(workspace) as repo:
            operation = OPERATIONS[number % len(OPERATIONS)](repo, number * 5)
        spare = int(2 ** chance.uniform(11, 22))
        attempt = Attempt(operation, workspace, once_open=partial(fill, disk, spare))
        acknowledged = attempt.acknowledged()
        tally["refused" if attempt.process.exitcode else "done"] += 1
        (disk.path / "filler").unlink()
        with Repo.open(workspace) as repo:
            assert all(each in core_of(repo).history for each in acknowledged)
            attempt.check(repo, finished=attempt.process.exitcode == 0)
            repo.stop()
    print(f"\n{rounds} operations on a disk that ran out: {dict(tally)}")


def test_every_operation_survives_a_disk_that_runs_out(tmp_path):
    with_private_mounts(run_out_at_random, tmp_path, sized(2, 160))


def upgrade_by_command(family, tmp_path, cli):
    disk = small_home(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path / "sample")
    store = shutil.copytree(tmp_path / "sample/store", store_path(str(tmp_path / "project")))
    Path(store, "locks").mkdir()
    Path(store, "reserve").write_bytes(bytes(1 << 20))
    for command in (["log"], ["fsck"], ["gc", "--keep-days", "0"]):
        fill(disk)
        cli(*command)


def test_with_no_byte_free_an_old_store_is_upgraded_so_that_gc_can_run(tmp_path, workspace, cli):
    with_private_mounts(upgrade_by_command, tmp_path, cli)
