"""The table behind StoreBackend, in SQLite or PostgreSQL."""

import errno
import os
import sqlite3
import threading
import weakref
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from forkback.errors import UsageError
from forkback.store import wal

_SCHEMA = """CREATE TABLE IF NOT EXISTS forkback_files (
    namespace TEXT NOT NULL,
    path {path_type} NOT NULL,
    content {content_type} NOT NULL,
    version TEXT NOT NULL,
    PRIMARY KEY (namespace, path)
)"""
_PATIENCE = 30
_SSL_MODES = ("disable", "prefer", "require", "verify-full")
_passwords: dict[str, str] = {}
"""Those that worked, by location, for undos: the trace holds a location but never its password."""


class Database:
    """One connection, opened on first use and shared by threads. Each statement commits."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location)
        self._is_server = "://" in location
        if self._is_server:
            self.location, self._password = _split_password(location)
        else:
            self.location = os.path.abspath(os.path.expanduser(location))
        self._connection: Any = None
        self._lock = threading.Lock()

    def run(self, sql: str, *values: object) -> tuple[list[Any], int]:
        """The rows that a statement gave, and how many it changed."""
        if self._is_server:
            sql = sql.replace("?", "%s")
        with self._lock:
            try:
                # A file that Forkback makes has no write-ahead log, but the user's own may.
                is_write = not sql.startswith("SELECT")
                if is_write and not self._is_server and wal.is_due(self.location):
                    wal.copy_back(self.location, _PATIENCE)
                # A server may have dropped a connection that sat idle, or restarted.
                with suppress(Exception):
                    if self._connection:
                        return _execute(self._connection, sql, values)
                return _execute(self._reconnect(), sql, values)
            except Exception as error:
                said = error.args[0] if len(error.args) == 1 else error
                cause = said.get("M") if isinstance(said, dict) else said
                raise OSError(errno.EIO, f"The store {self.location} failed: {cause}") from None

    def _reconnect(self) -> Any:
        if self._connection:
            self._close()
            self._connection = None
        if self._is_server:
            connection = _open_postgres(self.location, self._password)
        else:
            connection = _open_sqlite(self.location)
        self._close: weakref.finalize[..., Database] = weakref.finalize(self, _close, connection)
        types = ('TEXT COLLATE "C"', "BYTEA") if self._is_server else ("TEXT", "BLOB")
        try:
            _execute(connection, _SCHEMA.format(path_type=types[0], content_type=types[1]))
        except Exception as error:
            # Fine if another client made it just now, or if this role may only use it.
            try:
                _execute(connection, "SELECT 1 FROM forkback_files LIMIT 0")
            except Exception:
                self._close()
                raise error from None
        self._connection = connection
        return connection


def _execute(connection: Any, sql: str, values: tuple[object, ...] = ()) -> tuple[list[Any], int]:
    with closing(connection.cursor()) as cursor:
        cursor.execute(sql, values)
        return list(cursor.fetchall()) if cursor.description else [], cursor.rowcount


def _close(connection: Any) -> None:
    with suppress(Exception):
        connection.close()


def _open_sqlite(path: str) -> sqlite3.Connection:
    Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.path.exists(path):
        Path(path).touch(0o600)
    return wal.connect(path, _PATIENCE)


def _open_postgres(location: str, password: str) -> Any:
    import ssl

    password = password or _passwords.get(location) or os.environ.get("PGPASSWORD", "")
    url = urlsplit(location)
    options = dict(parse_qsl(url.query))
    host, port = options.get("host") or url.hostname or "localhost", url.port or 5432
    mode = options.get("sslmode", "prefer")
    tls: object = {"disable": False, "prefer": None, "require": True}.get(mode)
    if mode == "verify-full":
        tls = ssl.create_default_context(cafile=options.get("sslrootcert"))
    connection = _postgres_driver().connect(
        user=unquote(url.username or "postgres"),
        password=password or None,
        database=unquote(url.path.lstrip("/")) or None,
        host=host,
        port=port,
        unix_sock=f"{host}/.s.PGSQL.{port}" if host.startswith("/") else None,
        ssl_context=tls,
        timeout=_PATIENCE,
    )
    connection.autocommit = True
    _passwords[location] = password
    return connection


def _postgres_driver() -> Any:
    try:
        return import_module("pg8000.dbapi")
    except ImportError:
        raise UsageError("PostgreSQL needs an extra: pip install 'forkback[postgres]'") from None


def _split_password(location: str) -> tuple[str, str]:
    url = _checked(location)
    _postgres_driver()
    user = f"{url.username}@" if url.username else ""
    public = f"postgresql://{user}{url.netloc.rpartition('@')[2]}{url.path}"
    public += f"?{url.query}" if url.query else ""
    return public, unquote(url.password or "")


def _checked(location: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(location)
        options = dict(parse_qsl(url.query))
        if (
            url.scheme in ("postgres", "postgresql")
            and url.port != 0
            and "@" not in url.path + url.fragment
            and options.keys() <= {"host", "sslmode", "sslrootcert"}
            and options.get("sslmode", "prefer") in _SSL_MODES
        ):
            return url
    raise UsageError(
        "A store is the path of a SQLite file, or postgresql://USER:PASSWORD@HOST:PORT/DATABASE "
        "with the password percent-encoded. Its options are host, sslrootcert and sslmode "
        f"({', '.join(_SSL_MODES)})."
    )
