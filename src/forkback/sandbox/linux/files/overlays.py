"""The overlays of one sandbox: from a snapshot's trees to mounts, and back."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.sandbox.daemon.writers import Writers
from forkback.sandbox.linux.files import links
from forkback.sandbox.linux.files.layers import IMAGE_ROOT, WORKSPACE, Layer, Layers, stack_of
from forkback.sandbox.linux.files.upper import Upper
from forkback.sandbox.linux.images.layout import ImageLayout
from forkback.sandbox.linux.mounts.layout import Layout
from forkback.sandbox.pathnames import within
from forkback.snapshot import files, refusals
from forkback.snapshot.scan import describe_skipped
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.system import as_on_host, plant
from forkback.snapshot.tree import EMPTY, Entry, TreeEditor, node_of

_FURTHEST_ANCESTOR = 256


class Overlay:
    """One mount point, or the workspace, as it is mounted."""

    def __init__(self, mount_point: str, path: str, upper: Upper, lower: Layer | None) -> None:
        self.mount_point = mount_point
        self.path = path
        self.upper = upper
        self.lower = lower
        self.stack = stack_of(lower)
        """The layers as they were mounted, which `Layers.shorten` does not change."""
        self.mounted = upper.tree
        self.cached_weight, self.cached_node = 0, upper.tree.content
        """The upper directory's weight and node when a layer last caught up with it."""

    @property
    def layer_paths(self) -> list[str]:
        return [layer.path for layer in self.stack]


