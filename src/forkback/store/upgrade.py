"""Upgrading a database from format 1. It is one SQL transaction, so a kill leaves either format.

No commit, object or file is rewritten, as format 2 reads all that format 1 wrote.
"""

import sqlite3
from contextlib import closing

from forkback.store import schema, wal

_PATIENCE = 1.0

_KEY, _VALUE = "CAST(key AS TEXT)", "CAST(value AS TEXT)"
_FROM_NOTES = (
    ("pulled_commits", "key", "pulled"),
    ("compensated_commits", "key", "undone"),
    ("reverts", "key, value", "reverts"),
    ("inboxes", "substr(topic, 7), key, value", "inbox *"),
    ("cancellations", _KEY, "cancel"),
    ("unsaved_captures", f"{_KEY}, value", "unsaved"),
    ("views", "key, value", "views"),
    ("lost_checkpoints", f"key, {_VALUE}", "lost images"),
    ("vendor_disks", f"replace(topic, ' disks', ''), {_KEY}", "* disks"),
    ("vendor_twins", f"replace(topic, ' twins', ''), {_KEY}, {_VALUE}", "* twins"),
    ("variables", "'latest start', value", "start"),
    ("variables", "'workspace size', CAST(value AS INTEGER)", "workspace size"),
    ("variables", "'journal', value", "journal"),
)
"""Format 1 had one table, `notes`, for all of these. Each has its new columns and its old topic.

The other topics were caches. The last scan's records must go, as they vouch for files that were
read without their attributes and hard links.
"""

_STATEMENTS = (
    "ALTER TABLE objects ADD COLUMN codec BLOB NOT NULL DEFAULT x'72'",
    "ALTER TABLE objects ADD COLUMN size INTEGER",
    *schema.CREATE,
    *(
        # A branch may be called "disks", and its inbox must not be taken for a vendor's.
        f"INSERT INTO {table} SELECT {columns} FROM notes WHERE topic GLOB '{topic}' "
        f"AND (topic GLOB 'inbox *') = {table == 'inboxes'}"
        for table, columns, topic in _FROM_NOTES
    ),
    "DROP TABLE notes",
)


def upgrade(path: str) -> bool:
    """Give False, with nothing changed, if any connection to the database is open.

    The first release checks the format only as it opens a store. One of its processes that was
    still running would misread new objects, and its `gc` would delete them. Every connection holds
    a shared lock on the file until it closes, so getting the exclusive lock proves there is none.
    """
    with closing(sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None)) as connection:
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA secure_delete = FAST")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                return False
            raise
        for statement in _STATEMENTS:
            connection.execute(statement)
        connection.execute("COMMIT")
    return True


class Format1:
    """The little of an old database that it takes to park the sandboxes of its daemon."""

    def __init__(self, path: str) -> None:
        self._connection = wal.connect(path, timeout=60)
        self.close = self._connection.close

    def is_still_old(self) -> bool:
        return bool(self._connection.execute("PRAGMA user_version").fetchall() == [(1,)])

    def heads(self) -> dict[str, tuple[bytes, bytes]]:
        """The id and the body of each branch's head."""
        query = "SELECT name, id, body FROM branches JOIN commits ON id = head"
        return {name: (key, body) for name, key, body in self._connection.execute(query)}

    def put_unsaved(self, branch: str, record: bytes) -> None:
        query = "INSERT OR REPLACE INTO notes VALUES ('unsaved', ?, ?)"
        self._connection.execute(query, (branch.encode(), record))
