import re
from contextlib import closing
from pathlib import Path

import forkback
from forkback.store.database import Database
from forkback.store.tables import Table


def test_only_the_storage_layer_speaks_sql():
    source = Path(forkback.__file__).parent
    statement = re.compile(r"\"(SELECT|INSERT|UPDATE|DELETE FROM|PRAGMA|CREATE TABLE) ")
    found = {
        str(path.relative_to(source))
        for path in source.rglob("*.py")
        if path.parent != source / "store" and statement.search(path.read_text())
    }
    long_term_memory = {"backends/database.py", "backends/store.py"}
    assert found - long_term_memory == {"trace/history.py", "trace/operations.py"}


def test_a_table_that_a_store_lacks_is_made_and_its_scopes_are_apart(tmp_path):
    with closing(Database(path := str(tmp_path / "store"))) as database:
        database.write("DROP TABLE vendor_twins")
    with closing(Database(path)) as database:
        one, other = (Table(database, "vendor_twins", str, scope) for scope in ("one", "other"))
        one.update({"a": "1", "b": "2"})
        other.update({"a": "3"})
        one.retain(["b"])
        assert (one.all(), other.all()) == ({"b": "2"}, {"a": "3"})
        assert database.faults() == []
        database.write("UPDATE vendor_twins SET value = x'00'")
        assert database.faults() == ["a value in the table vendor_twins has the wrong type"]
