"""Writes trees out as stacks of overlay layers. They are a cache, which the store can rebuild."""

import itertools
import os
import stat
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from forkback.sandbox.checkout import Linker
from forkback.sandbox.filler import Filler, filling
from forkback.sandbox.linux.files import stamps
from forkback.sandbox.linux.files.usage import Usage, is_large, measure, weigh
from forkback.sandbox.linux.kernel import OVERLAY_OPAQUE
from forkback.snapshot import files
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, WHITEOUT, Entry, Listing, join, node_of
from forkback.store.objects import DamagedError

WORKSPACE = ""
"""The workspace's name among the mount points. No host directory lies beneath it."""
IMAGE_ROOT = "image"
"""The name of the root's layers over an image. They assume that it has something at every path, so
they record every deletion, and fit any image."""

# A branch merges layers sooner than a fork must, so that a fork seldom waits for a merge.
_DEPTH_FOR_BRANCHES, _DEPTH_FOR_FORKS = 12, 24
_FEWEST_TO_MERGE = 6
_PATIENCE_SECONDS = 5.0
_JOURNAL = "layers/journal"
_decode_line = msgspec.json.Decoder(
    tuple[int, int, bytes, bytes, int, frozenset[bytes], Usage | None]
).decode


@dataclass(slots=True, eq=False)
class Layer:
    """A directory that, stacked on those below it, shows the tree `node` at a mount point."""

    number: int
    mount_point: str
    node: bytes
    below: "Layer | None"
    weight: int
    holes: frozenset[bytes] = frozenset()
    """The files that it shows empty, to save room. It is mounted only below one that fills them."""
    usage: Usage | None = None

    @property
    def path(self) -> str:
        return f"layers/{self.number}"


def stack_of(top: Layer | None) -> list[Layer]:
    layers = []
    while top:
        layers.append(top)
        top = top.below
    return layers


class _UncoversHostError(Exception):
    """A layer can hide what lies below it, but cannot bring back what a lower one hid."""


