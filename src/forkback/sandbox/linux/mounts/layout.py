"""Decides which of the host's directories a sandbox can write to, and plans its mounts."""

import os
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.trace.permissions import Access, Permissions

_TEMPORARY = ("/tmp", "/var/tmp")
_SYSTEM = ("/bin", "/etc", "/home", "/lib", "/nix", "/opt", "/root", "/srv", "/usr", "/var")
_REPLACED = ("/proc", "/dev", "/run")
_NOT_LAYERS = ("autofs", "fuse", "nsfs", "overlay", "rpc_pipefs", "squashfs", "vfat")
_MAX_MOUNT_POINTS = 200
_SOCKET_PATH = re.compile(rb"\d (/(?!proc/).*)")
"""A path through /proc would lead here to whatever the daemon's other threads have open."""
_ESCAPE = re.compile(r"\\([0-7]{3})")


class MountPoint(NamedTuple):
    """A directory outside the workspace that has an overlay, so writes to it are captured."""

    path: str
    beneath: Literal["host", "outline", "nothing"] = "host"


class Confinement(NamedTuple):
    """How a sandbox comes by the paths of its permissions."""

    masks: tuple[str, ...]
    """Left out of the overlays, so that commands can make their own."""
    covers: dict[str, str]
    """Mounted over, each with the name of its access."""


class _Mount(NamedTuple):
    device: str
    root: str
    is_capturable: bool


