"""Typed access to the small tables, which hold what changes and what no hash covers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

import msgspec

from forkback.notices import pack, unpack
from forkback.store.database import Database

Key = TypeVar("Key", bytes, str)
Value = TypeVar("Value")


class Keys(Generic[Key]):
    """A table as a set. With a `scope`, such as a branch, it is only the rows of that scope."""

    def __init__(self, database: Database, table: str, *scope: str) -> None:
        self._database = database
        self._table = table
        self._scope = scope
        self._rows = f"FROM {table} WHERE {'scope = ?' if scope else 'true'}"

    def __contains__(self, key: Key) -> bool:
        return bool(self._database.rows(f"SELECT 1 {self._rows} AND key = ?", *self._scope, key))

    def __iter__(self) -> Iterator[Key]:
        return iter(self._database.column(f"SELECT key {self._rows}", *self._scope))

    def add(self, key: Key) -> None:
        self._insert([(key,)], columns=1)

    def remove(self, keys: Iterable[Key]) -> None:
        rows = ((*self._scope, key) for key in keys)
        self._database.write_many(f"DELETE {self._rows} AND key = ?", rows)

    def retain(self, keys: Iterable[Key]) -> None:
        self.remove(set(self).difference(keys))

    def _insert(self, rows: Iterable[tuple[object, ...]], columns: int) -> None:
        marks = ",".join("?" * (len(self._scope) + columns))
        sql = f"INSERT OR REPLACE INTO {self._table} VALUES ({marks})"
        self._database.write_many(sql, (self._scope + row for row in rows))


class Table(Keys[Key], Generic[Key, Value]):
    """A table as a mapping. A value that is not bytes, text or a number is kept as MessagePack."""

    def __init__(self, database: Database, table: str, kind: type[Value], *scope: str) -> None:
        super().__init__(database, table, *scope)
        self._kind = kind
        self._is_plain = kind in (bytes, str, int)

    def get(self, key: Key) -> Value | None:
        stored = self._database.value(f"SELECT value {self._rows} AND key = ?", *self._scope, key)
        return None if stored is None else self._decode(stored)

    def all(self) -> dict[Key, Value]:
        rows = self._database.rows(f"SELECT key, value {self._rows} ORDER BY key", *self._scope)
        return {key: self._decode(stored) for key, stored in rows}

    def update(self, values: Mapping[Key, Value]) -> None:
        self._insert(((key, self._encode(value)) for key, value in values.items()), columns=2)

    def _encode(self, value: Value) -> object:
        return value if self._is_plain else msgspec.msgpack.encode(value, enc_hook=pack)

    def _decode(self, stored: Any) -> Value:
        if self._is_plain:
            return cast(Value, stored)
        return msgspec.msgpack.decode(stored, type=self._kind, dec_hook=unpack)


class Variable(Generic[Value]):
    """A value that a store has only one of."""

    def __init__(self, database: Database, name: str, kind: type[Value]) -> None:
        self._table: Table[str, Value] = Table(database, "variables", kind)
        self._name = name

    def get(self) -> Value | None:
        return self._table.get(self._name)

    def set(self, value: Value) -> None:
        self._table.update({self._name: value})

    def clear(self) -> None:
        self._table.remove([self._name])
