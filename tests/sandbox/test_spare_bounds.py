"""How large a spare may be and how long it is kept, with a stand-in for restores and the clock."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from forkback.sandbox.daemon.request import Context
from forkback.sandbox.linux import spare as module
from tests.support.waiting import wait_until

AT = b"snapshot"
CONTEXT = Context(1, {}, {}, 0o022, None, 1e9, 0, False)


class Rig:
    def __init__(self, directory, monkeypatch):
        self.directory = directory
        self.now = 1000.0
        self.running = MagicMock()
        self.running.table.tasks.return_value, self.running.snapshot.processes = {}, ()
        self.restored = MagicMock(return_value=self.running)
        monkeypatch.setattr(module, "restored", self.restored)
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.pool, self.checkpoints = MagicMock(discard=MagicMock()), MagicMock()
        self.pool.store.snapshot.return_value.permissions.paths = {}
        self.checkpoints.schedule.is_crowded = False
        self.checkpoints.unpacked.return_value.__enter__.return_value = str(directory)
        self.spare = module.Spare(self.pool, self.checkpoints)

    def fork(self, size=0):
        """Tell of a fork of a checkpoint of that size, and wait until a spare has been begun."""
        (self.directory / "files.img").touch()
        with open(self.directory / "pages-1.img", "wb") as pages:
            pages.truncate(size)
        self.spare.expect(AT, CONTEXT)
        self.spare.tend()
        wait_until(lambda: self.checkpoints.unpacked.called)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    yield (rig := Rig(tmp_path, monkeypatch))
    rig.spare.end()


@pytest.mark.parametrize(("size", "is_made"), [(512 << 20, True), ((512 << 20) + 1, False)])
def test_a_spare_holds_at_most_512_megabytes(rig, size, is_made):
    rig.fork(size)
    assert rig.spare.take(AT, CONTEXT) is (rig.running if is_made else None)
    assert rig.restored.called == is_made


def test_a_spare_is_kept_for_a_minute_after_the_last_fork(rig):
    rig.fork()
    rig.now += 60
    rig.spare.tend()
    assert rig.spare.take(AT, CONTEXT) is rig.running


def test_after_that_it_is_ended_and_no_other_is_made(rig):
    rig.fork()
    rig.now += 61
    rig.spare.tend()
    wait_until(lambda: rig.pool.discard.called)
    rig.running.container.kill.assert_called_once()
    rig.spare.prepare()
    assert not rig.spare.expects_forks and rig.spare.take(AT, CONTEXT) is None
    rig.restored.assert_called_once()
