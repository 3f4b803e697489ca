"""SQLite before 3.51.3 can lose pages if a checkpoint and a write happen at the same instant."""

import os
import sqlite3
from contextlib import closing

import pytest

from forkback import StoreBackend
from forkback.backends.operations import write_file
from forkback.backends.protocol import Scope
from forkback.store import wal
from forkback.store.database import Database
from tests.support.waiting import wait_until


@pytest.fixture
def checkpoints(monkeypatch):
    """For each checkpoint that is run, whether another connection could have written then."""
    found, connect = [], sqlite3.connect

    def can_write(path):
        with closing(connect(path, timeout=0)) as other:
            try:
                other.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return False
        return True

    def watched(path, *arguments, **options):
        connection = connect(path, *arguments, **options)
        connection.set_trace_callback(
            lambda sql: "wal_checkpoint" in sql and found.append(can_write(path))
        )
        return connection

    monkeypatch.setattr(sqlite3, "connect", watched)
    monkeypatch.setattr(wal, "HAS_RESET_BUG", True)
    return found


def test_a_store_checkpoints_only_while_nobody_can_write(tmp_path, checkpoints):
    with closing(Database(str(tmp_path / "store"))) as database:
        assert database.value("PRAGMA wal_autocheckpoint") == 0
        database.write("INSERT INTO commits VALUES (x'00', ?, 'main')", bytes(2 * wal.SIZE_LIMIT))
        wait_until(lambda: os.path.getsize(database.path) > wal.SIZE_LIMIT)
        database.write("DELETE FROM commits")
        database.shrink()
        database.empty_log()
        assert os.path.getsize(f"{database.path}-wal") < 10_000
        assert os.path.getsize(database.path) < 200_000
    assert set(checkpoints) == {False}


def test_so_does_long_term_memory_in_a_database_of_the_users(tmp_path, checkpoints):
    with closing(sqlite3.connect(path := tmp_path / "app.db")) as app:
        app.execute("PRAGMA journal_mode = WAL")
        files = StoreBackend(path).bind(Scope())
        for number in range(20):
            write_file(files, f"/{number}", "x" * 900_000)
        assert os.path.getsize(f"{path}-wal") < 2 * wal.SIZE_LIMIT
    assert set(checkpoints) == {False}
