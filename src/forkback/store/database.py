"""One SQLite file that many threads and processes share."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NoReturn

from forkback.errors import BusyError, ForkbackError

FORMAT = 1
MEMORY = ":memory:"
_SYNC_DELAY = 1.0
_BUSY_TIMEOUT = 60.0
_PAGES_AT_ONCE = 512

_SCHEMA = """
CREATE TABLE commits (
    id BLOB NOT NULL UNIQUE,
    body BLOB NOT NULL,
    branch TEXT NOT NULL  -- where it was written; outside the hash
);
CREATE TABLE branches (name TEXT PRIMARY KEY, head BLOB NOT NULL, applied BLOB) WITHOUT ROWID;
CREATE TABLE operations (
    number INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT NOT NULL, body BLOB NOT NULL
);
CREATE INDEX operations_by_state ON operations (state, number);
CREATE TABLE objects (
    id BLOB NOT NULL UNIQUE,
    data BLOB,  -- or else a range of a pack file
    pack TEXT, start INTEGER, length INTEGER
);
CREATE TABLE notes (
    topic TEXT NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, UNIQUE (topic, key)
)
"""
_TYPES = {
    "commits": "typeof(id) || typeof(body) || typeof(branch) = 'blobblobtext'",
    "branches": "typeof(name) || typeof(head) = 'textblob' AND typeof(applied) IN ('blob', 'null')",
    "operations": "state IN ('done', 'undone', 'superseded') AND typeof(body) = 'blob'",
    "objects": "typeof(id) = 'blob' AND (typeof(data) || typeof(pack) = 'blobnull' "
    "OR typeof(pack) || typeof(start) || typeof(length) = 'textintegerinteger')",
    "notes": "typeof(key) || typeof(value) = 'blobblob'",
}


class Database:
    """A write survives `kill -9` when it returns, and a power cut a second later."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._sync_timer: threading.Timer | None = None
        try:
            self._connection = self._connect()
            self._prepare()
            self._page_size = self.value("PRAGMA page_size")
        except sqlite3.Error as error:
            raise self._explain(error) from error
        if path == MEMORY:  # Nobody closes a conversation in memory, and Python 3.13 warns of that.
            from weakref import finalize

            finalize(self, self._connection.close).atexit = False

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock:
            try:
                return self._connection.execute(sql, parameters).fetchall()
            except (sqlite3.Error, UnicodeDecodeError) as error:
                raise self._explain(error) from error

    def value(self, sql: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    def write(self, sql: str, *parameters: object) -> None:
        self.write_many(sql, [parameters])

    def write_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction() as connection:
            connection.executemany(sql, rows)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All or nothing. It joins a transaction that this thread has already begun."""
        with self._lock:
            connection = self._connection
            try:
                if connection.in_transaction:
                    yield connection
                    return
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    yield connection
            except sqlite3.Error as error:
                raise self._explain(error) from error
            self._sync_soon()

    def sync(self) -> None:
        """Put every write so far on the disk."""
        if self.path == MEMORY or not os.path.exists(self.path):  # Connecting would make it anew.
            return
        self.sync_log()
        try:
            # On a connection of its own, so that steps go on while the disk works.
            with closing(self._connect()) as connection:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def sync_log(self) -> None:
        """A checkpoint alone would not do: beside a reader, or another one, it syncs nothing."""
        try:
            # SQLite holds no lock on this file, so closing it releases none.
            with suppress(FileNotFoundError), open(f"{self.path}-wal", "rb", buffering=0) as log:
                os.fsync(log.fileno())
        except OSError as error:
            raise self._cannot_write(error.strerror) from error

    def sync_for_others(self) -> NoReturn:
        """Keep syncing what other processes write, as they may leave before their own sync."""
        synced = None
        while True:
            time.sleep(_SYNC_DELAY)
            with suppress(ForkbackError):
                if (version := self.value("PRAGMA data_version")) != synced:
                    self.sync_log()
                    synced = version

    def faults(self) -> list[str]:
        """What SQLite's own check finds, and the values of a wrong type, which that lets pass."""
        found = [row[0] for row in self.rows("PRAGMA integrity_check") if row[0] != "ok"]
        for table, types in _TYPES.items():
            if self.rows(f"SELECT 1 FROM {table} WHERE NOT ({types}) LIMIT 1"):
                found.append(f"a value in the table {table} has the wrong type")
        return found

    def size(self) -> int:
        """In bytes, with what is still in the log."""
        return int(self.value("PRAGMA page_count") * self._page_size)

    def shrink(self) -> None:
        """Give back free pages, a few at a time, as each page that moves goes through the log."""
        for _ in range(0, self.value("PRAGMA freelist_count"), _PAGES_AT_ONCE):
            self.rows("PRAGMA wal_checkpoint(PASSIVE)")
            with self._lock:
                try:  # As a script, for `execute` stops after the first page.
                    self._connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
                except sqlite3.Error as error:
                    raise self._explain(error) from error

    @property
    def is_unsynced(self) -> bool:
        return self._sync_timer is not None

    def close(self, *, sync: bool = True) -> None:
        with self._lock:
            if timer := self._sync_timer:
                timer.cancel()
            if sync and self.path != MEMORY:
                with suppress(ForkbackError):
                    self.sync_log()
            self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self.path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )

    def _prepare(self) -> None:
        version = self.value("PRAGMA user_version")
        if version > FORMAT:
            self._connection.close()
            raise ForkbackError(
                f"The store {self.path} has format {version}, and this Forkback reads up to "
                f"{FORMAT}. Upgrade Forkback; the store was not touched."
            )
        self.rows("PRAGMA synchronous = NORMAL")
        self.rows("PRAGMA secure_delete = FAST")  # Some builds would log every page that gc frees.
        self.rows("PRAGMA wal_autocheckpoint = 8000")
        self.rows("PRAGMA journal_size_limit = 4194304")
        if version == 0:
            self.rows("PRAGMA auto_vacuum = INCREMENTAL")
            self.rows("PRAGMA journal_mode = WAL")
            with self.transaction() as connection:
                for statement in _SCHEMA.split(";\n"):
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {FORMAT}")

    def _sync_soon(self) -> None:
        if self._sync_timer is None and self.path != MEMORY:
            self._sync_timer = threading.Timer(_SYNC_DELAY, self._sync_when_due)
            self._sync_timer.daemon = True
            self._sync_timer.start()

    def _sync_when_due(self) -> None:
        self._sync_timer = None
        with suppress(ForkbackError):  # The next write meets the same fault and reports it.
            self.sync()

    def _explain(self, error: Exception) -> ForkbackError:
        code = getattr(error, "sqlite_errorname", "")
        if isinstance(error, sqlite3.ProgrammingError) and "closed" in str(error):
            return ForkbackError("This Repo is closed. Open it again with Repo.open().")
        if code.startswith("SQLITE_BUSY"):
            return BusyError(f"Another process has held {self.path} for too long. Try again.")
        if code.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            return self._cannot_write(error)
        return ForkbackError(f"Cannot use the store {self.path}: {error}. Run `forkback fsck`.")

    def _cannot_write(self, reason: object) -> ForkbackError:
        return ForkbackError(
            f"Cannot write to {self.path}: {reason}. Earlier steps are safe. If the disk is full, "
            "run `forkback gc` or free some space, and try again."
        )


class Notes:
    """Small mutable facts on one topic, kept beside the commits and outside their hashes."""

    def __init__(self, database: Database, topic: str) -> None:
        self._database = database
        self._topic = topic

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._database.value(
            "SELECT value FROM notes WHERE topic = ? AND key = ?", self._topic, key
        )
        return value

    def all(self) -> dict[bytes, bytes]:
        return dict(
            self._database.rows("SELECT key, value FROM notes WHERE topic = ?", self._topic)
        )

    def update(self, values: dict[bytes, bytes]) -> None:
        rows = ((self._topic, key, value) for key, value in values.items())
        self._database.write_many("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", rows)

    def remove(self, keys: Iterable[bytes]) -> None:
        rows = ((self._topic, key) for key in keys)
        self._database.write_many("DELETE FROM notes WHERE topic = ? AND key = ?", rows)
