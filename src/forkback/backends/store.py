"""Files that outlast a conversation."""

import json
import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forkback.backends import undo
from forkback.backends.database import Database
from forkback.backends.flat import FlatFiles
from forkback.backends.protocol import Files, Scope, User
from forkback.errors import UsageError
from forkback.store.location import forkback_home

Namespace = str | Sequence[str | int]
_ONE_FILE = "namespace = ? AND path = ?"


class StoreBackend:
    """Keeps files in a database that all conversations share. A revert takes the writes back.

    `store` is the path of a SQLite file, by default one in FORKBACK_HOME, or a `postgresql://` URL.
    It may also be a LangGraph store, in which no revert takes a write back.

    Each `namespace` has files of its own. It may be a function of the call, whose `context` is the
    run's: `lambda call: ("users", call.context.user_id)`.
    """

    def __init__(
        self,
        store: Any = None,
        *,
        namespace: Namespace | Callable[[Any], Namespace] = "default",
    ) -> None:
        self.store = store
        self.namespace = namespace
        # The harness puts another backend in this one's place if the store is LangGraph's.
        location = None if hasattr(store, "abatch") else store
        # The default lies among the stores, because sandboxes cannot see that directory.
        self.database = Database(location or f"{forkback_home()}/stores/memory/files.sqlite")

    def bind(self, scope: Scope) -> Files:
        names = namespace_for(self.namespace, scope)
        is_served = isinstance(scope.context, User)
        key = json.dumps({scope.context.user_id: names} if is_served else names)
        return _StoreFiles(self.database, key, scope)


def namespace_for(namespace: Namespace | Callable[[Any], Namespace], call: object) -> list[str]:
    """There is no fallback, since it would put the files of different users together."""
    try:
        found = namespace(call) if callable(namespace) else namespace
    except Exception as error:
        raise UsageError(
            f"The store's namespace function failed ({error!r}). Check the run's context=."
        ) from error
    parts = found if isinstance(found, list | tuple) else [found]
    if not parts or not all(isinstance(part, str | int) and part != "" for part in parts):
        raise UsageError(f"A namespace is a name or a tuple of names, not {found!r}.")
    return [str(part) for part in parts]


class _Row(NamedTuple):
    content: bytes
    version: str
    """New with each write, so that even one of the same content shows."""


class _StoreFiles(FlatFiles):
    def __init__(self, database: Database, namespace: str, scope: Scope) -> None:
        self._database = database
        self._namespace = namespace
        self._scope = scope
        self._seen: dict[str, _Row] = {}

    def read(self, path: str) -> bytes:
        row = self._row(path)
        if row is None:
            return super().read(path)
        self._seen = {path: row}
        return row.content

    def get(self, path: str) -> bytes | None:
        row = self._row(path)
        return row.content if row else None

    def put(self, path: str, data: bytes | None) -> None:
        old = self._seen.pop(path, None) or self._row(path)
        new = None if data is None else _Row(data, secrets.token_hex(8))
        if not _swap(self._database, self._namespace, path, old.version if old else None, new):
            raise undo.written_meanwhile()
        undo.record(
            self._scope,
            restore,
            store=self._database.location,
            namespace=self._namespace,
            path=path,
            expected=new.version if new else None,
            old=[b64encode(old.content).decode(), old.version] if old else None,
        )

    def sizes(self, prefix: str) -> dict[str, int]:
        rows, _ = self._database.run(
            "SELECT path, length(content) FROM forkback_files "
            "WHERE namespace = ? AND path >= ? AND path < ?",
            self._namespace,
            prefix,
            prefix.removesuffix("/") + "0",  # The character after the slash.
        )
        return dict(rows)

    def _row(self, path: str) -> _Row | None:
        sql = f"SELECT content, version FROM forkback_files WHERE {_ONE_FILE}"
        rows, _ = self._database.run(sql, self._namespace, path)
        return _Row(*rows[0]) if rows else None


def restore(
    store: str, namespace: str, path: str, expected: str | None, old: list[str] | None
) -> None:
    """Undo a write or a deletion. Traces name this function and its arguments."""
    row = _Row(b64decode(old[0]), old[1]) if old else None
    if not _swap(Database(store), namespace, path, expected, row):
        raise undo.written_since(path)


def _swap(
    database: Database, namespace: str, path: str, expected: str | None, new: _Row | None
) -> bool:
    """Change a file, in one statement, only if it has the version expected. None is no file."""
    unchanged = f"{_ONE_FILE} AND version = ?"
    if new is None:
        sql = f"DELETE FROM forkback_files WHERE {unchanged}"
        _, changed = database.run(sql, namespace, path, expected)
    elif expected is None:
        sql = "INSERT INTO forkback_files VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
        _, changed = database.run(sql, namespace, path, *new)
    else:
        sql = f"UPDATE forkback_files SET content = ?, version = ? WHERE {unchanged}"
        _, changed = database.run(sql, *new, namespace, path, expected)
    return changed == 1
