"""The tables of a store's database. One that names commits or objects is in `repo.roots` too."""

FORMAT = 2


def _keyed(key: str, value: str | None = None, *, scoped: bool = False, large: bool = False) -> str:
    """The columns for a `Keys` or a `Table`. SQLite is slow with large values without a rowid."""
    columns = ["scope TEXT NOT NULL"] if scoped else []
    columns.append(f"key {key} NOT NULL")
    if value is not None:
        columns.append(f"value {value} NOT NULL")
    columns.append("PRIMARY KEY (scope, key)" if scoped else "PRIMARY KEY (key)")
    return f"({', '.join(columns)}){'' if large else ' WITHOUT ROWID'}"


TABLES = {
    "commits": """(
        id BLOB NOT NULL UNIQUE,
        body BLOB NOT NULL,
        branch TEXT NOT NULL  -- The branch that wrote it, which its hash does not cover.
    )""",
    "branches": "(name TEXT PRIMARY KEY, head BLOB NOT NULL, applied BLOB) WITHOUT ROWID",
    "operations": """(
        number INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT NOT NULL, body BLOB NOT NULL
    )""",
    "objects": """(
        id BLOB NOT NULL UNIQUE,
        data BLOB,  -- If this is null, the next three columns name a range of a pack file.
        pack TEXT, start INTEGER, length INTEGER,
        codec BLOB NOT NULL DEFAULT x'72',
        size INTEGER  -- The size before compression. Format 1 left it null.
    )""",
    "chunk_lists": "(id BLOB NOT NULL UNIQUE, extents BLOB NOT NULL)",
    "pulled_commits": _keyed("BLOB"),
    "compensated_commits": _keyed("BLOB"),
    "reverts": _keyed("BLOB", "BLOB"),
    "inboxes": _keyed("BLOB", "BLOB", scoped=True),
    "cancellations": _keyed("TEXT"),
    "unsaved_captures": _keyed("TEXT", "BLOB"),
    "image_workdirs": _keyed("TEXT", "BLOB"),
    "host_names": _keyed("TEXT", "TEXT"),
    "shared_jobs": _keyed("TEXT", "BLOB", scoped=True),
    "views": _keyed("BLOB", "BLOB"),
    "lost_checkpoints": _keyed("BLOB", "TEXT"),
    "vendor_disks": _keyed("TEXT", scoped=True),
    "vendor_twins": _keyed("TEXT", "TEXT", scoped=True),
    "scanned_directories": _keyed("BLOB", "BLOB", large=True),
    "remote_indexes": _keyed("TEXT", "BLOB", large=True),
    "variables": _keyed("TEXT", ""),
}

CREATE = (
    *(f"CREATE TABLE IF NOT EXISTS {name} {columns}" for name, columns in TABLES.items()),
    "CREATE INDEX IF NOT EXISTS operations_by_state ON operations (state, number)",
    f"PRAGMA user_version = {FORMAT}",
)
"""The statements that make whatever a database lacks. So a new table needs no new format."""

CONDITIONS = {
    "operations": "state IN ('done', 'undone', 'superseded')",
    "objects": "(data IS NULL) = (pack || start || length IS NOT NULL)",
}
"""What `fsck` requires of each row, besides that its values have their columns' types."""
