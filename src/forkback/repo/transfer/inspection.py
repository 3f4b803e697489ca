"""Checking every name, mode and size of what is pulled, before any commit here names it."""

import posixpath
import re
import stat
from collections.abc import Callable

from forkback import settings
from forkback.repo.report import readable
from forkback.snapshot import hardlinks, xattrs
from forkback.snapshot.checkpoints import KEY_SIZE
from forkback.snapshot.files import MAX_DEPTH
from forkback.snapshot.owners import XATTR as OWNER_XATTR
from forkback.snapshot.snapshot import ProcessRecord, Snapshot
from forkback.snapshot.tree import BUCKETS, EMPTY, WHITEOUT, Entry, Node, bucket_of, decode, node_of
from forkback.snapshot.walk import Key, Kind
from forkback.store.blocks import BLOCK_SIZE
from forkback.store.objects import ID_SIZE
from forkback.trace.commit import Commit, inputs_of
from forkback.trace.events import Started

_MAX_NAME, _MAX_PATH = 255, 4095
_MAX_LEVELS = MAX_DEPTH + 50
"""An overlay counts depth from its mount point, so a path from `/` may be deeper."""
_MAX_BUCKET_LEVELS = 8
_MAX_PROCESSES = 10_000
_YEAR_9000 = 221_845_392_000
_NODES_KEPT = 8192
_MAX_XATTR_BYTES = 1 << 20


class RefusedError(Exception):
    """The message says what no store may hold."""


def _require(condition: object, problem: str, path: bytes | None = None) -> None:
    if not condition:
        raise RefusedError(problem if path is None else f"{readable(path)[:200]!r} {problem}")


def _is_path(path: bytes) -> bool:
    is_plain = posixpath.normpath(path) == path and b"\0" not in path and path[:2] != b"//"
    return is_plain and path.startswith(b"/") and len(path) <= _MAX_PATH