class Layout:
    def __init__(
        self, mountinfo: str, workspace: str, stores: str, personal: Collection[str]
    ) -> None:
        """`personal` holds the user's home and temporary directory."""
        self._workspace = workspace
        self._stores = stores
        self._mounts = dict(_parse(mountinfo))
        self._read_only: set[str] = set()
        self._outlined: dict[str, int] = {}
        wanted = {os.path.realpath(path) for path in (*_TEMPORARY, *personal)}
        wanted = {path for path in wanted if os.path.isdir(path) and not self._is_covered(path)}
        mount_points = (
            self._mount_points_for_root(wanted) if IS_ROOT else self._mount_points_for_user(wanted)
        )
        self.mount_points = sorted([*mount_points, MountPoint("/dev/shm", "nothing")])
        self._places = {
            *self._read_only,
            *_REPLACED,
            *(mount_point.path for mount_point in self.mount_points),
        }
        self._missing: set[str] = set()
        self._usual = self._confine(Permissions())

    @property
    def is_current(self) -> bool:
        """Given the same mounts. An outlined directory needs an overlay for each new folder."""
        if any(os.access(path, os.F_OK) for path in tuple(self._missing)):
            return False
        return all(os.stat(path).st_mtime_ns == was for path, was in self._outlined.items())

    def confinement(self, permissions: Permissions) -> Confinement:
        return self._confine(permissions) if permissions.paths else self._usual

    def exposed_sockets(self) -> set[str]:
        """The host's Unix sockets that a read-only mount leads to. An overlay leads to none."""
        with open("/proc/net/unix", "rb") as table:
            paths = set(map(os.fsdecode, _SOCKET_PATH.findall(table.read())))
        return {real for path in paths if self._shows(real := _real_path(path))}

    def plan(
        self, overlays: dict[str, tuple[list[str], str]], masks: Collection[str]
    ) -> list[tuple[Any, ...]]:
        """The steps for `RootBuilder`, given each mount point's layers and upper directory."""
        steps: list[tuple[str, tuple[Any, ...]]] = [
            ("/proc", ("proc",)),
            ("/dev", ("devices", ["/dev/shm", *self._mount_points_in("/dev")])),
            *((path, ("read_only", path)) for path in self._read_only),
        ]
        if not IS_ROOT and os.path.isdir("/run"):
            # The host's service sockets are here, and a read-only mount would not close them.
            steps.append(("/run", ("empty", "/run", self._mount_points_in("/run"), True)))
        for mount_point in self.mount_points:
            stores = self._stores_beneath(mount_point.path) if mount_point.beneath == "host" else ""
            own = [path for path in masks if self._place_of(path) == mount_point.path]
            own = [path.removeprefix(mount_point.path).lstrip("/") for path in own]
            steps.append(
                (
                    mount_point.path,
                    ("overlay", *mount_point, stores, own, *overlays[mount_point.path]),
                )
            )
        if self._shows(self._stores):
            steps.append((self._stores, ("empty", self._stores, [], False)))
        return [step for _, step in sorted(steps, key=lambda pair: pair[0].split("/"))]

    def _confine(self, permissions: Permissions) -> Confinement:
        stated, covers = permissions.rules(defaults=False), {}
        masks: dict[str, None] = {}
        needed = [self._workspace, self._stores, *self._places, *stated]
        for path, access in permissions.rules().items():
            is_in_overlay = MountPoint(
                self._place_of(path)
            ) in self.mount_points and not self._is_covered(path)
            if path in stated:
                covers[path] = access.name
            elif is_in_overlay and not _holds_any(path, needed):
                masks[self._first_missing(path)] = None
            elif os.path.exists(path) and not within(self._workspace, path):
                covers[path] = Access.hidden.name
        return Confinement(tuple(masks), covers)

    def _first_missing(self, path: str) -> str:
        """A mask brings its parents along, so it goes no deeper than the host's directories."""
        while not os.path.isdir(parent := os.path.dirname(path)):
            path = parent
            if not os.path.lexists(path):
                self._missing.add(path)
        return path

    def _mount_points_for_root(self, wanted: set[str]) -> list[MountPoint]:
        """An overlay stops at a mount point, so each system mount needs one of its own."""
        paths = {"/"}
        for path, mount in sorted(self._mounts.items()):
            if self._is_covered(path) or any(within(path, each) for each in _REPLACED):
                continue
            is_system = any(within(path, each) for each in _SYSTEM)
            if (
                mount.is_capturable
                and os.path.isdir(path)
                and (is_system or _holds_any(path, wanted))
            ):
                paths.add(path)
            elif path != "/":
                self._read_only.add(path)
        paths |= {path for path in wanted if within(path, "/run")}
        self._read_only -= {
            path for path in self._read_only if _nearest(path, paths | self._read_only) not in paths
        }
        return list(map(MountPoint, paths))

    def _mount_points_for_user(self, wanted: set[str]) -> list[MountPoint]:
        """Without root, the kernel refuses an overlay of a directory with mounts below it."""
        self._read_only.add("/")
        wanted = {path for path in wanted if path != "/" and not within(path, "/dev")}
        pending = [path for path in wanted if not self._is_reached_through(path, wanted)]
        mount_points: list[MountPoint] = []
        plain: set[str] = set()
        while pending:
            path = pending.pop()
            if not any(within(mount, path) and mount != path for mount in self._mounts):
                plain.add(path)
                continue
            mount_points.append(MountPoint(path, "outline"))
            self._outlined[path] = os.stat(path).st_mtime_ns
            for entry in os.scandir(path):
                if not entry.is_dir(follow_symlinks=False) or self._is_covered(entry.path):
                    continue
                mount = self._mounts.get(entry.path)
                if os.access(entry.path, os.W_OK) and (not mount or mount.is_capturable):
                    pending.append(entry.path)
                else:
                    self._read_only.add(entry.path)
        # Where not all fit, a home that lies in a crowded /tmp must not be what is left out.
        ranked = sorted(
            plain,
            key=lambda path: (
                not _holds_any(path, wanted),
                -len(_nearest(path, wanted) or ""),
                path,
            ),
        )
        self._read_only.update(ranked[_MAX_MOUNT_POINTS:])
        mount_points += map(MountPoint, ranked[:_MAX_MOUNT_POINTS])
        return [
            mount_point for mount_point in set(mount_points) if mount_point.path != self._stores
        ]

    def _is_reached_through(self, path: str, wanted: set[str]) -> bool:
        """Whether an overlay further up can copy this directory up, which takes owning the way."""
        outer = _nearest(path, wanted)
        while outer and path != outer:
            status = os.stat(path)
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                return False
            path = os.path.dirname(path)
        return bool(outer)

    def _is_covered(self, path: str) -> bool:
        return within(path, self._workspace)

    def _stores_beneath(self, directory: str) -> str:
        """The way from a directory to the stores within one filesystem, if there is one."""
        (device, outer), (stores_device, inner) = map(self._on_disk, (directory, self._stores))
        is_beneath = device == stores_device and within(inner, outer)
        return os.path.relpath(inner, outer) if is_beneath else ""

    def _on_disk(self, path: str) -> tuple[str, str]:
        """A path's filesystem, and its place there, whatever bind mounts lead to it."""
        point = path if path in self._mounts else _nearest(path, self._mounts) or "/"
        mount = self._mounts[point]
        return mount.device, os.path.normpath(
            os.path.join(mount.root, os.path.relpath(path, point))
        )

    def _shows(self, path: str) -> bool:
        return self._place_of(path) in self._read_only

    def _place_of(self, path: str) -> str:
        """The mount of the sandbox that holds a path."""
        while path not in self._places and path != "/":
            path = path.rpartition("/")[0] or "/"
        return path

    def _mount_points_in(self, directory: str) -> list[str]:
        paths = (self._workspace, *(mount_point.path for mount_point in self.mount_points))
        return [path for path in paths if within(path, directory)]


def within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


@lru_cache(maxsize=1024)
def _real_path(path: str) -> str:
    try:
        return os.path.realpath(path)
    except OSError:  # A link on the way has just been removed.
        return path


def _holds_any(directory: str, paths: Collection[str]) -> bool:
    return any(within(path, directory) for path in paths)


def _nearest(path: str, directories: Collection[str]) -> str | None:
    """The closest of the directories that lies above a path."""
    above = (each for each in directories if each != path and within(path, each))
    return max(above, key=len, default=None)


def _parse(mountinfo: str) -> Iterator[tuple[str, _Mount]]:
    for line in mountinfo.splitlines():
        fields = line.split(" ")
        root, point = (
            _ESCAPE.sub(lambda octal: chr(int(octal[1], 8)), each) for each in fields[3:5]
        )
        kind = fields[fields.index("-") + 1]
        is_capturable = fields[5].startswith("rw") and not kind.startswith(_NOT_LAYERS)
        yield point, _Mount(fields[2], root, is_capturable)
