import copy
import pickle
from hashlib import sha256

import msgspec

from forkback.notices import Notice, pack, unpack
from forkback.trace import commit
from forkback.trace.events import Synced

LEFT_OUT = Notice("files-left-out", "Left out: a.sock.")


def test_a_notice_is_text_and_keeps_its_code_when_copied():
    assert LEFT_OUT == "Left out: a.sock." and "a.sock" in LEFT_OUT
    packed = msgspec.msgpack.encode(LEFT_OUT, enc_hook=pack)
    unpacked = msgspec.msgpack.decode(packed, type=Notice, dec_hook=unpack)
    for again in (copy.deepcopy(LEFT_OUT), pickle.loads(pickle.dumps(LEFT_OUT)), unpacked):
        assert (again, again.code) == (LEFT_OUT, "files-left-out")


def test_a_commit_keeps_the_codes_of_its_notices():
    made, body = commit.encode(Synced(notices=(LEFT_OUT,)), (), b"", 0.0)
    loaded = commit.decode(bytes.fromhex(made.id), body)
    assert loaded == made
    assert [(each, each.code) for each in loaded.event.notices] == [(LEFT_OUT, "files-left-out")]


def test_a_commit_from_before_codes_loads_under_its_own_id():
    body = msgspec.msgpack.encode(({"type": "sync", "notices": ["Old words."]}, [], b"", 0.0))
    loaded = commit.decode(sha256(body).digest(), body)
    assert loaded.id == sha256(body).hexdigest()
    assert [(each, each.code) for each in loaded.event.notices] == [("Old words.", "unknown")]
