"""Messages that wait for a branch's writer, which alone may put them in the trace."""

import os
import time

import msgspec

from forkback.errors import UsageError
from forkback.store.database import Database, Notes
from forkback.trace.events import Record


class Posted(Record, frozen=True):
    text: str
    by: str


class Inbox:
    """It is in the store, so any thread or process can post, and a crash loses nothing."""

    def __init__(self, database: Database, branch: str) -> None:
        self._notes = Notes(database, f"inbox {branch}")
        self.remove = self._notes.remove

    def post(self, text: str, by: str) -> None:
        if not all(isinstance(each, str) and each.strip() for each in (text, by)):
            raise UsageError(
                f"A message needs a text and a sender, not {text!r:.80} by {by!r:.80}."
            )
        posted = Posted(*(each.encode(errors="replace").decode() for each in (text, by)))
        self.add({time.time_ns().to_bytes(8) + os.urandom(4): posted})

    def add(self, messages: dict[bytes, Posted]) -> None:
        self._notes.update({key: msgspec.msgpack.encode(each) for key, each in messages.items()})

    def waiting(self) -> dict[bytes, Posted]:
        """Oldest first, each under the key that removes it."""
        rows = sorted(self._notes.all().items())
        return {key: msgspec.msgpack.decode(body, type=Posted) for key, body in rows}
