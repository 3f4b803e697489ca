"""One set of namespaces with its mounts, as the daemon holds it."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from io import FileIO
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.sandbox.child import readable
from forkback.sandbox.daemon.trouble import explain_kernel_error
from forkback.sandbox.linux import kernel, link
from forkback.sandbox.linux.files.layers import WORKSPACE
from forkback.sandbox.linux.files.overlays import Overlays
from forkback.sandbox.linux.images.layout import ImageLayout
from forkback.sandbox.linux.images.tools import IMAGE_LIBRARY
from forkback.sandbox.linux.init import REQUESTS, Init
from forkback.sandbox.linux.mounts import plan, rename
from forkback.sandbox.linux.mounts.host import OverlayRefusedError
from forkback.sandbox.linux.mounts.layout import Layout
from forkback.sandbox.linux.mounts.rootfs import CONTROL
from forkback.sandbox.linux.network.names import Names
from forkback.sandbox.linux.network.network import Network
from forkback.sandbox.linux.processes.pipes import Pipes
from forkback.sandbox.linux.processes.programs import ON_HOST, ON_HOST_WITH_LAUNCHER
from forkback.sandbox.linux.processes.shell import Shell, parent_shell
from forkback.sandbox.linux.processes.table import ProcessTable
from forkback.sandbox.linux.reactor import Reactor
from forkback.snapshot import files
from forkback.snapshot.snapshot import Snapshot

_STALE_SECONDS = 1.0

_P = ParamSpec("_P")
_T = TypeVar("_T")


class WaitingCriu(NamedTuple):
    """A CRIU that waits in an empty container for a checkpoint to restore."""

    command: list[str]
    shell: int
    config: FileIO
    parent: socket.socket


class Container:
    """It is built ahead with every mount but the workspace, which `mount_workspace` adds."""

    def __init__(
        self,
        init: socket.socket,
        layout: Layout | ImageLayout,
        overlays: Overlays,
        reactor: Reactor,
        preload: Mapping[str, bytes | None],
        whiteouts: tuple[str, ...],
        names: Names,
        with_gateway: bool,
        launcher: bytes | None,
    ) -> None:
        self._link, self._link_lock = init, threading.Lock()
        self._layout = layout
        self.image = layout.image if isinstance(layout, ImageLayout) else None
        on_host = ON_HOST_WITH_LAUNCHER if launcher else ON_HOST
        programs = layout.programs if isinstance(layout, ImageLayout) else on_host
        self._whiteouts = whiteouts
        self._is_altered = False
        """Whether its branch has changed its mounts, limits or clocks, which bars reuse."""
        self.waiting_criu: WaitingCriu | None = None
        self.first_pid = 0
        """The lowest id that a new parent shell gives to a command."""
        self.binds: dict[str, str] = {}
        self.notices: Notices = ()
        self.watched_paths: list[str] = []
        """What its processes watched with inotify at their last checkpoint."""
        self._clocks_ahead = (0, 0)
        self._looked: tuple[int, float] | None = None
        """The caller and the time of the first job since the overlays' lookups were dropped."""
        self.overlays = overlays
        self.directory = overlays.directory
        layers = {
            mount_point: (overlay.layer_paths, overlay.upper.path)
            for mount_point, overlay in overlays.by_mount_point.items()
        }
        mounts = layout.plan_mounts(layers, whiteouts)
        shell = parent_shell(programs, on_host=not self.image)
        refused, left_out = self.ask(Init.build, plan.pack(mounts), shell)
        if refused:
            raise OverlayRefusedError(refused)
        self.mount_notices = layout.notices(left_out)
        """Which of the host's mounts it does not show as usual, and why."""
        descriptors = self.ask(Init.hand_over, with_gateway)
        self._descriptors = descriptors[:4]
        self._init, self.root, proc, self.control = self._descriptors
        overlays.root = f"/proc/self/fd/{self.root}"
        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors[4:]]
        self.network = Network(sockets, self.open_socket, reactor, names)
        self._close_host_sockets()
        self.table = ProcessTable(proc)
        self.pipes = Pipes(self.control, reactor)
        if launcher:
            self.pipes.put_file("launch", launcher, 0o755)
        self.shell = Shell(self.pipes, self.root, self.table, self._start_shell, programs)
        self.has_preload = any(preload.get(name) for name in (rename.NAME, IMAGE_LIBRARY))
        self.libraries: list[str] = []
        """The paths of the libraries that commands preload."""
        for name, library in preload.items():
            if library:
                self.pipes.put_file(name, library)
                self.libraries.append(f"{CONTROL}/{name}")

    def ask(
        self, request: Callable[Concatenate[Init, _P], _T], *arguments: _P.args, **named: _P.kwargs
    ) -> _T:
        """Have init run one of its methods."""
        assert not named, "only positional arguments are sent"
        try:
            with self._link_lock:
                link.send(self._link, REQUESTS.index(request), *arguments)
                code, result = link.receive(self._link)
        except (EOFError, OSError):
            raise ForkbackError("The sandbox was killed. Run the command again.") from None
        if code:
            raise explain_kernel_error(OSError(code, result.strip()))
        return cast(_T, result)

    def fits(self, layout: Layout | ImageLayout, snapshot: Snapshot) -> bool:
        is_alike = layout is self._layout and snapshot.system == self.overlays.system
        whiteouts = layout.confinement(snapshot.permissions).whiteouts
        return is_alike and whiteouts == self._whiteouts and self.is_alive

    def mount_workspace(self, snapshot: Snapshot) -> None:
        path = self._layout.workspace
        overlay = self.overlays.prepare_workspace(path, snapshot)
        self.ask(
            Init.mount_workspace, path, overlay.layer_paths or ["layers/empty"], overlay.upper.path
        )
        permissions = snapshot.permissions
        self.binds = self._layout.confinement(permissions).binds
        self._is_altered = bool(self.binds or permissions.processes)
        self.notices = ()
        if self.binds:
            missing = self.ask(Init.apply_rules, self.binds, path)
            self.notices += tuple(
                Notice(
                    "permission-unenforced",
                    f"{path} is missing or a symlink here, so its permission does not hold.",
                )
                for path in missing
                if self.image or path in permissions.paths
            )

    def refresh(self, caller: int) -> None:
        """Let a job see the host's latest files. It slows lookups, so a burst does it once."""
        now = time.monotonic()
        if self._looked and (self._looked[0] != caller or now - self._looked[1] > _STALE_SECONDS):
            self.ask(Init.see_host_afresh)
            self._looked = None
        self._looked = self._looked or (caller, now)
        if now - self._sockets_seen_at > _STALE_SECONDS:
            self._close_host_sockets()

    def vacate(self) -> bool:
        """Undo `mount_workspace` for reuse. Return False if the branch left any other trace."""
        is_bare = not self.table.tasks() and self.overlays.system_is_unchanged
        is_altered = self._is_altered or self.network.host_ports
        if not is_bare or is_altered or self.ask(Init.has_leftovers):
            return False
        if self.table.shell and self.table.heritage(self.table.shell) != self._heritage:
            return False
        self.ask(Init.unmount, self.overlays.by_mount_point[WORKSPACE].path)
        self.overlays.remove_workspace()
        self.shell.stand_by()
        self.network.reset()
        return True

    def open_socket(
        self, family: int, kind: int = socket.SOCK_STREAM, protocol: int = 0
    ) -> socket.socket:
        """A socket in the container's own network."""
        [descriptor] = self.ask(Init.open_socket, int(family), int(kind), protocol)
        return socket.socket(fileno=descriptor)

    @contextmanager
    def hiding(self, pids: Collection[int]) -> Iterator[None]:
        """Keep some of the parent shell's children, and all below them, out of a dump.

        CRIU has no option for this. It finds children in /proc, so it is shown a shorter list.
        """
        if not pids:
            yield
            return
        shell, listing = self.table.shell, f"task/{self.table.shell}/children"
        kept = (pid for pid in self.table.read(shell, listing).split() if int(pid) not in pids)
        with self.pipes.file("children", b"".join(pid + b" " for pid in kept)):
            self.ask(Init.bind, f"{CONTROL}/children", f"/proc/{shell}/{listing}")
            try:
                yield
            finally:
                self.ask(Init.unmount, f"/proc/{shell}/{listing}")

    @cached_property
    def scratch(self) -> str:
        """A directory that commands can write and no capture reads, mounted when first needed."""
        self._is_altered = True
        os.mkdir("scratch", dir_fd=self.control)
        self.ask(Init.mount_scratch, path := f"{CONTROL}/scratch")
        return path

    def clocks(self) -> tuple[float, float]:
        """The monotonic and boot clocks, as its processes read them."""
        monotonic, boot = self._clocks_ahead
        return time.monotonic() + monotonic, time.clock_gettime(time.CLOCK_BOOTTIME) + boot

    def advance_clocks(self, monotonic: int, boot: int) -> None:
        self.end_all()
        self.ask(Init.advance_clocks, monotonic, boot)
        self._clocks_ahead, self._is_altered = (monotonic, boot), True

    def join_ipc_namespace(self) -> None:
        """Move init to the IPC namespace of the restored processes."""
        self.ask(Init.join_ipc_namespace, self.table.shell)
        self._is_altered = True

    def end_all(self) -> None:
        if self.table.shell or self.waiting_criu:
            self.ask(Init.end_all)
            self.shell.forget_all()
            self._forget_waiting_criu()

    @property
    def is_alive(self) -> bool:
        return not self._ended_within(0)

    def kill(self, *, wait: bool) -> None:
        with suppress(ProcessLookupError):
            kernel.send_signal(self._init, signal.SIGKILL)
        if wait:
            self._ended_within(30)

    def dispose(self) -> None:
        self.kill(wait=True)
        self.pipes.close()
        self._forget_waiting_criu()
        self.network.close()
        self._link.close()
        for overlay in self.overlays.by_mount_point.values():
            overlay.upper.close()
        for descriptor in self._descriptors:
            os.close(descriptor)
        files.remove(self.directory)

    @cached_property
    def _heritage(self) -> tuple[object, ...]:
        """The priority and limits that a new parent shell inherits, which a command can change."""
        return self.table.heritage(1)

    def _start_shell(self) -> int:
        if self.waiting_criu:  # A waiting CRIU has capabilities, so no command may run beside it.
            self.end_all()
        return self.ask(Init.start_shell, self.first_pid)

    def _forget_waiting_criu(self) -> None:
        if self.waiting_criu:
            self.waiting_criu.config.close()
            self.waiting_criu.parent.close()
            self.waiting_criu = None

    def _ended_within(self, seconds: int) -> bool:
        return bool(readable([self._init], seconds))

    def _close_host_sockets(self) -> None:
        self._sockets_seen_at = time.monotonic()
        if exposed := self._layout.exposed_sockets():
            self.ask(Init.close_sockets, sorted(exposed))
