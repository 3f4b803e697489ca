"""The log of operations, which `undo` walks back through and `redo` forward."""

import time
from collections.abc import Iterable
from typing import Literal

import msgspec

from forkback.store.database import Database
from forkback.trace.events import Record
from forkback.trace.history import Tip

KEEP_DAYS = 30.0
"""How long `gc` keeps an operation, unless it is told otherwise."""

State = Literal["done", "undone", "superseded"]
"""An undone operation is superseded by the next new one, and can then not be redone."""


class Operation(Record, frozen=True):
    """Undo and redo are one move: swap `other` with where the branch stands now."""

    title: str
    branch: str
    other: Tip | None = None
    """Where the branch stood before. While the operation is undone, where it stood after."""
    left_at: str | None = None
    """The head that it left the branch at. If the head is another, steps were made since."""
    written: bytes | None = None
    """For an apply, the id of the record of what it wrote to the workspace."""
    compensated: bool = False
    """Whether undo functions ran, which nothing takes back."""
    time: float = 0.0


_decoder = msgspec.msgpack.Decoder(Operation)


def _encode(operation: Operation) -> bytes:
    return msgspec.msgpack.encode(msgspec.structs.replace(operation, time=time.time()))


class Operations:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, operation: Operation) -> None:
        """Call it in the transaction that makes the operation's change."""
        with self._database.transaction() as connection:
            connection.execute("UPDATE operations SET state = 'superseded' WHERE state = 'undone'")
            connection.execute(
                "INSERT INTO operations (state, body) VALUES ('done', ?)", (_encode(operation),)
            )

    def next(self, state: State) -> tuple[int, Operation] | None:
        """The operation that `undo` takes next of those done, or `redo` of those undone."""
        order = "DESC" if state == "done" else "ASC"
        rows = self._database.rows(
            f"SELECT number, body FROM operations WHERE state = ? ORDER BY number {order} LIMIT 1",
            state,
        )
        return (rows[0][0], _decoder.decode(rows[0][1])) if rows else None

    def update(self, number: int, state: State, operation: Operation) -> None:
        self._database.write(
            "UPDATE operations SET state = ?, body = ? WHERE number = ?",
            *(state, _encode(operation), number),
        )

    def all(self) -> dict[int, Operation]:
        rows = self._database.rows("SELECT number, body FROM operations")
        return {number: _decoder.decode(body) for number, body in rows}

    def forget(self, numbers: Iterable[int]) -> None:
        self._database.write_many("DELETE FROM operations WHERE number = ?", zip(numbers))
