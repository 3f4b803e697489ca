"""Builds cells, keeps a few ready, and clears used ones away."""

import itertools
import os
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from forkback.sandbox.linux import link, rename
from forkback.sandbox.linux.cell import Cell
from forkback.sandbox.linux.layers import Layers
from forkback.sandbox.linux.layout import Layout
from forkback.sandbox.linux.overlays import Overlays
from forkback.sandbox.linux.reactor import Reactor
from forkback.snapshot import files
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry

_SIZE = 2


class Pool:
    """The ready cells show the system tree that was last asked for, as the next fork likely will.

    Whatever builds on layers holds a pin, which keeps `trim` away, as only `gc` calls that.
    """

    def __init__(self, store: Store, workspace: str, init_parent: socket.socket) -> None:
        self.store = store
        self._workspace = workspace
        self._init_parent = init_parent
        self._layers = Layers(store)
        self._reactor = Reactor()
        self._preload = rename.library(store)
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._cells: set[Cell] = set()
        self._ready: list[Cell] = []
        self._wanted: Snapshot | None = None
        self._builder = ThreadPoolExecutor(1)
        self._janitor = ThreadPoolExecutor(1)
        self._layout_for = lru_cache(maxsize=1)(self._make_layout)
        files.remove("cells")
        for directory in ("cells", "stage"):
            os.makedirs(directory, exist_ok=True)
        for earlier_boot in set(os.listdir("..")) - {os.path.basename(os.getcwd())}:
            self._janitor.submit(files.remove, f"../{earlier_boot}")

    def take(self, snapshot: Snapshot) -> Cell:
        """A cell that shows a snapshot's files."""
        layout = self._layout()
        with self._lock:
            self._wanted = snapshot
            fitting = [cell for cell in self._ready if cell.fits(layout, snapshot)]
            stale = [cell for cell in self._ready if cell not in fitting]
            self._ready = fitting[1:]
        for each in stale:
            self.discard(each)
        with self.store.pinned(queue=False):
            cell = fitting[0] if fitting else self._build(layout, snapshot)
            try:
                cell.mount_workspace(self._workspace, snapshot)
            except BaseException:
                self.discard(cell)
                raise
        return cell

    def refill(self) -> None:
        if self._wanted and len(self._ready) < _SIZE:
            self._builder.submit(self._refill)

    def seal(self, cell: Cell) -> None:
        for zone, node in cell.overlays.seal():
            self._janitor.submit(self._shorten, zone, node)

    def discard(self, cell: Cell) -> None:
        self._janitor.submit(self._dispose, cell)

    def trees_in_use(self) -> list[Entry]:
        overlays = [each for cell in list(self._cells) for each in cell.overlays.by_zone.values()]
        return [tree for overlay in overlays for tree in (overlay.mounted, overlay.upper.tree)]

    def trim(self, keep: Iterable[Snapshot]) -> None:
        finder = Overlays(self.store, self._layers, self._layout(), "")
        tops = [layer for snapshot in keep for layer in finder.cached_layers(snapshot)]
        tops += (
            each.lower for cell in list(self._cells) for each in cell.overlays.by_zone.values()
        )
        self._layers.keep_only(tops)

    def close(self) -> None:
        self._wanted = None
        self._builder.shutdown()
        self._janitor.shutdown()
        for cell in self._cells:
            cell.kill(wait=False)
        for cell in self._cells:
            cell.dispose()

    def _refill(self) -> None:
        while (wanted := self._wanted) and len(self._ready) < _SIZE:
            with self.store.pinned(queue=False):
                cell = self._build(self._layout(), wanted)
            cell.shell.ensure_started()
            with self._lock:
                self._ready.append(cell)

    def _build(self, layout: Layout, snapshot: Snapshot) -> Cell:
        directory = f"cells/{next(self._numbers)}"
        init, theirs = link.pair()
        try:
            with theirs:
                link.send(self._init_parent, None, [theirs.fileno()])
            os.mkdir(directory)
            overlays = Overlays(self.store, self._layers, layout, directory)
            overlays.prepare_system(snapshot)
            cell = Cell(init, layout, overlays, self._reactor, self._preload)
        except BaseException:
            init.close()
            files.remove(directory)
            raise
        self._cells.add(cell)
        return cell

    def _shorten(self, zone: str, node: bytes) -> None:
        with self.store.pinned(queue=False):
            self._layers.shorten(zone, node)

    def _dispose(self, cell: Cell) -> None:
        try:
            cell.dispose()
        finally:
            self._cells.discard(cell)

    def _layout(self) -> Layout:
        with open("/proc/self/mountinfo", "rb", buffering=0) as mountinfo:
            return self._layout_for(mountinfo.readall())

    def _make_layout(self, mountinfo: bytes) -> Layout:
        personal = (os.path.expanduser("~"), os.environ.get("TMPDIR", "/tmp"))
        return Layout(os.fsdecode(mountinfo), self._workspace, self.store.stores, personal)
