import os
import sqlite3
from pathlib import Path

import pytest

from forkback import ForkbackError
from forkback.snapshot.store import Store
from forkback.store.objects import BLOCK_SIZE


@pytest.fixture
def store(tmp_path):
    opened = Store(str(tmp_path / "stores/one"))
    yield opened
    opened.close()


@pytest.mark.parametrize("size", [0, 1, BLOCK_SIZE, BLOCK_SIZE + 1, 9 * BLOCK_SIZE])
def test_content_of_any_size_has_one_id_and_comes_back(store, tmp_path, size):
    (tmp_path / "file").write_bytes(data := os.urandom(size))
    with store.objects.batch() as batch, open(tmp_path / "file", "rb") as file:
        content_id = batch.put_content(data)
        assert batch.put_file(file.fileno()) == (content_id, size)
    assert store.objects.content(content_id, size) == data


def test_a_flipped_bit_is_never_served(store):
    with store.objects.batch() as batch:
        content_id = batch.put_content(data := os.urandom(3 << 20))
    (pack,) = Path(store.objects.pack_directory).iterdir()
    pack.write_bytes(bytes([pack.read_bytes()[0] ^ 1]) + pack.read_bytes()[1:])
    with pytest.raises(ForkbackError, match=r"damaged.*fsck"):
        store.objects.content(content_id, len(data))


def test_a_batch_that_fails_leaves_nothing(store):
    with pytest.raises(KeyError), store.objects.batch() as batch:
        batch.put_content(os.urandom(3 << 20))
        raise KeyError
    assert not os.listdir(store.objects.pack_directory)
    assert not store.database.rows("SELECT 1 FROM objects")


def test_the_store_is_private(store):
    assert {os.stat(path).st_mode & 0o777 for path in (store.path, store.stores)} == {0o700}


def test_a_store_from_a_newer_version_is_refused_untouched(store):
    store.close()
    database = Path(store.database.path)
    (connection := sqlite3.connect(database)).execute("PRAGMA user_version = 99")
    connection.close()
    before = database.read_bytes()
    with pytest.raises(ForkbackError, match=r"format 99.*Upgrade"):
        Store(store.path)
    assert database.read_bytes() == before
