"""One SQLite file that many threads and processes share."""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

from forkback.errors import BusyError, ForkbackError
from forkback.store import schema, wal
from forkback.store.schema import FORMAT

MEMORY = ":memory:"
_SYNC_DELAY = 1.0
_BUSY_TIMEOUT = 60.0
_PAGES_AT_ONCE = 512


class OldFormatInUseError(BusyError):
    """A store cannot be upgraded, as a process of an earlier release has it open."""


class Database:
    """A write survives `kill -9` when it returns, and a power cut a second later."""

    def __init__(self, path: str, room: AbstractContextManager[None] | None = None) -> None:
        """An upgrade runs inside `room`, which makes space for it on a full disk."""
        self.path = path
        self._lock = threading.RLock()
        self._sync_timer: threading.Timer | None = None
        with self._explaining():
            self._connection = wal.connect(path, _BUSY_TIMEOUT)
            self._prepare(room or nullcontext())
        self._page_size = self.value("PRAGMA page_size")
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

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, *parameters)]

    def write(self, sql: str, *parameters: object) -> None:
        self.write_many(sql, [parameters])

    def write_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction() as connection:
            connection.executemany(sql, rows)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Make all of the block's writes or none. It joins one that this thread has begun."""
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
        if self.path != MEMORY:
            try:
                wal.sync(self.path)
            except OSError as error:
                raise self._cannot_write(error.strerror) from error

    def sync_for_others(self) -> NoReturn:
        """Keep syncing what other processes write, as they may leave before their own sync."""
        synced = None
        while True:
            time.sleep(_SYNC_DELAY)
            with suppress(ForkbackError):
                if (version := self.value("PRAGMA data_version")) != synced:
                    self._tend_log()
                    synced = version

    def faults(self) -> list[str]:
        """Run SQLite's own check, and look for values of a wrong type, which that lets pass."""
        found = [fault for fault in self.column("PRAGMA integrity_check") if fault != "ok"]
        for table in schema.TABLES:
            conditions = [
                f"typeof({name}) IN ('{kind.lower()}', '{'' if is_required else 'null'}')"
                for _, name, kind, is_required, *_ in self.rows(f"PRAGMA table_info({table})")
                if kind
            ]
            is_sound = " AND ".join([schema.CONDITIONS.get(table, "1"), *conditions])
            if self.rows(f"SELECT 1 FROM {table} WHERE NOT ({is_sound}) LIMIT 1"):
                found.append(f"a value in the table {table} has the wrong type")
        return found

    def size(self) -> int:
        """The size in bytes, counting the pages that are still only in the log."""
        return int(self.value("PRAGMA page_count") * self._page_size)

    def shrink(self) -> None:
        """Give back free pages, a few at a time, as each page that moves goes through the log."""
        for _ in range(0, self.value("PRAGMA freelist_count"), _PAGES_AT_ONCE):
            self._copy_log_back()
            # It runs as a script, because `execute` stops after the first page.
            with self._lock, self._explaining():
                self._connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")

    def empty_log(self) -> None:
        """Give back the room that the log takes."""
        self._copy_log_back()
        # The first write after that copy resets the log, and cuts its file to the limit.
        with self._lock:
            self.rows("PRAGMA journal_size_limit = 0")
            self.rows(f"PRAGMA user_version = {FORMAT}")
            self.rows(f"PRAGMA journal_size_limit = {wal.SIZE_LIMIT}")

    @property
    def is_unsynced(self) -> bool:
        return self._sync_timer is not None

    def close(self, *, sync: bool = True) -> None:
        with self._lock:
            if timer := self._sync_timer:
                timer.cancel()
            if sync:
                with suppress(ForkbackError):
                    self._tend_log()
            self._connection.close()

    def _prepare(self, room: AbstractContextManager[None]) -> None:
        version = self.value("PRAGMA user_version")
        if version > FORMAT:
            self._connection.close()
            raise ForkbackError(
                f"The store {self.path} has format {version}, and this Forkback reads up to "
                f"{FORMAT}. Upgrade Forkback; the store was not touched."
            )
        if version == 1:
            with room:
                self._upgrade()
        self.rows("PRAGMA synchronous = NORMAL")
        self.rows("PRAGMA secure_delete = FAST")  # Some builds would log every page that gc frees.
        if version == 0:
            self.rows("PRAGMA auto_vacuum = INCREMENTAL")
            self.rows("PRAGMA journal_mode = WAL")
        if schema.TABLES.keys() - self.column("SELECT name FROM sqlite_master"):
            with self.transaction() as connection:
                for statement in schema.CREATE:
                    connection.execute(statement)

    def _upgrade(self) -> None:
        from forkback.store.upgrade import upgrade

        self._connection.close()
        if not upgrade(self.path):
            raise OldFormatInUseError(
                f"The store {self.path} must be upgraded to format {FORMAT}, but an earlier "
                "version of Forkback has it open. Quit its chats, servers and commands in this "
                "workspace, and try again. Nothing was lost."
            )
        self._connection = wal.connect(self.path, _BUSY_TIMEOUT)

    def _tend_log(self) -> None:
        """Syncing comes first, as it needs no lock and leaves the copy less to wait for."""
        self.sync()
        if wal.is_due(self.path):
            self._copy_log_back()

    def _copy_log_back(self) -> None:
        with self._explaining():
            wal.copy_back(self.path, _BUSY_TIMEOUT)

    def _sync_soon(self) -> None:
        if self._sync_timer is None and self.path != MEMORY:
            self._sync_timer = threading.Timer(_SYNC_DELAY, self._sync_when_due)
            self._sync_timer.daemon = True
            self._sync_timer.start()

    def _sync_when_due(self) -> None:
        self._sync_timer = None
        with suppress(ForkbackError):  # The next write meets the same fault and reports it.
            self._tend_log()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._explain(error) from error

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
