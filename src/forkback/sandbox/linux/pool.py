"""Keeps a few containers ready, hands them out, and clears used ones away."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import NamedTuple

from forkback.errors import ForkbackError
from forkback.sandbox.linux.checkpoints.cache import CHECKPOINTS
from forkback.sandbox.linux.checkpoints.criu import Criu
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.factory import Factory
from forkback.sandbox.linux.files.eviction import Evictor
from forkback.sandbox.linux.files.layers import WORKSPACE, Layer, Layers
from forkback.sandbox.linux.files.overlays import Overlay, Overlays
from forkback.sandbox.linux.images import owned
from forkback.sandbox.linux.images.layout import ImageLayout
from forkback.sandbox.linux.janitor import Janitor
from forkback.sandbox.linux.mounts.layout import Layout
from forkback.sandbox.linux.mounts.rootfs import tidy_work_directory
from forkback.snapshot import files, owners
from forkback.snapshot.checkpoints import NoCheckpointError
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, Entry

_FEWEST, _MOST = 2, 64
"""How many containers are built ahead, and how many are kept from a burst of forks for the next."""
_SURPLUS_SECONDS, _EXPECTED_SECONDS = 10.0, 1.0
_HEAVY, _LONGEST_WAIT_SECONDS = 48, 2.0


class _Expected(NamedTuple):
    """A container whose workspace was mounted for a fork, ahead of its first command."""

    container: Container
    snapshot: Snapshot
    since: float


class Pool:
    """Ready containers show the system tree last asked for, as the next fork likely needs it."""

    def __init__(self, store: Store, workspace: str, init_parent: socket.socket) -> None:
        self.store = store
        self._layers = Layers(store)
        self._factory = Factory(store, workspace, init_parent, self._layers)
        self._evictor = Evictor(self._layers, store.trees, self._overlays)
        self._lock = threading.Lock()
        self._containers: set[Container] = set()
        self._ready: dict[Container, float] = {}
        """The unused containers, oldest first, each with the time at which it became ready."""
        self._wanted: Snapshot | None = None
        self._expected: _Expected | None = None
        self._expecting = threading.Lock()
        self._waking: Future[bool] | None = None
        self._untidy: list[str] = []
        self._builder = ThreadPoolExecutor(1)
        self.janitor = Janitor()
        self.host = self._factory.host
        self.criu: Criu | None = None
        """The CRIU of the latest restore, which ready containers load ahead of the next one."""
        for earlier_boot in set(os.listdir("..")) - {os.path.basename(os.getcwd())}:
            self.janitor.later(files.remove, f"../{earlier_boot}")

    def take(self, snapshot: Snapshot) -> Container:
        """A container that shows a snapshot's files."""
        layout = self._factory.layout_for(snapshot)
        waking, self._waking = self._waking, None
        if waking and self._wanted and self._wanted.system == snapshot.system:
            wait([waking])
        self._wanted = snapshot
        if expected := self._take_expected():
            if expected.snapshot == snapshot and expected.container.fits(layout, snapshot):
                return expected.container
            self.give_back(expected.container)
        with self._building():
            container = self._take_ready(layout, snapshot) or self._build(layout, snapshot)
            self._mount(container, snapshot)
        return container

    def expect(self, snapshot: Snapshot) -> None:
        """Mount a snapshot for a `take` that may never come, if a ready container suits it.

        Its caller's next request waits behind this, so it does nothing slow and never waits for
        `gc`. Rules for paths are not applied ahead, as they bind only the files that exist by then.
        """
        if self._expected or not (self._ready and self._is_quick_to_mount(snapshot)):
            return
        layout = self._factory.layout_for(snapshot)
        if layout.confinement(snapshot.permissions).binds:
            return
        with self._expecting, self.store.pinned(queue=False, wait=False), self._layers.in_use():
            if not self._expected and (
                ready := self._take_ready(layout, snapshot, discarding=False)
            ):
                self._mount(ready, snapshot)
                self._expected = _Expected(ready, snapshot, time.monotonic())

    def is_current(self, container: Container, snapshot: Snapshot) -> bool:
        """Whether `take` would still lay out a container for that snapshot as this one is."""
        return container.fits(self._factory.layout_for(snapshot), snapshot)

    def refill(self) -> None:
        self._tidy_mounts()
        if self._wanted and len(self._ready) < _FEWEST:
            self._builder.submit(self._refill)

    def empty(self) -> None:
        self._drop_expected()
        with self._lock:
            while self._ready:
                self.discard(self._ready.popitem()[0])

    def wake(self) -> None:
        """Begin on a container after `empty`. The next `take` waits for it, if it may fit."""
        with suppress(RuntimeError):
            self._waking = self._builder.submit(self._add_one, 1)

    def shrink(self) -> None:
        is_stale = (held := self._expected) and time.monotonic() - held.since > _EXPECTED_SECONDS
        if is_stale and (expected := self._take_expected()):
            self.give_back(expected.container)
        with self._lock:
            for container, since in list(self._ready.items())[:-_FEWEST]:
                if time.monotonic() - since > _SURPLUS_SECONDS:
                    del self._ready[container]
                    self.discard(container)

    def seal(self, container: Container) -> None:
        """Turn a container's upper directories into layers, which later forks can share."""
        if container.overlays.weight >= _HEAVY:
            # Wait for the queued evictions, or large layers would pile up faster than they go.
            self.janitor.catch_up(_LONGEST_WAIT_SECONDS)
        with self._layers.in_use():
            for mount_point, node in container.overlays.seal():
                self.janitor.later(self._shorten, mount_point, node)

    def discard(self, container: Container) -> None:
        self.janitor.clean_up_later(self._dispose, container)

    def replace(self, container: Container) -> None:
        """Discard a container that cannot be used again, and build one for the next burst."""
        self.discard(container)
        self.janitor.later(self._builder.submit, self._add_one, _MOST)

    def give_back(self, container: Container) -> None:
        """Offer a container whose changes are all captured for reuse, which is far cheaper."""
        self._tidy_mounts()  # That must not happen during the container's next mount.
        self.janitor.clean_up_later(self._reuse, container)

    def trees_in_use(self) -> list[Entry]:
        self._clear_away()
        return [
            tree for overlay in self._overlays() for tree in (overlay.mounted, overlay.upper.tree)
        ]

    def trim(self, keep: Iterable[bytes]) -> None:
        self._clear_away()
        self._evictor.evict(lambda: self._layers_of(keep), all_spare=True)
        if owners.are_real():
            with self._layers.unused():
                owned.retain([each.image for each in list(self._containers) if each.image])

    def tidy(self, heads: Callable[[], Iterable[bytes]]) -> None:
        """If it is time, evict in the background what those snapshots do not need."""
        new, is_time = self._layers.take_new(), self._evictor.take_turn()
        if new or is_time:
            # The janitor works in order, so the containers that made those layers are gone by then.
            self.janitor.later(self._tidy, heads, new, is_time)

    def close(self) -> None:
        self._wanted = None
        self._builder.shutdown()
        self.janitor.close()
        for container in self._containers:
            container.kill(wait=False)
        for container in self._containers:
            container.dispose()

    @contextmanager
    def _building(self) -> Iterator[None]:
        """Stop `gc` from freeing the trees, and eviction the layers, that are being mounted."""
        with self.store.pinned(queue=False), self._layers.in_use():
            yield

    def _tidy(self, heads: Callable[[], Iterable[bytes]], new: list[Layer], is_time: bool) -> None:
        with self.store.pinned(queue=False):
            if self._evictor.has_grown(new) or is_time:
                self._evictor.evict(lambda: self._layers_of(heads()))

    def _layers_of(self, snapshots: Iterable[bytes]) -> Iterator[Layer | None]:
        for snapshot_id in snapshots:
            with suppress(ForkbackError):  # One damaged branch must not stop eviction for all.
                snapshot = self.store.snapshot(snapshot_id)
                finder = Overlays(self.store, self._layers, self._factory.layout_for(snapshot), "")
                yield from finder.cached_layers(snapshot)

    def _overlays(self) -> list[Overlay]:
        return [
            overlay
            for container in list(self._containers)
            for overlay in list(container.overlays.by_mount_point.values())
        ]

    def _is_quick_to_mount(self, snapshot: Snapshot) -> bool:
        """Whether its workspace has a layer, or differs little from one that is mounted."""
        node = snapshot.workspace.content
        if layer := self._layers.find(WORKSPACE, node):
            return not layer.holes
        return node == EMPTY or any(
            overlay.upper.tree.content == node and overlay.upper.weight < _HEAVY
            for overlay in self._overlays()
        )

    def _mount(self, container: Container, snapshot: Snapshot) -> None:
        try:
            container.mount_workspace(snapshot)
        except BaseException:
            self.discard(container)
            raise
        with self._lock:
            self._untidy.append(container.overlays.by_mount_point[WORKSPACE].upper.path)

    def _tidy_mounts(self) -> None:
        """It is put off until a step is over, so as not to slow the first command."""
        with self._lock:
            while self._untidy:
                self.janitor.clean_up_later(tidy_work_directory, self._untidy.pop())

    def _clear_away(self) -> None:
        """Unmount every workspace that no branch uses, so that `gc` keeps nothing for one."""
        self._drop_expected()
        self.janitor.clean_up_now()

    def _drop_expected(self) -> None:
        if expected := self._take_expected():
            self.discard(expected.container)

    def _take_expected(self) -> _Expected | None:
        with self._lock:
            expected, self._expected = self._expected, None
        return expected

    def _take_ready(
        self, layout: Layout | ImageLayout, snapshot: Snapshot, *, discarding: bool = True
    ) -> Container | None:
        with self._lock:
            for container in list(self._ready):
                if container.fits(layout, snapshot):
                    del self._ready[container]
                    return container
                if discarding:
                    del self._ready[container]
                    self.discard(container)
        return None

    def _add_ready(self, container: Container) -> None:
        with self._lock:
            self._ready[container] = time.monotonic()

    def _refill(self) -> None:
        self._factory.compile_helpers()
        while self._add_one(_FEWEST):
            pass

    def _add_one(self, limit: int) -> bool:
        """Build a ready container, unless there are that many. Return whether one was built."""
        if not (wanted := self._wanted) or len(self._ready) >= limit:
            return False
        with self._building():
            container = self._build(self._factory.layout_for(wanted), wanted)
        with suppress(NoCheckpointError, OSError):
            if wanted.checkpoint and self.criu:
                self.criu.stand_by(container, CHECKPOINTS)
            else:
                container.shell.stand_by()
        self._add_ready(container)
        return True

    def _build(self, layout: Layout | ImageLayout, snapshot: Snapshot) -> Container:
        container = self._factory.build(layout, snapshot)
        self._containers.add(container)
        return container

    def _shorten(self, mount_point: str, node: bytes) -> None:
        with self._building():
            self._layers.shorten(mount_point, node)

    def _reuse(self, container: Container) -> None:
        with suppress(ForkbackError, OSError):
            wanted = self._wanted
            is_wanted = wanted and container.fits(self._factory.layout_for(wanted), wanted)
            if is_wanted and len(self._ready) < _MOST and container.vacate():
                self._add_ready(container)
                return
        self._dispose(container)

    def _dispose(self, container: Container) -> None:
        try:
            container.dispose()
        finally:
            self._containers.discard(container)
