"""Keeps a machine's workspace and a stored tree equal, by sending only what differs.

As the store has the files, diff, merge and apply need no machine, and the work outlives the
vendor's snapshots.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from forkback.sandbox.remote.guest.wire import as_bytes, as_text
from forkback.sandbox.remote.link import Link
from forkback.snapshot import hardlinks, xattrs
from forkback.snapshot.files import MAX_DEPTH
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, node_of
from forkback.store.blocks import BLOCK_SIZE
from forkback.store.objects import Batch
from forkback.trace.permissions import Access, Permissions

_BATCH_SIZE = 16 << 20
_STEP_SIZE = 100

_Item = TypeVar("_Item")
_Bytes = Annotated[str, Meta(pattern=r"\A[\x01-\xff]*\Z")]
_XattrName = Annotated[str, Meta(pattern=r"\A[\x01-\xff]{1,255}\Z")]
_XattrValue = Annotated[str, Meta(pattern=r"\A[\x00-\xff]{0,65536}\Z")]
_Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Row(Struct):
    """A file, as the guest found it."""

    mode: Annotated[int, Meta(gt=0o7777, lt=1 << 16)]
    mtime: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
    target: _Bytes = ""
    size: Annotated[int, Meta(ge=0)] = 0
    chunks: tuple[_Digest, ...] = ()
    start: int = 0
    """The offset of its content in the guest's staging file."""
    xattrs: dict[_XattrName, _XattrValue] = {}
    link: str = ""
    """The names of one file have the same text here, and are always reported together."""

    @property
    def entry(self) -> Entry:
        content = as_bytes(self.target) if stat.S_ISLNK(self.mode) else b""
        if stat.S_ISREG(self.mode):
            listing = bytes.fromhex("".join(self.chunks))
            content = listing if len(self.chunks) == 1 else sha256(listing).digest()
        found = sorted((as_bytes(name), as_bytes(value)) for name, value in self.xattrs.items())
        kept = tuple((name, value) for name, value in found if xattrs.is_kept(name))
        return Entry(self.mode, content, self.size, self.mtime, xattrs=kept)


class BackgroundProcess(Struct):
    pid: int
    parent: int
    argv: list[_Bytes]
    job: str
    has_terminal: bool


class Scan(Struct):
    rows: dict[_Bytes, Row]
    removed: list[_Bytes] | None
    """None if the guest had no earlier scan to compare with, so that `rows` has every file."""
    outside: str
    """A digest that changes whenever a file outside the workspace does."""
    processes: list[BackgroundProcess]
    held: list[tuple[int, _Bytes]]
    """Each background process, with each path that it has mapped or open for writing."""
    too_deep: bool