class Overlays:
    def __init__(
        self, store: Store, layers: Layers, layout: Layout | ImageLayout, directory: str
    ) -> None:
        self._store = store
        self._layers = layers
        self.directory = directory
        self._mount_points = list(layout.mount_points)
        self._is_over_image = isinstance(layout, ImageLayout)
        self.root = ""
        """A path that leads to the sandbox's root directory, once it has one."""
        self.by_mount_point: dict[str, Overlay] = {}
        self.system: Entry | None = None
        self._mounted_system: Entry | None = None
        self.refused: set[str] = set()
        """What files could not be given when they were written for this sandbox."""

    def prepare_system(self, snapshot: Snapshot) -> None:
        self.system = self._mounted_system = snapshot.system
        for mount_point in self._mount_points:
            tree = self._share(snapshot.system, mount_point) or as_on_host(mount_point)
            earlier = self._nodes(mount_point, self._ancestors(snapshot))
            self._prepare(mount_point, mount_point, tree, earlier)
        self.make_upper(WORKSPACE)

    def remove_workspace(self) -> None:
        upper = self.by_mount_point.pop(WORKSPACE).upper
        upper.close()
        files.remove(upper.path)
        files.remove(f"{upper.path}.work")
        self.make_upper(WORKSPACE)

    @property
    def system_is_unchanged(self) -> bool:
        return self.system == self._mounted_system

    def prepare_workspace(self, path: str, snapshot: Snapshot) -> Overlay:
        earlier = self._nodes(WORKSPACE, self._ancestors(snapshot))
        return self._prepare(WORKSPACE, path, snapshot.workspace, earlier)

    def make_upper(self, mount_point: str) -> str:
        name = self._mount_points.index(mount_point) if mount_point else "workspace"
        path = f"{self.directory}/{name}"
        if not os.path.exists(path):
            os.mkdir(path)
            os.mkdir(f"{path}.work")
        return path

    @property
    def weight(self) -> int:
        # The list is a copy, because another thread may remove the workspace meanwhile.
        return sum(overlay.upper.weight for overlay in list(self.by_mount_point.values()))

    def read(self, editor: TreeEditor, writers: Writers) -> tuple[Entry, Entry | None]:
        """The workspace's tree and the system's, as they are now."""
        for overlay in self.by_mount_point.values():
            before = overlay.upper.tree
            after = overlay.upper.read(editor, self.root, overlay.path, writers)
            if after != before and overlay.mount_point != WORKSPACE:
                self.system = self._graft(editor, overlay.mount_point, after)
        return self.by_mount_point[WORKSPACE].upper.tree, self.system

    @contextmanager
    def editing(self) -> Iterator[TreeEditor]:
        """Provide the editor for `read`. If storing its trees fails, the next read starts over."""
        try:
            with self._store.edit() as editor:
                yield editor
        except BaseException:
            self.system = self._mounted_system
            for overlay in self.by_mount_point.values():
                overlay.upper.forget()
            raise

    def cached_layers(self, snapshot: Snapshot) -> Iterator[Layer | None]:
        """For each mount point, the stack that shows a snapshot or that its own would lie on."""
        for mount_point in (WORKSPACE, *self._mount_points):
            nodes = self._nodes(mount_point, chain([snapshot], self._ancestors(snapshot)))
            yield self._layers.base(self._stack_name(mount_point), nodes, or_newest=False)

    def notices(self) -> Notices:
        skipped: dict[bytes, str] = {}
        parted: list[bytes] = []
        for overlay in self.by_mount_point.values():
            skipped |= overlay.upper.skipped
            parted += overlay.upper.links.take_parted()
        return (
            describe_skipped(skipped)
            + _describe_parted(parted)
            + refusals.take_notices(self.refused)
        )

    def restore_directory_times(self) -> None:
        for overlay in self.by_mount_point.values():
            with suppress(FileNotFoundError):  # The restored processes are running already.
                overlay.upper.restore_directory_times(self._store.trees)

    def catch_up(self, threshold: int) -> None:
        """Watch and copy each heavy upper directory, since live processes prevent sealing it."""
        for overlay in self.by_mount_point.values():
            upper = overlay.upper
            if upper.weight - overlay.cached_weight > threshold:
                upper.watch()
                earlier = [overlay.cached_node, overlay.mounted.content]
                with self._layers.in_use():
                    self._layers.prepare(
                        self._stack_name(overlay.mount_point), upper.tree.content, earlier
                    )
                overlay.cached_weight, overlay.cached_node = upper.weight, upper.tree.content

    def seal(self) -> list[tuple[str, bytes]]:
        """Turn the upper directories into layers. Call it after a read, with no process left."""
        sealed = []
        for overlay in self.by_mount_point.values():
            upper, node = overlay.upper, overlay.upper.tree.content
            if node not in (overlay.mounted.content, EMPTY) and not upper.skipped:
                upper.links.stamp_all()
                name = self._stack_name(overlay.mount_point)
                self._layers.adopt(name, node, upper.path, overlay.lower, upper.weight)
                sealed.append((name, node))
        return sealed

    def _stack_name(self, mount_point: str) -> str:
        """What `Layers` calls a mount point. Layers that were made over the host fit no image."""
        return IMAGE_ROOT if self._is_over_image and mount_point == "/" else mount_point

    def _prepare(
        self, mount_point: str, path: str, tree: Entry, earlier: Iterable[bytes]
    ) -> Overlay:
        upper = self.make_upper(mount_point)
        with refusals.collecting(self.refused), files.directory(upper) as descriptor:
            lower = self._layers.provide(self._stack_name(mount_point), tree.content, earlier)
            written = links.write_few(self._store, descriptor, tree)
            files.set_attributes(descriptor, tree)
            tree = replace(files.directory_entry(descriptor, tree.content), opaque=tree.opaque)
        host = None if mount_point == WORKSPACE else os.fsencode(mount_point)
        self.by_mount_point[mount_point] = Overlay(
            mount_point, path, Upper(upper, host, tree, written, self._is_over_image), lower
        )
        return self.by_mount_point[mount_point]

    def _ancestors(self, snapshot: Snapshot) -> Iterator[Snapshot]:
        with suppress(ForkbackError):  # `gc` may have removed an ancestor.
            for _ in range(_FURTHEST_ANCESTOR):
                if not snapshot.parent:
                    return
                yield (snapshot := self._store.snapshot(snapshot.parent))

    def _nodes(self, mount_point: str, snapshots: Iterable[Snapshot]) -> Iterator[bytes]:
        for each in snapshots:
            yield node_of(
                each.workspace
                if mount_point == WORKSPACE
                else self._share(each.system, mount_point)
            )

    def _inner_mount_points(self, mount_point: str) -> list[bytes]:
        inner = (
            each for each in self._mount_points if each != mount_point and within(each, mount_point)
        )
        return [os.fsencode(os.path.relpath(each, mount_point)) for each in inner]

    def _share(self, system: Entry | None, mount_point: str) -> Entry | None:
        """The part of the system's tree that belongs to a mount point and to none within it."""
        trees = self._store.trees
        tree = trees.find(system, os.fsencode(mount_point[1:]))
        if not (tree and tree.is_dir):
            return None
        if inner := [
            path for path in self._inner_mount_points(mount_point) if trees.find(tree, path)
        ]:
            return self._store.edited(tree, dict.fromkeys(inner))
        return tree

    def _graft(self, editor: TreeEditor, mount_point: str, tree: Entry) -> Entry:
        """The system's tree with a mount point's share replaced."""
        place = os.fsencode(mount_point[1:])
        old = editor.find(self.system, place)
        for path in self._inner_mount_points(mount_point):
            if kept := editor.find(old, path):
                tree = plant(editor, tree, os.fsencode(mount_point), path, kept)
        return plant(editor, self.system or as_on_host("/"), b"/", place, tree) if place else tree


def _describe_parted(paths: list[bytes]) -> tuple[Notice, ...]:
    if not paths:
        return ()
    shown = ", ".join(path.decode(errors="replace")[:200] for path in sorted(paths)[:5])
    text = (
        "These were hard links, and are now separate files whose other names did not change with "
        f"them: {shown}{' and more' if len(paths) > 5 else ''}. Use `ln -f` to join them again."
    )
    return (Notice("hard-links-parted", text),)
