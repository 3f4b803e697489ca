"""Traces that no Forkback would record, with hashes that match. A pull refuses each."""

import random
import stat

import msgspec
import pytest
from msgspec.structs import replace

from forkback import ForkbackError, Permissions
from forkback.repo.repo import core_of
from forkback.repo.transfer.outgoing import Outgoing
from forkback.repo.transfer.remote import Remote
from forkback.snapshot.snapshot import Origin, ProcessRecord, Snapshot
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, WHITEOUT, Entry
from forkback.trace.events import Started

FILE, LINK = stat.S_IFREG | 0o644, stat.S_IFLNK | 0o777


class Forge:
    def __init__(self, repo, folder):
        self.repo, self.folder = repo, folder
        self.file = Entry(FILE, self.put(b"text"), 4)

    def put(self, data: bytes) -> bytes:
        with core_of(self.repo).store.objects.batch() as batch:
            return batch.put(data)

    def directory(self, node) -> Entry:
        return replace(EMPTY_DIRECTORY, content=self.put(msgspec.msgpack.encode(node)))

    def holding(self, entry: Entry, name: bytes = b"name") -> Snapshot:
        return Snapshot(self.directory({name: entry}))

    def with_xattr(self, name: bytes, value: bytes = b"y") -> Snapshot:
        return self.holding(replace(self.file, xattrs=((name, value),)))

    def nested(self, levels: int, width: int = 1) -> Snapshot:
        entry = self.file
        for _ in range(levels):
            entry = self.directory({b"%d" % number: entry for number in range(width)})
        return Snapshot(entry)

    def publish(self, snapshot: Snapshot, name: str = "main", **changes) -> None:
        snapshot_id = core_of(self.repo).store.put_snapshot(snapshot)
        head = core_of(self.repo).history.append(name, Started(), (), snapshot_id)
        remote = Remote(self.folder, create=True)
        outgoing = Outgoing(core_of(self.repo), remote)
        ref = outgoing.add(name, head, memory=False)
        outgoing.send()
        assert remote.branch(name).swap(replace(outgoing.complete(ref), **changes))


@pytest.fixture
def forge(repo, folder):
    return Forge(repo, folder)


