import errno
import fcntl
import os

from forkback.store import disk


def test_macos_is_asked_for_a_full_sync_where_the_filesystem_has_one(tmp_path, monkeypatch):
    """The calls are stand-ins, as Linux has no F_FULLFSYNC."""
    calls = []

    def full_sync(_, command):
        calls.append(command)
        if len(calls) > 1:
            raise OSError(errno.ENOTSUP, "as on a network share")

    monkeypatch.setattr(disk, "FULL_SYNC", 51)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    disk.sync_directory(tmp_path)
    disk.sync_directory(tmp_path)
    assert calls == [51, 51, "fsync"]
