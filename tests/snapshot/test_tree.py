import stat

from hypothesis import given, settings
from hypothesis import strategies as st

from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, Entry
from tests.support.properties import untimed

FILE = stat.S_IFREG | 0o644
edits = st.tuples(st.integers(0, 1500), st.integers(0, 1500), st.none() | st.integers(0, 3))


@settings(untimed, max_examples=40)
@given(st.lists(edits, max_size=8))
def test_a_directory_of_any_width_acts_as_a_dict_and_has_one_id(history):
    store, node, expected = Store(), EMPTY, {}
    for start, end, size in history:
        changes = {
            b"%d" % n: None if size is None else Entry(FILE, size=size) for n in range(start, end)
        }
        before, old = node, expected
        expected = {name: entry for name, entry in (old | changes).items() if entry}
        with store.edit() as editor:
            node = editor.edit(node, changes)
            assert node == editor.build(expected)
        assert store.trees.listing(node) == expected
        differing = {name for name in changes if old.get(name) != expected.get(name)}
        assert {change.path for change in store.trees.differing(before, node)} == differing


def test_one_change_in_a_wide_directory_stores_a_few_small_nodes():
    store = Store()
    with store.edit() as editor:
        node = editor.build({b"%d" % n: Entry(FILE) for n in range(20_000)})
    stored = "SELECT sum(length(data)) FROM objects"
    before = store.database.value(stored)
    with store.edit() as editor:
        editor.edit(node, {b"new": Entry(FILE)})
    assert store.database.value(stored) - before < 4000


def test_paths_are_set_found_and_compared():
    store = Store()
    with store.edit() as editor:
        old = editor.edit_paths(EMPTY_DIRECTORY, {b"a/b/c": Entry(FILE), b"d": Entry(FILE)})
        new = editor.edit_paths(old, {b"a/b": Entry(FILE), b"missing/x": None})
    assert store.trees.find(old, b"a/b/c") == Entry(FILE)
    assert [change.path for change in store.trees.changes(old, new)] == [b"a", b"a/b", b"a/b/c"]
