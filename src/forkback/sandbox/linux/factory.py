"""Builds a container for a snapshot, with everything mounted but the workspace."""

import itertools
import os
import socket
from functools import cached_property
from pathlib import Path

from forkback.sandbox.daemon import start
from forkback.sandbox.linux import link
from forkback.sandbox.linux.checkpoints.criu import NO_RINGS
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.files.layers import Layers
from forkback.sandbox.linux.files.overlays import Overlays
from forkback.sandbox.linux.images.cache import ImageCache
from forkback.sandbox.linux.images.layout import ImageLayout
from forkback.sandbox.linux.images.tools import IMAGE_LIBRARY, Tools, build_launcher, build_tools
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts import rename
from forkback.sandbox.linux.mounts.host import Host, OverlayRefusedError
from forkback.sandbox.linux.mounts.layout import Layout
from forkback.sandbox.linux.network.names import Names
from forkback.sandbox.linux.reactor import Reactor
from forkback.sandbox.preload import library_path
from forkback.snapshot import files, owners
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store


class Factory:
    def __init__(
        self, store: Store, workspace: str, init_parent: socket.socket, layers: Layers
    ) -> None:
        self.host = Host(workspace, store.stores)
        self._store = store
        self._workspace = workspace
        self._init_parent = init_parent
        self._layers = layers
        self._reactor = Reactor()
        self._names = Names(store.database)
        self._has_gateways = True
        """After a failure none is tried, as the kernel would search for its modules each time."""
        self._preload = {
            rename.NAME: rename.library(store),
            start.LIBRARY: start.library(store, NO_RINGS, rename.GIT_CLONE),
        }
        self._earlier_libraries = rename.earlier_libraries(store)
        self._shell_library: str | None = None
        self._launcher: bytes | None = None
        """The first container does without these two, so that it waits for no compiler."""
        self._image_layouts: dict[tuple[str, str], ImageLayout] = {}
        self._numbers = itertools.count()
        files.remove("containers")
        for directory in ("containers", "stage"):
            os.makedirs(directory, exist_ok=True)

    def layout_for(self, snapshot: Snapshot) -> Layout | ImageLayout:
        if not (base := snapshot.base_image):
            return self.host.layout()
        layout = self._image_layouts.get(key := (base.digest, base.workdir))
        if not (layout and layout.is_current):
            layout = ImageLayout(ImageCache(self._store), base, self._workspace, self._image_tools)
            self._image_layouts[key] = layout
        return layout

    def compile_helpers(self) -> None:
        if self._shell_library is None:
            self._launcher = build_launcher(self._store)
            self._shell_library = library_path(
                self._store, Path(__file__).with_name("parent_shell.c")
            )

    def build(self, layout: Layout | ImageLayout, snapshot: Snapshot) -> Container:
        directory = f"containers/{next(self._numbers)}"
        is_for_image = isinstance(layout, ImageLayout)
        init, theirs = link.pair()
        try:
            with theirs:
                descriptors = link.Descriptors([theirs.fileno()])
                link.send(self._init_parent, is_for_image, self._shell_library, descriptors)
            os.mkdir(directory)
            overlays = Overlays(self._store, self._layers, layout, directory)
            overlays.prepare_system(snapshot)
            whiteouts = layout.confinement(snapshot.permissions).whiteouts
            container = Container(
                init,
                layout,
                overlays,
                self._reactor,
                self._image_preload() if is_for_image else self._preload,
                whiteouts,
                self._names,
                self._has_gateways,
                self._image_tools.launch if is_for_image else self._launcher,
            )
            self._has_gateways = container.network.has_gateway
            for name, library in self._earlier_libraries.items():
                container.pipes.put_file(name, library)
        except BaseException as error:
            init.close()
            files.remove(directory)
            if isinstance(error, OverlayRefusedError):
                self.host.do_without_overlays(error)
                return self.build(self.host.layout(), snapshot)
            raise
        return container

    @cached_property
    def _image_tools(self) -> Tools:
        return build_tools(self._store, has_users=IS_ROOT or owners.are_real())

    def _image_preload(self) -> dict[str, bytes | None]:
        """The host's library for renaming is left out, as it is linked to the host's C library."""
        return {
            IMAGE_LIBRARY: self._image_tools.library,
            start.LIBRARY: self._preload[start.LIBRARY],
        }
