"""Directories as a Merkle tree, so that editing or comparing two costs only what differs.

Names and paths are bytes, as they are to the kernel. A wide directory is split into buckets by the
hash of each name, which keeps one change to it cheap too.
"""

import stat
from collections.abc import Iterator, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from forkback.store.objects import Batch, Objects

_LEAF_SIZE = 64
BUCKETS = 16
_CACHE_SIZE = 8192
_FORMAT_1_FIELDS = 7

_Value = TypeVar("_Value")

Xattrs = tuple[tuple[bytes, bytes], ...]
"""Extended attributes, as names and values, sorted by name."""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A file, directory, link or special file."""

    mode: int
    """Type and permission bits, as in `st_mode`."""
    content: bytes = b""
    """A file's content id, a directory's node id or a link's target."""
    size: int = 0
    mtime: int = 0
    """In nanoseconds."""
    uid: int = 0
    gid: int = 0
    opaque: bool = False
    """Outside the workspace: this directory hides the host's, instead of adding to it."""
    xattrs: Xattrs = ()
    hard_link: bytes = b""
    """For one of several names of a file, the tag of their group. See `hardlinks`."""
    has_hard_links: bool = False
    """For a directory, whether any entry below it has a `hard_link`. Not kept for a root."""

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


class Change(NamedTuple):
    path: bytes
    old: Entry | None
    new: Entry | None


Listing = dict[bytes, Entry]
Node = Listing | tuple[bytes, ...]
"""Entries by name, or one node id for each bucket."""

decode = msgspec.msgpack.Decoder(Node).decode
_encoder = msgspec.msgpack.Encoder()

EMPTY = sha256(_encoder.encode({})).digest()
EMPTY_DIRECTORY = Entry(stat.S_IFDIR | 0o755, EMPTY)
WHITEOUT = Entry(0)
"""Outside the workspace: the host has something here, and the branch deleted it."""


def stored_form(entry: Entry) -> Any:
    """What to encode for an entry. One that format 1 could hold keeps its bytes, and so its id."""
    if entry.xattrs or entry.hard_link or entry.has_hard_links:
        return entry
    return astuple(entry)[:_FORMAT_1_FIELDS]


def encode(node: Node) -> bytes:
    if isinstance(node, tuple):
        return _encoder.encode(node)
    return _encoder.encode({name: stored_form(entry) for name, entry in node.items()})


def join(directory: bytes, name: bytes) -> bytes:
    return directory + b"/" + name if directory else name


def node_of(entry: Entry | None) -> bytes:
    """The id of the node that lists an entry's children, which is `EMPTY` for a file or None."""
    return entry.content if entry and stat.S_ISDIR(entry.mode) else EMPTY


@lru_cache(maxsize=_CACHE_SIZE)
def bucket_of(name: bytes, depth: int) -> int:
    return sha256(name).digest()[depth] % BUCKETS


class Trees:
    """Reads trees. Paths are relative, with no leading slash; `b""` is the root itself."""

    def __init__(self, source: Objects | Batch, cache: dict[bytes, Node] | None = None) -> None:
        self._source = source
        self._cache = {} if cache is None else cache

    def editor(self, batch: Batch) -> "TreeEditor":
        return TreeEditor(batch, self._cache)

    def node(self, node_id: bytes) -> Node:
        node = self._cache.get(node_id)
        if node is None:
            if node_id == EMPTY:
                return {}
            node = decode(self._source.get(node_id))
            self._remember(node_id, node)
        return node

    def listing(self, node_id: bytes) -> Mapping[bytes, Entry]:
        node = self.node(node_id)
        if isinstance(node, dict):
            return node
        return {name: entry for bucket in node for name, entry in self.listing(bucket).items()}

    def child(self, directory: Entry | None, name: bytes) -> Entry | None:
        node, depth = self.node(node_of(directory)), 0
        while not isinstance(node, dict):
            node, depth = self.node(node[bucket_of(name, depth)]), depth + 1
        return node.get(name)

    def find(self, root: Entry | None, path: bytes) -> Entry | None:
        for name in path.split(b"/") if path else ():
            root = self.child(root, name)
        return root

    def differing(self, old_id: bytes, new_id: bytes) -> Iterator[Change]:
        """The children that differ between two nodes, by name and in no order."""
        if old_id == new_id:
            return
        old_node, new_node = self.node(old_id), self.node(new_id)
        if isinstance(old_node, tuple) and isinstance(new_node, tuple):
            for buckets in zip(old_node, new_node, strict=True):
                yield from self.differing(*buckets)
            return
        old, new = self.listing(old_id), self.listing(new_id)
        for name, entry in new.items():
            if old.get(name) != entry:
                yield Change(name, old.get(name), entry)
        for name in old.keys() - new.keys():
            yield Change(name, old[name], None)

    def changes(self, old: Entry | None, new: Entry | None, path: bytes = b"") -> Iterator[Change]:
        """Every entry below two roots that differs at all, sorted, parents first."""
        pending = [Change(path, old, new)]
        while pending:
            change = pending.pop()
            if change.path != path:
                yield change
            if (old_id := node_of(change.old)) != (new_id := node_of(change.new)):
                below = sorted(self.differing(old_id, new_id), reverse=True)
                pending += (Change(join(change.path, name), was, now) for name, was, now in below)

    def _remember(self, node_id: bytes, node: Node) -> None:
        if len(self._cache) >= _CACHE_SIZE:
            self._cache.clear()
        self._cache[node_id] = node