class Mirror:
    def __init__(self, link: Link, store: Store, workspace: str, permissions: Permissions) -> None:
        self._link = link
        self._store = store
        self._workspace = as_text(os.fsencode(workspace))
        self._rules = {
            os.fsencode(path.removeprefix(f"{workspace}/")): access
            for path, access in permissions.rules().items()
            if path.startswith(f"{workspace}/")
        }
        self._files: dict[bytes, Entry] = {}
        """The machine's workspace by path, in the form that `_bare` gives."""
        self._token = ""
        """Names the last scan that was stored, so that the guest can send only what differs."""
        self.moved = 0
        """How many bytes of content have been sent or fetched."""
        self.refused: set[str] = set()
        """The extended attributes that the machine would not set."""

    def begin(self, tree: Entry) -> Scan:
        """Make a new machine's workspace show a tree, whatever its disk came with."""
        self._adopt(*self._scan(stage=False)[1:])
        self.push(tree)
        scan, changes, token = self._scan(stage=False)
        self._adopt(changes, token)
        return scan

    def push(self, tree: Entry) -> None:
        entries = ((path, new) for path, _, new in self._store.trees.changes(None, tree) if new)
        wanted = {b"": _bare(tree)} | {p: _bare(e) for p, e in entries if not self._is_hidden(p)}
        for group in _batches((step, len(step[1]) + _STEP_SIZE) for step in self._steps(wanted)):
            data = b"".join(content for _, content in group)
            steps = [step for step, _ in group]
            refused, _ = self._link.ask(
                list[_XattrName], "files.write", data, workspace=self._workspace, steps=steps
            )
            self.refused.update(map(repr, refused))
            self.moved += len(data)
        self._files = wanted

    def pull(self, tree: Entry) -> tuple[Entry, Scan]:
        """The tree with the machine's changes since the last call. The caller holds a pin."""
        scan, changes, token = self._scan(stage=True)
        kept = {path: new for path, new in changes.items() if self._may_change(path, new)}
        rows = [scan.rows[as_text(path)] for path, new in kept.items() if new and new.is_file]
        with self._store.edit() as editor:
            self._fetch(editor.batch, rows)
            edits = {
                path: new and _in_place_of(editor.find(tree, path), new, tree)
                for path, new in kept.items()
            }
            tree = editor.edit_paths(edits.pop(b"", None) or tree, edits)
        self._adopt(changes, token)
        return tree, scan

    def _scan(self, *, stage: bool) -> tuple[Scan, dict[bytes, Entry | None], str]:
        token = os.urandom(8).hex()
        scan, _ = self._link.ask(
            Scan,
            "files.scan",
            workspace=self._workspace,
            since=self._token,
            token=token,
            stage=stage,
        )
        found = _entries(scan.rows)
        for path, entry in found.items():
            names = path.split(b"/")
            is_sound = len(names) <= MAX_DEPTH and not {b"", b".", b".."} & set(names)
            if not (is_sound if path else entry.is_dir):
                raise self._link.garbled(f"{path[:80]!r} is no path in the workspace")
        gone = self._files.keys() - found.keys() if scan.removed is None else ()
        changes: dict[bytes, Entry | None] = dict.fromkeys(gone)
        changes |= dict.fromkeys(map(as_bytes, scan.removed or ()))
        changes |= {path: entry for path, entry in found.items() if self._files.get(path) != entry}
        return scan, changes, token

    def _adopt(self, changes: dict[bytes, Entry | None], token: str) -> None:
        self._files = {path: entry for path, entry in (self._files | changes).items() if entry}
        self._token = token

    def _fetch(self, batch: Batch, rows: list[Row]) -> None:
        missing = {}
        for row in rows:
            starts = range(0, row.size, BLOCK_SIZE)
            if len(starts) != len(row.chunks):
                raise self._link.garbled("a file's size does not fit its content")
            if len(row.chunks) != 1:
                batch.put(bytes.fromhex("".join(row.chunks)))
            for start, digest in zip(starts, map(bytes.fromhex, row.chunks), strict=True):
                if digest not in self._store.objects:
                    missing[digest] = (row.start + start, min(BLOCK_SIZE, row.size - start))
        for group in _batches((digest, size) for digest, (_, size) in missing.items()):
            data = self._link.tell("files.fetch", ranges=[missing[digest] for digest in group])
            position = 0
            for digest in group:
                end = position + missing[digest][1]
                if batch.put_block(data[position:end]) != digest:
                    raise self._link.garbled("a file's content does not fit its hash")
                position = end
            self.moved += len(data)

    def _steps(self, wanted: dict[bytes, Entry]) -> Iterator[tuple[list[Any], bytes]]:
        """What the guest's `write` must do, each step with its content."""
        touched = set()
        first_names: dict[Entry, str] = {}
        for path in sorted(self._files.keys() | wanted.keys()):
            old, new, name = self._files.get(path), wanted.get(path), as_text(path)
            if old == new:
                continue
            touched |= {path, os.path.dirname(path)}
            if old and not (new and new.is_dir and old.is_dir) and _is_in_folder(path, wanted):
                yield ["remove", name], b""
            if new is None:
                continue
            if new.hard_link and (first := first_names.setdefault(new, name)) != name:
                yield ["link", name, first], b""
            elif new.is_file:
                for chunk in self._store.objects.blocks(new.content, new.size):
                    yield ["append", name, len(chunk)], chunk
            elif new.is_link:
                yield ["symlink", name, as_text(new.content)], b""
            else:
                yield (["folder", name] if new.is_dir else ["node", name, new.mode]), b""
        for path in touched & wanted.keys():
            entry = wanted[path]
            values = {as_text(name): as_text(value) for name, value in entry.xattrs}
            yield ["attributes", as_text(path), entry.mode, entry.mtime, values], b""

    def _is_hidden(self, path: bytes) -> bool:
        while self._rules and path:
            if self._rules.get(path) == Access.hidden:
                return True
            path = os.path.dirname(path)
        return False

    def _may_change(self, path: bytes, new: Entry | None) -> bool:
        """A job can neither replace a hidden file nor remove the folder that holds it."""
        if not (new and new.is_dir):
            hidden = (each for each, access in self._rules.items() if access == Access.hidden)
            if any(each.startswith(path + b"/") for each in hidden):
                return False
        return not self._is_hidden(path)


def _entries(rows: dict[str, Row]) -> dict[bytes, Entry]:
    entries = {as_bytes(path): row.entry for path, row in rows.items()}
    linked = defaultdict(list)
    for path, row in rows.items():
        if row.link and not stat.S_ISDIR(row.mode):
            linked[row.link].append(as_bytes(path))
    for paths in linked.values():
        tag = hardlinks.tag(paths)
        entries |= {path: replace(entries[path], hard_link=tag) for path in paths}
    return entries


def _bare(entry: Entry) -> Entry:
    content = b"" if entry.is_dir else entry.content
    return replace(entry, content=content, uid=0, gid=0, has_hard_links=False)


def _in_place_of(old: Entry | None, new: Entry, root: Entry) -> Entry:
    """A directory keeps its children. The owner is the user, though in the machine it is root."""
    owner = old if old and not new.hard_link else root  # All names of a file have one owner.
    content = node_of(old) if new.is_dir else new.content
    return replace(new, content=content, uid=owner.uid, gid=owner.gid)


def _is_in_folder(path: bytes, files: dict[bytes, Entry]) -> bool:
    """Whether a path's parent is still a directory. If not, a removal might follow a symlink."""
    parent = files.get(os.path.dirname(path))
    return bool(parent and parent.is_dir)


def _batches(sized: Iterable[tuple[_Item, int]]) -> Iterator[list[_Item]]:
    group, total = [], 0
    for item, size in sized:
        group.append(item)
        total += size
        if total >= _BATCH_SIZE:
            yield group
            group, total = [], 0
    if group:
        yield group