class Inspection:
    """It reads only what differs from a snapshot that has passed. Failures are `RefusedError`."""

    def __init__(self, load: Callable[[Key], bytes], *, trust: bool) -> None:
        self._load = load
        self._trust = trust
        self._nodes: dict[bytes, Node] = {EMPTY: {}}
        self._limits = settings.MAX_FILES.read(), settings.MAX_BYTES.read()
        self._entries = self._bytes = 0
        self.data: dict[bytes, int | None] = {}
        """The plain objects that are named, each with its size where that is stated."""

    def commit(self, commit: Commit) -> None:
        ids = (commit.snapshot, *map(bytes.fromhex, commit.parents))
        _require(len(ids) <= 3 and {*map(len, ids)} == {ID_SIZE}, "its ids are malformed")
        _require(commit.parents or isinstance(commit.event, Started), "its history has no start")
        _require(0 <= commit.time < _YEAR_9000, "its time is impossible")
        self._entries = self._bytes = 0
        for content_id, size in inputs_of(commit):
            self._content(b"the input of a command", content_id, size)

    def snapshot(self, new: Snapshot, passed: Snapshot) -> None:
        origin = new.origin
        if image := new.base_image:
            _require(re.fullmatch("sha256:[0-9a-f]{64}", image.digest), "its image has no digest")
            _require(image.reference.isprintable(), "its image's reference is malformed")
            workdir = image.workdir.encode()
            _require(workdir[1:] and _is_path(workdir), "is no plain absolute path", workdir)
        for path in (origin.path, origin.home, *map(str.encode, new.permissions.paths)):
            _require(not path or _is_path(path), "is no plain absolute path", path)
        _require(0 <= origin.time < _YEAR_9000, "its time is impossible")
        _require(len(new.checkpoint or b"") <= KEY_SIZE, "its checkpoint is malformed")
        _require(len(new.processes) <= _MAX_PROCESSES, "it has too many processes")
        earlier = {0}
        parents = {each.pid: each.parent for each in new.processes}
        for process in new.processes:
            self._process(process)
            line, pid = set(), process.pid
            while pid not in earlier:
                _require(pid in parents and pid not in line, "its processes form no tree")
                line.add(pid)
                pid = parents[pid]
            earlier |= line
        self._root(new.workspace, passed.workspace, b".")
        if origin.tree != new.workspace:
            self._root(origin.tree, passed.origin.tree, b".")
        if new.system:
            self._root(new.system, passed.system, b"")

    def _process(self, process: ProcessRecord) -> None:
        texts = (*process.argv, process.cwd, process.executable, process.log, process.root)
        is_sound = process.pid > 0 and process.argv and len(process.environment) == ID_SIZE
        _require(is_sound and not any(b"\0" in text for text in texts), "a process is malformed")
        self.data.setdefault(process.environment, None)

    def _root(self, new: Entry, passed: Entry | None, path: bytes) -> None:
        _require(new.is_dir, "is no directory", path or b"/")
        self._entries = self._bytes = 0
        pending = [(path, new, passed)]
        while pending:
            path, new, passed = pending.pop()
            self._entry(path, new)
            if new.is_dir:
                _require(path.count(b"/") <= _MAX_LEVELS, "is nested too deeply", path)
                pending += self._children(path, new.content, node_of(passed), ())

    def _children(
        self, path: bytes, node_id: bytes, passed_id: bytes, buckets: tuple[int, ...]
    ) -> list[tuple[bytes, Entry, Entry | None]]:
        if node_id in (EMPTY, passed_id):
            return []
        node, passed = self._node(node_id), self._node(passed_id)
        if isinstance(node, tuple):
            is_sound = len(node) == BUCKETS and len(buckets) < _MAX_BUCKET_LEVELS
            _require(is_sound, "is a malformed directory", path)
            self._count(1, 0)
            olds = passed if isinstance(passed, tuple) else [EMPTY] * BUCKETS
            shares = enumerate(zip(node, olds, strict=True))
            return [each for n, ids in shares for each in self._children(path, *ids, (*buckets, n))]
        known = passed if isinstance(passed, dict) else {}
        self._count(not node, 0)
        found = []
        for name, entry in node.items():
            if known.get(name) != entry:
                is_plain = name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name
                _require(is_plain and len(name) <= _MAX_NAME, "is no name for a file", name)
                is_placed = all(bucket_of(name, level) == n for level, n in enumerate(buckets))
                _require(is_placed, "is a malformed directory", path)
                self._count(1, 0)
                found.append((path + b"/" + name, entry, known.get(name)))
        return found

    def _entry(self, path: bytes, entry: Entry) -> None:
        in_workspace = path.startswith(b".")
        if entry == WHITEOUT and not in_workspace:
            return
        owners = all(0 <= each < (1 << 32) - 1 for each in (entry.uid, entry.gid))
        is_sound = owners and 0 <= entry.mode < 1 << 16 and abs(entry.mtime) < 1 << 63
        _require(is_sound, "has an impossible mode, owner or time", path)
        self._xattrs(path, entry)
        tag_sizes = (0,) if entry.is_dir else (0, hardlinks.TAG_SIZE)
        is_sound = len(entry.hard_link) in tag_sizes and (entry.is_dir or not entry.has_hard_links)
        _require(is_sound, "is a malformed hard link", path)
        if entry.is_file:
            gains_rights = in_workspace and entry.mode & (stat.S_ISUID | stat.S_ISGID)
            _require(self._trust or not gains_rights, "is set-id, which needs --trust", path)
            self._content(path, entry.content, entry.size)
            return
        _require(entry.size == 0, "has an impossible size", path)
        if entry.is_link:
            is_sound = 0 < len(entry.content) <= _MAX_PATH and b"\0" not in entry.content
            _require(is_sound, "is a malformed link", path)
        elif not entry.is_dir:
            is_harmless = stat.S_ISFIFO(entry.mode) or stat.S_ISSOCK(entry.mode)
            _require(is_harmless, "is a device, or of no known type", path)

    def _xattrs(self, path: bytes, entry: Entry) -> None:
        if not entry.xattrs:
            return
        names = [name for name, _ in entry.xattrs]
        size = sum(len(name) + len(value) for name, value in entry.xattrs)
        can_hold = entry.is_file or entry.is_dir or names == [OWNER_XATTR]
        is_sound = names == sorted(set(names)) and can_hold
        _require(is_sound and size <= _MAX_XATTR_BYTES, "has malformed attributes", path)
        self._count(0, size)
        for name in names:
            is_known = xattrs.is_kept(name) and len(name) <= _MAX_NAME and b"\0" not in name
            _require(is_known, "has an attribute that no snapshot may hold", path)
        gains_rights = path.startswith(b".") and xattrs.CAPABILITY in names
        _require(
            self._trust or not gains_rights, "has file capabilities, which needs --trust", path
        )

    def _content(self, path: bytes, content_id: bytes, size: int) -> None:
        _require(size >= 0, "has an impossible size", path)
        self._count(0, size)
        listing = content_id if size <= BLOCK_SIZE else self._load((Kind.listing, content_id))
        starts = range(0, size or 1, BLOCK_SIZE)
        _require(len(listing) == ID_SIZE * len(starts), "has a wrong size", path)
        for number, start in enumerate(starts):
            chunk_id = listing[number * ID_SIZE : (number + 1) * ID_SIZE]
            length = min(size - start, BLOCK_SIZE)
            _require(self.data.get(chunk_id) in (None, length), "has a wrong size", path)
            self.data[chunk_id] = length

    def _count(self, entries: int, size: int) -> None:
        """A few nodes that name each other many times can stand for more than any disk holds."""
        self._entries, self._bytes = self._entries + entries, self._bytes + size
        _require(self._entries <= self._limits[0], "it adds more files than FORKBACK_MAX_FILES")
        _require(self._bytes <= self._limits[1], "it adds more than FORKBACK_MAX_BYTES")

    def _node(self, node_id: bytes) -> Node:
        if node_id not in self._nodes:
            if len(self._nodes) > _NODES_KEPT:
                self._nodes = {EMPTY: {}}
            self._nodes[node_id] = decode(self._load((Kind.node, node_id)))
        return self._nodes[node_id]
