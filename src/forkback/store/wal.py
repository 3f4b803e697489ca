"""SQLite's write-ahead log: putting it on the disk, and copying it back into its database.

Before 3.51.3, SQLite can lose committed pages if one connection starts to copy the log back, which
it calls a checkpoint, just as another commits and resets the log (the "WAL-reset bug"). SQLite's
automatic checkpoints run after the writer has let go of its lock, so they are turned off, and ours
hold the write lock on those versions.
"""

import os
import sqlite3
from contextlib import closing, suppress

from forkback.store.disk import FULL_SYNC, sync_file

HAS_RESET_BUG = sqlite3.sqlite_version_info < (3, 51, 3)
SIZE_LIMIT = 4 << 20
"""A longer log is due to be copied back, and is cut to this size when it is next reset."""


def connect(path: str, timeout: float) -> sqlite3.Connection:
    """Open a connection that threads may share. Its user calls `copy_back` when `is_due`."""
    connection = sqlite3.connect(
        path, timeout=timeout, isolation_level=None, check_same_thread=False
    )
    try:
        connection.execute("PRAGMA wal_autocheckpoint = 0")
        connection.execute(f"PRAGMA journal_size_limit = {SIZE_LIMIT}")
        if FULL_SYNC:
            connection.execute("PRAGMA fullfsync = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def sync(path: str) -> None:
    # SQLite holds no lock on the log, so closing this descriptor releases none.
    with suppress(FileNotFoundError), open(f"{path}-wal", "rb", buffering=0) as log:
        sync_file(log.fileno())


def is_due(path: str) -> bool:
    with suppress(OSError):
        # Connecting to a database that was deleted would make a new one.
        return os.path.getsize(f"{path}-wal") > SIZE_LIMIT and os.path.exists(path)
    return False


def copy_back(path: str, timeout: float) -> None:
    """Copy the log into the database. Call it outside a transaction; it blocks no reader."""
    with closing(connect(path, timeout)) as guard, closing(connect(path, timeout)) as copier:
        if HAS_RESET_BUG:
            guard.execute("BEGIN IMMEDIATE")
        copier.execute("PRAGMA wal_checkpoint(PASSIVE)")
