"""Messages that wait for a branch's writer, which alone may put them in the trace."""

import os
import time

from forkback.errors import UsageError
from forkback.store.database import Database
from forkback.store.tables import Table
from forkback.trace.events import Record


class Posted(Record, frozen=True):
    text: str
    by: str


class Inbox:
    """It is in the store, so any thread or process can post, and a crash loses nothing."""

    def __init__(self, database: Database, branch: str) -> None:
        messages: Table[bytes, Posted] = Table(database, "inboxes", Posted, branch)
        self.add = messages.update
        self.remove = messages.remove
        self.waiting = messages.all
        """Gives the messages oldest first, each under the key that removes it."""

    def post(self, text: str, by: str) -> None:
        if not all(isinstance(each, str) and each.strip() for each in (text, by)):
            raise UsageError(
                f"A message needs a text and a sender, not {text!r:.80} by {by!r:.80}."
            )
        posted = Posted(*(each.encode(errors="replace").decode() for each in (text, by)))
        self.add({time.time_ns().to_bytes(8) + os.urandom(4): posted})
