"""Trees as stacks of overlay layers. All of it is a cache that the store can rebuild."""

import itertools
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from forkback.sandbox.linux.files import stamps
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.snapshot import files
from forkback.snapshot.checkout import Linker
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, WHITEOUT, Entry, join, node_of
from forkback.store.objects import DamagedError

XATTR_PREFIX = "trusted.overlay." if IS_ROOT else "user.overlay."
WORKSPACE = ""
"""The workspace's name among the mount points. No host directory lies beneath it."""

_BYTES_PER_WEIGHT = 64 * 1024
# A branch merges layers sooner than a fork must, so that a fork seldom waits for a merge.
_DEPTH_FOR_BRANCHES, _DEPTH_FOR_FORKS = 12, 24
_FEWEST_TO_MERGE = 6
_FILES_PER_READ = 128
_JOURNAL = "layers/journal"


def weigh(size: int) -> int:
    """Roughly what an entry costs to read or write, in small files."""
    return 1 + size // _BYTES_PER_WEIGHT


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """With the layers below it, shows the directory `node` of a mount point."""

    number: int
    mount_point: str
    node: bytes
    below: "Layer | None"
    weight: int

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
        self._all: dict[int, Layer] = {}
        self._by_node: dict[tuple[str, bytes], Layer] = {}
        self._latest: dict[str, Layer] = {}
        os.makedirs("layers/empty", exist_ok=True)
        self._load()
        self._numbers = itertools.count(max(self._all, default=0) + 1)

    def find(self, mount_point: str, node: bytes) -> Layer | None:
        return self._by_node.get((mount_point, node))

    def nearest(self, mount_point: str, nodes: Iterable[bytes]) -> bytes | None:
        """The first node that has a stack, or needs none."""
        return next((each for each in nodes if each == EMPTY or self.find(mount_point, each)), None)

    def provide(self, mount_point: str, node: bytes, earlier: Iterable[bytes]) -> Layer | None:
        """The top of a stack that shows a node, built on the first earlier one that has a stack."""
        if node == EMPTY or self.find(mount_point, node):
            return self.find(mount_point, node)
        start = self.nearest(mount_point, earlier)
        below = self.find(mount_point, start) if start else self._latest.get(mount_point)
        if len(stack_of(below)) >= _DEPTH_FOR_FORKS:
            below = _below_the_light_layers(below)
        return self._write(mount_point, node, below)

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
        """If a node's stack has grown deep, give it a shallower one."""
        top = self.find(mount_point, node)
        if len(stack_of(top)) >= _DEPTH_FOR_BRANCHES:
            self._write(mount_point, node, _below_the_light_layers(top))

    def keep_only(self, tops: Iterable[Layer | None]) -> None:
        kept = {layer.number: layer for top in tops for layer in stack_of(top)}
        with self._lock:
            self._all, self._by_node, self._latest = {}, {}, {}
            for number in sorted(kept):
                self._index(kept[number])
            self._rewrite_journal()

    def _write(self, mount_point: str, node: bytes, below: Layer | None) -> Layer:
        number = next(self._numbers)
        path = f"layers/{number}"
        os.mkdir(path)
        try:
            with files.directory(path) as root:
                host = os.fsencode(mount_point) if mount_point != WORKSPACE else None
                weight = sum(self._fill(root, below.node if below else EMPTY, node, host))
        except BaseException as error:
            files.remove(path)
            # gc may have taken the tree that the layers below show.
            if below and isinstance(error, _UncoversHostError | DamagedError):
                return self._write(mount_point, node, None)
            raise
        layer = Layer(number, mount_point, node, below, weight)
        self._record(layer)
        return layer

    def _fill(
        self,
        parent: int,
        old_id: bytes,
        new_id: bytes,
        host: bytes | None,
        path: bytes = b"",
        linker: Linker | None = None,
    ) -> Iterator[int]:
        """Write the difference of two nodes, and yield the weight of each entry.

        `host` is the host's directory that shows through here, if any does.
        """
        linker = linker or Linker(parent)
        for name, old, new, content in self._changes(old_id, new_id):
            beneath = host and join(host, name)
            uncovers = new is None or (_hides(old) and not _hides(new))
            if uncovers and beneath and os.path.lexists(beneath):
                raise _UncoversHostError
            if new is None or new == WHITEOUT:
                os.mknod(name, stat.S_IFCHR, dir_fd=parent)
            elif new.is_dir:
                os.mkdir(name, dir_fd=parent)
                with files.directory(name, parent) as child:
                    afresh = new.opaque != bool(old and old.opaque)
                    if afresh:
                        os.setxattr(child, XATTR_PREFIX + "opaque", b"y")
                    shown = None if new.opaque else beneath
                    below = EMPTY if afresh else node_of(old)
                    yield from self._fill(
                        child, below, new.content, shown, join(path, name), linker
                    )
                    files.set_attributes(child, new)
            elif not linker.link(parent, name, join(path, name), new):
                if content is None:
                    files.write_entry(self._store.objects, parent, name, new)
                else:
                    with files.created(name, parent, new) as descriptor:
                        files.write_all(descriptor, content)
                if new.hard_link:
                    stamps.put(parent, name, new)
            yield weigh(new.size if new else 0)

    def _changes(
        self, old_id: bytes, new_id: bytes
    ) -> Iterator[tuple[bytes, Entry | None, Entry | None, bytes | None]]:
        """What differs between two nodes, with the content of small files read in batches."""
        changes = iter(self._store.trees.differing(old_id, new_id))
        while batch := list(itertools.islice(changes, _FILES_PER_READ)):
            small = {
                name: new.content
                for name, _, new in batch
                if new and new.is_file and new.size < _BYTES_PER_WEIGHT
            }
            contents = self._store.objects.get_many(small.values()) if small else {}
            for name, old, new in batch:
                yield name, old, new, contents.get(small.get(name, b""))

    def _record(self, layer: Layer) -> None:
        with self._lock:
            with open(_JOURNAL, "ab", buffering=0) as journal:
                journal.write(_journal_line(layer))
            self._index(layer)

    def _index(self, layer: Layer) -> None:
        self._all[layer.number] = layer
        self._by_node[layer.mount_point, layer.node] = self._latest[layer.mount_point] = layer

    def _load(self) -> None:
        with open(_JOURNAL, "a+b") as journal:
            journal.seek(0)
            lines = journal.read().split(b"\n")[:-1]
        for line in lines:
            try:
                number, below, weight, node, mount_point = line.decode().split(" ")
                layer = Layer(
                    int(number),
                    os.fsdecode(bytes.fromhex(mount_point)),
                    bytes.fromhex(node),
                    self._all[int(below)] if int(below) else None,
                    int(weight),
                )
            except (ValueError, KeyError):
                continue  # A full disk tore this line, or that of a layer below.
            self._index(layer)
        self._rewrite_journal()

    def _rewrite_journal(self) -> None:
        """List the layers that are whole, and remove all others."""
        present = set(os.listdir("layers")) - {"empty", "journal"}
        if present != set(map(str, self._all)):
            with open(_JOURNAL, "wb") as journal:
                journal.writelines(map(_journal_line, self._all.values()))
            for name in present - set(map(str, self._all)):
                files.remove(f"layers/{name}")


def _hides(entry: Entry | None) -> bool:
    return entry is not None and (entry.opaque or not entry.is_dir)


def _below_the_light_layers(top: Layer | None) -> Layer | None:
    """Where a merge should start. A heavy layer is rewritten only once as much lies above it."""
    merged = 0
    for count, layer in enumerate(stack_of(top)):
        if count >= _FEWEST_TO_MERGE and layer.weight > merged:
            return layer
        merged += layer.weight
    return None


def _journal_line(layer: Layer) -> bytes:
    below = layer.below.number if layer.below else 0
    fields = (
        layer.number,
        below,
        layer.weight,
        layer.node.hex(),
        os.fsencode(layer.mount_point).hex(),
    )
    return " ".join(map(str, fields)).encode() + b"\n"