CASES = {
    "parent": (lambda f: f.holding(f.file, b".."), "no name for a file"),
    "path": (lambda f: f.holding(f.file, b"../outside"), "no name for a file"),
    "zero": (lambda f: f.holding(f.file, b"a\0"), "no name for a file"),
    "long": (lambda f: f.holding(f.file, b"a" * 256), "no name for a file"),
    "system": (lambda f: Snapshot(system=f.directory({b"..": f.file})), "no name for a file"),
    "origin": (lambda f: Snapshot(origin=Origin(f.directory({b"": f.file}))), "no name for a"),
    "root": (lambda f: Snapshot(Entry(LINK, EMPTY)), "no directory"),
    "device": (lambda f: f.holding(Entry(stat.S_IFBLK | 0o666)), "a device"),
    "whiteout": (lambda f: f.holding(WHITEOUT), "no known type"),
    "setuid": (lambda f: f.holding(replace(f.file, mode=FILE | stat.S_ISUID)), "needs --trust"),
    "owner": (lambda f: f.holding(replace(f.file, uid=-1)), "impossible"),
    "size": (lambda f: f.holding(replace(f.file, size=3)), "wrong size"),
    "link": (lambda f: f.holding(Entry(LINK, b"")), "malformed link"),
    "tag": (lambda f: f.holding(replace(f.file, hard_link=b"short")), "malformed hard link"),
    "linked directory": (
        lambda f: f.holding(replace(EMPTY_DIRECTORY, hard_link=bytes(17))),
        "malformed hard link",
    ),
    "opaque": (lambda f: f.with_xattr(b"user.overlay.opaque"), "no snapshot may hold"),
    "redirect": (lambda f: f.with_xattr(b"trusted.overlay.redirect"), "no snapshot may hold"),
    "capability": (lambda f: f.with_xattr(b"security.capability"), "needs --trust"),
    "attribute": (lambda f: f.with_xattr(b"user.a", bytes(2 << 20)), "malformed attributes"),
    "deep": (lambda f: f.nested(260), "too deeply"),
    "vast": (lambda f: f.nested(20, 10), "FORKBACK_MAX_FILES"),
    "buckets": (
        lambda f: Snapshot(f.directory((f.directory({b"a": f.file}).content,) * 16)),
        "malformed directory",
    ),
    "workspace": (lambda f: Snapshot(origin=Origin(path=b"/a/../b")), "no plain absolute path"),
    "rule": (lambda f: Snapshot(permissions=Permissions(hidden=["a"])), "no plain absolute path"),
    "process": (lambda f: Snapshot(processes=(ProcessRecord(5, 0, ()),)), "process is malformed"),
    "cycle": (
        lambda f: Snapshot(processes=(ProcessRecord(5, 5, (b"a",), environment=f.file.content),)),
        "form no tree",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_malformed_snapshot_is_refused(case, forge, other, folder, monkeypatch):
    make, problem = CASES[case]
    forge.publish(make(forge))
    monkeypatch.setenv("FORKBACK_MAX_FILES", "2000")
    with pytest.raises(ForkbackError, match=problem):
        other.pull(folder)
    assert core_of(other).store.database.rows("SELECT id FROM commits") == []


def test_a_forged_tag_links_no_different_files_and_a_bad_acl_is_named(forge, other, folder):
    linked = replace(forge.file, hard_link=b"\2" * 17)
    node = {
        b"a": linked,
        b"b": replace(linked, content=forge.put(b"else")),
        b"c": replace(forge.file, xattrs=((b"system.posix_acl_access", b"nonsense"),)),
    }
    forge.publish(Snapshot(forge.directory(node)))
    other.pull(folder)
    done = other.branch("main").exec("echo more >> a; cat b")
    assert done.output == "else"
    assert any("system.posix_acl_access" in notice for notice in done.notices)


def test_what_came_as_the_content_of_a_file_is_still_checked(forge, other, folder):
    bad = forge.holding(forge.file, b"..")
    bodies = (msgspec.msgpack.encode(bad), msgspec.msgpack.encode({b"..": forge.file}))
    files = {b"%d" % n: Entry(FILE, forge.put(body), len(body)) for n, body in enumerate(bodies)}
    forge.publish(Snapshot(forge.directory(files)), "carrier")
    other.pull(folder)
    forge.publish(bad)
    with pytest.raises(ForkbackError, match="no name for a file"):
        other.pull(folder)


@pytest.mark.parametrize("changes", [{"name": "../x"}, {"subagents": {"victim": "0" * 64}}])
def test_a_ref_names_only_its_own_branches(changes, forge, other, folder):
    forge.publish(Snapshot(), **changes)
    with pytest.raises(ForkbackError, match=r"is damaged|not its own"):
        other.pull(folder)
    assert other.branches() == []


@pytest.mark.parametrize(
    ("forged", "problem"),
    [
        (lambda extents: extents[::-1], "do not match its hash"),
        (lambda extents: extents + extents[:1], "wrong size"),
        (lambda extents: extents * 40, "Refused main"),
    ],
)
def test_a_chunk_list_that_is_not_its_blocks_is_refused(forge, other, monkeypatch, forged, problem):
    objects = core_of(forge.repo).store.objects
    with objects.batch() as batch:
        content_id = batch.put_content(random.Random(0).randbytes(600_000))
    honest = objects.chunk_list
    monkeypatch.setattr(objects, "chunk_list", lambda key: forged(honest(key)))
    forge.publish(forge.holding(Entry(FILE, content_id, 600_000)))
    with pytest.raises(ForkbackError, match=problem):
        other.pull(forge.folder)
    assert other.branches() == []
