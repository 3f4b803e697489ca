"""Every notice has a stable code. mypy refuses a plain string where `Notices` are expected."""

import ast
import copy
import pickle
import re
from hashlib import sha256
from pathlib import Path

import msgspec

from forkback.notices import Notice, pack, unpack
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.request import Unsaved
from forkback.sandbox.protocol import Captured
from forkback.trace import commit
from forkback.trace.events import Synced
from tests.support.source import notice_codes, source_nodes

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


def test_a_capture_keeps_its_codes_until_the_next_step_commits_it(repo):
    unsaved = Unsaved(core_of(repo).store)
    unsaved.put("main", b"at", Captured(b"new", (LEFT_OUT,)))
    assert [each.code for each in unsaved.get("main", b"at").notices] == ["files-left-out"]


def test_every_code_is_in_the_manual():
    (page,) = Path(__file__).parents[1].glob("docs/**/notices.md")
    documented = re.findall(r"^\| `([a-z-]+)` \|", page.read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(notice_codes())


def test_no_field_takes_notices_as_plain_text():
    """Otherwise mypy would let a notice with no code through."""
    loose = [
        f"{path.name}:{node.lineno}"
        for path, node in source_nodes()
        if isinstance(node, ast.AnnAssign)
        and ast.unparse(node.target).endswith("notices")
        and ast.unparse(node.annotation) in ("tuple[str, ...]", "Sequence[str]")
    ]
    assert not loose


def test_codes_reach_the_caller_from_a_sandbox(repo, main):
    main.exec("sleep 100 &")
    fork = repo.fork(main, "fork")
    assert {each.code for each in fork.notices} <= {"processes-restored", "processes-restarted"}
    assert fork.notices
    done = fork.exec("sleep 100", timeout=0.05)
    assert "timed-out" in {each.code for each in repo.resolve(done.commit.id).event.notices}
