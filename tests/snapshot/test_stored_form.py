"""What format 1 could hold is stored as it was then, so that its ids stay the same."""

from hashlib import sha256

import msgspec

from forkback.snapshot import snapshot
from forkback.snapshot.snapshot import BaseImage, Origin, Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, decode, encode

FIELDS = [0o100644, b"c" * 32, 3, 4, 5, 6, False]


def test_a_format_1_node_keeps_its_id():
    with Store().edit() as editor:
        node_id = editor.build({b"a": Entry(*FIELDS)})
    assert node_id == sha256(msgspec.msgpack.encode({b"a": FIELDS})).digest()


def test_a_format_1_snapshot_keeps_its_bytes():
    root = Entry(*FIELDS)
    old = {"workspace": FIELDS, "system": FIELDS, "origin": {"tree": FIELDS}}
    assert snapshot.encode(Snapshot(root, root, Origin(root))) == msgspec.msgpack.encode(old)
    assert snapshot.encode(Snapshot()) == msgspec.msgpack.encode({})


def test_the_new_fields_are_stored():
    node = {b"a": Entry(*FIELDS, xattrs=((b"user.a", b"1"),), hard_link=b"t" * 17)}
    assert decode(encode(node)) == node


def test_a_snapshot_on_an_image_is_stored():
    store, image = Store(), BaseImage("sha256:" + "0" * 64, "debian:12")
    snapshot_id = store.put_snapshot(Snapshot(base_image=image))
    assert store.as_recorded(snapshot_id).base_image == image