class Layers:
    """Paths are relative to the cache directory, which is the daemon's working directory."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._users_changed = threading.Condition()
        self._users = 0
        self._new: list[Layer] = []
        self._all: dict[int, Layer] = {}
        self._by_node: dict[tuple[str, bytes], Layer] = {}
        self._latest: dict[str, Layer] = {}
        os.makedirs("layers/empty", exist_ok=True)
        self._load()
        self._numbers = itertools.count(max(self._all, default=0) + 1)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Delay eviction. Hold this from finding a layer until the pool lists its container."""
        with self._users_changed:
            self._users += 1
        try:
            yield
        finally:
            with self._users_changed:
                self._users -= 1
                self._users_changed.notify_all()

    @contextmanager
    def unused(self) -> Iterator[None]:
        """Wait until no thread is in an `in_use` block, and let none enter one."""
        with self._users_changed:
            if not self._users_changed.wait_for(lambda: not self._users, _PATIENCE_SECONDS):
                raise TimeoutError("The layers are in constant use.")
            yield

    def all(self) -> list[Layer]:
        return list(self._all.values())

    def take_new(self) -> list[Layer]:
        """The layers that were made since the last call."""
        with self._lock:
            new, self._new = self._new, []
        return new

    def find(self, mount_point: str, node: bytes) -> Layer | None:
        return self._by_node.get((mount_point, node))

    def base(
        self, mount_point: str, nodes: Iterable[bytes], or_newest: bool = True
    ) -> Layer | None:
        """The stack to build on: that of the first node that has one, or else the newest."""
        for node in nodes:
            if node == EMPTY or self.find(mount_point, node):
                return self.find(mount_point, node)
        return self._latest.get(mount_point) if or_newest else None

    def provide(self, mount_point: str, node: bytes, earlier: Iterable[bytes]) -> Layer | None:
        """The top of a stack that shows a node, built on the first earlier one that has a stack."""
        found = self.find(mount_point, node)
        if node == EMPTY or (found and not found.holes):
            return found
        return self._write(mount_point, node, _shallow(found or self.base(mount_point, earlier)))

    def prepare(self, mount_point: str, node: bytes, earlier: Iterable[bytes]) -> None:
        """Do most of `provide` ahead of a fork that may never come.

        A large file that has just been rewritten, as a database is, will be rewritten again before
        long. So it is left as a hole instead of being copied at every step.
        """
        if node == EMPTY or self.find(mount_point, node):
            return
        holes: set[bytes] = set()
        if below := self.base(mount_point, earlier):
            with suppress(DamagedError):  # `gc` may have taken the tree that it shows.
                holes = {*below.holes, *self._rewritten(below.node, node, b"")}
        self._write(mount_point, node, _shallow(below), holes)

    def adopt(
        self, mount_point: str, node: bytes, upper: str, below: Layer | None, weight: int
    ) -> None:
        """Turn an upper directory, to which nothing will write again, into a layer."""
        if len(stack_of(below)) >= _DEPTH_FOR_FORKS:
            return
        layer = Layer(next(self._numbers), mount_point, node, below, weight)
        os.mkdir(layer.path)
        # Until its overlay is gone the kernel holds the upper directory, but not its contents.
        with files.directory(upper) as source, files.directory(layer.path) as target:
            for name in os.listdir(source):
                os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
        self._record(layer)

    def shorten(self, mount_point: str, node: bytes) -> None:
        """If a node's stack has grown deep, merge layers beneath its top one.

        The top one stays, so that what has been stacked on it meanwhile gains too.
        """
        top = self.find(mount_point, node)
        if top and top.below and len(stack_of(top)) >= _DEPTH_FOR_BRANCHES:
            usage = top.usage or measure(top.path)
            holes = top.below.holes.union(() if usage.has_redirect else usage.large)
            base = _below_the_light_layers(top.below)
            top.below = self._write(mount_point, top.below.node, base, holes)
            self.save()

    def keep_only(self, kept: Collection[Layer]) -> list[Layer]:
        """Forget all other layers, and return them so that the caller can remove their files."""
        with self._lock:
            everything = self.all()
            self._all, self._by_node, self._latest = {}, {}, {}
            for layer in everything:
                if layer in kept:
                    self._index(layer)
        self.save()
        return [layer for layer in everything if layer not in kept]

    def save(self) -> None:
        """Rewrite the journal in place, as that works on a full disk. A crash costs only layers."""
        with self._lock, open(_JOURNAL, "wb") as journal:
            journal.writelines(map(_journal_line, self._all.values()))

    def _rewritten(self, old_id: bytes, new_id: bytes, path: bytes) -> Iterator[bytes]:
        for name, old, new in self._store.trees.differing(old_id, new_id):
            if old and new and old.is_dir and new.is_dir:
                yield from self._rewritten(old.content, new.content, join(path, name))
            elif old and new and is_large(new) and not new.hard_link:
                yield join(path, name)

    def _write(
        self, mount_point: str, node: bytes, below: Layer | None, holes: Collection[bytes] = ()
    ) -> Layer:
        number = next(self._numbers)
        path = f"layers/{number}"
        os.mkdir(path)
        try:
            old, _ = self._with_holes(below.node, below.holes) if below else (EMPTY, None)
            new, made = self._with_holes(node, holes)
            with files.directory(path) as root, filling(self._store) as filler:
                host = os.fsencode(mount_point) if mount_point != WORKSPACE else None
                weight = _Writer(self._store, filler, Linker(root)).directory(root, old, new, host)
        except BaseException as error:
            files.remove(path)
            # `gc` may have taken the tree that the layers below show.
            if below and isinstance(error, _UncoversHostError | DamagedError):
                return self._write(mount_point, node, None, holes)
            raise
        layer = Layer(number, mount_point, node, below, weight, made)
        self._record(layer)
        return layer

    def _with_holes(self, node: bytes, paths: Collection[bytes]) -> tuple[bytes, frozenset[bytes]]:
        """A node with the files at those paths made empty, and the paths that did have one."""
        tree = Entry(stat.S_IFDIR, node)
        entries = {path: self._store.trees.find(tree, path) for path in paths}
        holes = frozenset(path for path, entry in entries.items() if entry and entry.is_file)
        if holes:
            with self._store.edit() as editor:
                # It differs from every real file, as none has this time.
                hole = Entry(stat.S_IFREG, editor.batch.put(b""), mtime=-1)
                tree = editor.edit_paths(tree, dict.fromkeys(holes, hole))
        return tree.content, holes

    def _record(self, layer: Layer) -> None:
        with self._lock:
            with open(_JOURNAL, "ab", buffering=0) as journal:
                journal.write(_journal_line(layer))
            self._new.append(layer)
            self._index(layer)

    def _index(self, layer: Layer) -> None:
        self._all[layer.number] = self._latest[layer.mount_point] = layer
        other = self.find(layer.mount_point, layer.node)
        if not other or len(layer.holes) <= len(other.holes):
            self._by_node[layer.mount_point, layer.node] = layer

    def _load(self) -> None:
        """Take the layers whose whole stack is in the journal, and remove all others."""
        layers: dict[int, tuple[Layer, int]] = {}
        with open(_JOURNAL, "a+b") as journal:
            journal.seek(0)
            lines = journal.readlines()
        for line in lines:
            with suppress(msgspec.DecodeError):  # A full disk may have torn it.
                number, below, mount_point, node, weight, holes, usage = _decode_line(line)
                layer = Layer(number, os.fsdecode(mount_point), node, None, weight, holes, usage)
                layers[number] = layer, below
        for layer, below in layers.values():
            layer.below = layers[below][0] if below in layers else None
        for layer, _ in layers.values():
            if layers[stack_of(layer)[-1].number][1] == 0:
                self._index(layer)
        if len(self._all) != len(lines):
            self.save()
        for name in set(os.listdir("layers")) - {"empty", "journal", *map(str, self._all)}:
            files.remove(f"layers/{name}")


