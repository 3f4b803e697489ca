import os
import random
import sqlite3
from hashlib import sha256
from pathlib import Path

import pytest

from forkback import ForkbackError
from forkback.snapshot.store import Store
from forkback.store.blocks import BLOCK_SIZE
from forkback.store.packs import repack


@pytest.fixture
def store(tmp_path):
    opened = Store(str(tmp_path / "stores/one"))
    yield opened
    opened.close()


@pytest.mark.parametrize("size", [0, 1, BLOCK_SIZE, BLOCK_SIZE + 1, 65 * BLOCK_SIZE])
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


def stored_bytes(store) -> int:
    packs = Path(store.objects.pack_directory).iterdir()
    return store.database.size() + sum(pack.stat().st_size for pack in packs)


def put(store, data) -> bytes:
    with store.objects.batch() as batch:
        return batch.put_content(data)


def test_a_content_id_is_what_format_1_made_it(store):
    data = os.urandom(2 * BLOCK_SIZE) + bytes(3 * BLOCK_SIZE) + b"text\n" * 100_000
    blocks = (data[start : start + BLOCK_SIZE] for start in range(0, len(data), BLOCK_SIZE))
    assert put(store, data) == sha256(b"".join(sha256(each).digest() for each in blocks)).digest()


@pytest.mark.parametrize("is_text", [True, False])
def test_an_edit_anywhere_in_a_large_file_adds_little(store, is_text):
    noise = random.Random(0).randbytes(37_000_000)
    data = noise[:18_300_000].hex("\n", 40).encode() if is_text else noise
    put(store, data)
    assert stored_bytes(store) < len(data) * (0.7 if is_text else 1.01)
    middle = len(data) // 2
    for edited in (
        b"a new first line\n" + data,
        data[:middle] + data[middle + 1000 :],
        data[:middle] + b"!" + data[middle + 1 :],
        data + b"a new last line\n",
    ):
        before = stored_bytes(store)
        content_id = put(store, edited)
        assert stored_bytes(store) - before < 500_000
        assert store.objects.content(content_id, len(edited)) == edited


def test_any_mix_of_versions_comes_back_after_any_of_them_is_freed(store):
    chance, objects = random.Random(1), store.objects
    pieces = [chance.randbytes(size) for size in (10, 20_000, BLOCK_SIZE, 700_000)]
    pieces += [bytes(BLOCK_SIZE), b"ab" * 150_000]
    kept = {}
    for _ in range(30):
        data = b"".join(chance.choices(pieces, k=chance.randrange(1, 6)))
        # A file may hold just the bytes of a block that is stored as a chunk list.
        kept |= {put(store, each): each for each in (data, data[-(len(data) % BLOCK_SIZE) :])}
        kept = dict(chance.sample(sorted(kept.items()), min(len(kept), 3)))
        named = (objects.block_ids(key, len(each)) for key, each in kept.items())
        objects.retain(set(kept).union(*named))
        repack(store.database, objects.pack_directory)
        assert all(objects.content(key, len(each)) == each for key, each in kept.items())
    objects.retain(set())
    assert objects.ids() == []


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE objects SET data = substr(data, 1, 100) WHERE codec = x'73'",
        "UPDATE objects SET size = 5 WHERE codec = x'73'",
        "UPDATE objects SET codec = x'00' WHERE codec = x'73'",
        "DELETE FROM objects WHERE codec = x'73'",
        "UPDATE chunk_lists SET extents = x'c1'",
        "UPDATE chunk_lists SET extents = 7",
    ],
)
def test_a_damaged_chunk_or_chunk_list_is_never_served(store, damage):
    data = "".join(f"line {number}\n" for number in range(100_000)).encode()
    content_id = put(store, data)
    store.database.write(damage)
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