class TreeEditor(Trees):
    """Makes new trees from old ones, in a batch of objects."""

    def __init__(self, batch: Batch, cache: dict[bytes, Node]) -> None:
        super().__init__(batch, cache)
        self.batch = batch

    def edit(self, node_id: bytes, changes: Mapping[bytes, Entry | None], depth: int = 0) -> bytes:
        """The id of a node with these children changed. A child whose entry is None is removed."""
        if not changes:
            return node_id
        node = self.node(node_id)
        if isinstance(node, dict):
            flagged = {name: self._flagged(new, node.get(name)) for name, new in changes.items()}
            if all(node.get(name) == entry for name, entry in flagged.items()):
                return node_id
            merged = {**node, **flagged}
            return self._build({name: entry for name, entry in merged.items() if entry}, depth)
        buckets = tuple(
            self.edit(bucket, share, depth + 1)
            for bucket, share in zip(node, _deal(changes, depth), strict=True)
        )
        if buckets == node:
            return node_id
        if None in changes.values() and (few := self._gather_if_few(buckets)) is not None:
            return self._build(few, depth)
        return self._store(buckets)

    def build(self, listing: Mapping[bytes, Entry]) -> bytes:
        """The id of the node with exactly these children."""
        return self.edit(EMPTY, listing)

    def edit_paths(self, root: Entry, changes: Mapping[bytes, Entry | None]) -> Entry:
        """A root with whole entries set or removed by path. Missing parents are made."""
        direct: dict[bytes, Entry | None] = {}
        deeper: dict[bytes, dict[bytes, Entry | None]] = {}
        for path, entry in changes.items():
            name, _, rest = path.partition(b"/")
            if rest:
                deeper.setdefault(name, {})[rest] = entry
            else:
                direct[name] = entry
        for name, below in deeper.items():
            parent = direct[name] if name in direct else self.child(root, name)
            if parent and parent.is_dir:
                direct[name] = self.edit_paths(parent, below)
            elif any(below.values()):
                made = replace(EMPTY_DIRECTORY, mtime=root.mtime, uid=root.uid, gid=root.gid)
                direct[name] = self.edit_paths(made, below)
        return replace(root, content=self.edit(root.content, direct))

    def _build(self, listing: Mapping[bytes, Entry], depth: int) -> bytes:
        if len(listing) <= _LEAF_SIZE:
            return self._store(dict(sorted(listing.items()))) if listing else EMPTY
        return self._store(tuple(self._build(share, depth + 1) for share in _deal(listing, depth)))

    def _flagged(self, entry: Entry | None, old: Entry | None) -> Entry | None:
        """Set a directory's `has_hard_links`, so that no caller has to keep it true."""
        if not (entry and stat.S_ISDIR(entry.mode)):
            return entry
        if old and old.has_hard_links:
            has_links = old.content == entry.content or self._has_links(entry.content, EMPTY)
        else:
            has_links = self._has_links(entry.content, node_of(old))
        if has_links == entry.has_hard_links:
            return entry
        return replace(entry, has_hard_links=has_links)

    def _has_links(self, node_id: bytes, without_links: bytes) -> bool:
        """The buckets that a node shares with one that has no hard links need not be read."""
        if node_id == without_links:
            return False
        node = self.node(node_id)
        if isinstance(node, dict):
            return any(entry.hard_link or entry.has_hard_links for entry in node.values())
        known = self.node(without_links)
        buckets = known if isinstance(known, tuple) else [EMPTY] * BUCKETS
        return any(map(self._has_links, node, buckets))

    def _gather_if_few(self, buckets: tuple[bytes, ...]) -> Listing | None:
        """Equal directories must have equal ids, so one that shrinks goes back to one node."""
        gathered: Listing = {}
        for bucket in buckets:
            node = self.node(bucket)
            if not isinstance(node, dict) or len(gathered) + len(node) > _LEAF_SIZE:
                return None
            gathered |= node
        return gathered

    def _store(self, node: Node) -> bytes:
        node_id = self.batch.put(encode(node), inline=True)
        self._remember(node_id, node)
        return node_id


def _deal(items: Mapping[bytes, _Value], depth: int) -> list[dict[bytes, _Value]]:
    shares: list[dict[bytes, _Value]] = [{} for _ in range(BUCKETS)]
    for name, value in items.items():
        shares[bucket_of(name, depth)][name] = value
    return shares