@dataclass
class _Writer:
    """Writes the difference of two trees as one layer."""

    store: Store
    filler: Filler
    linker: Linker

    def directory(
        self,
        parent: int,
        old_id: bytes,
        new_id: bytes,
        host: bytes | None,
        path: bytes = b"",
        own: Entry | None = None,
    ) -> int:
        """Write the difference of two nodes, and return its weight.

        `host` is the host's directory that shows through `parent`, if one does. `own` has the
        attributes that `parent` gets once it is filled.
        """
        is_over_image = bool(host and not os.path.isabs(host))
        entries: Listing = {}
        weight = 0
        for name, old, new in self.store.trees.differing(old_id, new_id):
            weight += weigh(new.size if new else 0)
            beneath = host and join(host, name)
            uncovers = new is None or (_hides(old) and not _hides(new))
            if uncovers and beneath and (is_over_image or os.path.lexists(beneath)):
                raise _UncoversHostError
            if new is None or new == WHITEOUT:
                os.mknod(name, stat.S_IFCHR, dir_fd=parent)
            elif new.is_dir:
                os.mkdir(name, dir_fd=parent)
                with files.directory(name, parent) as child:
                    afresh = new.opaque != bool(old and old.opaque)
                    if afresh:
                        os.setxattr(child, OVERLAY_OPAQUE, b"y")
                    shown = None if new.opaque else beneath
                    below = EMPTY if afresh else node_of(old)
                    weight += self.directory(
                        child, below, new.content, shown, join(path, name), new
                    )
            elif not new.hard_link:
                entries[name] = new
            elif not self.linker.link(parent, name, join(path, name), new):
                files.write_entry(self.store.objects, parent, name, new)
                stamps.put(parent, name, new)
        self.filler.fill(parent, entries, partial(_give_attributes, own))
        return weight


def _give_attributes(entry: Entry | None, directory: int) -> None:
    if entry:
        files.set_attributes(directory, entry)


def _shallow(top: Layer | None) -> Layer | None:
    """What to build on instead of a stack that has no room for another layer."""
    return _below_the_light_layers(top) if len(stack_of(top)) >= _DEPTH_FOR_FORKS else top


def _hides(entry: Entry | None) -> bool:
    return entry is not None and (entry.opaque or not entry.is_dir)


def _below_the_light_layers(top: Layer | None) -> Layer | None:
    """The layer to merge onto. One is rewritten only once an equal weight lies above it."""
    merged = 0
    for count, layer in enumerate(stack_of(top)):
        if count >= _FEWEST_TO_MERGE and layer.weight > merged:
            return layer
        merged += layer.weight
    return None


def _journal_line(layer: Layer) -> bytes:
    below = layer.below.number if layer.below else 0
    place = (layer.number, below, os.fsencode(layer.mount_point), layer.node)
    return msgspec.json.encode((*place, layer.weight, layer.holes, layer.usage)) + b"\n"
