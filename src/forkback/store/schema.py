"""The tables of a store's database."""

FORMAT = 2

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
    "notes": "(topic TEXT NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, UNIQUE (topic, key))",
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
