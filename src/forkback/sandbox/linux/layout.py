"""Decides which of the host's directories a sandbox can write to, and plans its mounts."""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from forkback.sandbox.linux.kernel import IS_ROOT

_TEMPORARY = ("/tmp", "/var/tmp")
_SYSTEM = ("/bin", "/etc", "/home", "/lib", "/nix", "/opt", "/root", "/srv", "/usr", "/var")
_REPLACED = ("/proc", "/dev", "/run")
_NOT_LAYERS = ("autofs", "fuse", "nsfs", "overlay", "rpc_pipefs", "squashfs", "vfat")
_MAX_ZONES = 200
_ESCAPE = re.compile(r"\\([0-7]{3})")


class Zone(NamedTuple):
    """A directory outside the workspace that has an overlay, so writes to it are captured."""

    path: str
    beneath: Literal["host", "outline", "nothing"] = "host"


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
        zones = self._zones_for_root(wanted) if IS_ROOT else self._zones_for_user(wanted)
        self.zones = sorted([*zones, Zone("/dev/shm", "nothing")])

    @property
    def is_current(self) -> bool:
        """Given the same mounts. An outlined directory needs a zone for each folder it gains."""
        return all(os.stat(path).st_mtime_ns == was for path, was in self._outlined.items())

    def plan(self, overlays: dict[str, tuple[list[str], str]]) -> list[tuple[Any, ...]]:
        """The steps for `RootBuilder`, given each zone's layers and upper directory."""
        steps: list[tuple[str, tuple[Any, ...]]] = [
            ("/proc", ("proc",)),
            ("/dev", ("devices", ["/dev/shm", *self._mount_points_in("/dev")])),
            *((path, ("read_only", path)) for path in self._read_only),
        ]
        if not IS_ROOT and os.path.isdir("/run"):
            # The host's service sockets are here, and a read-only mount would not close them.
            steps.append(("/run", ("empty", "/run", self._mount_points_in("/run"), True)))
        for zone in self.zones:
            hidden = self._stores_beneath(zone.path) if zone.beneath == "host" else ""
            steps.append((zone.path, ("overlay", *zone, hidden, *overlays[zone.path])))
        if self._shows(self._stores):
            steps.append((self._stores, ("empty", self._stores, [], False)))
        return [step for _, step in sorted(steps, key=lambda pair: pair[0].split("/"))]

    def _zones_for_root(self, wanted: set[str]) -> list[Zone]:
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
        return list(map(Zone, paths))

    def _zones_for_user(self, wanted: set[str]) -> list[Zone]:
        """Without root, the kernel refuses an overlay of a directory with mounts below it."""
        self._read_only.add("/")
        wanted = {path for path in wanted if path != "/" and not within(path, "/dev")}
        pending = [path for path in wanted if not self._is_reached_through(path, wanted)]
        zones: list[Zone] = []
        while pending:
            path = pending.pop()
            if not any(within(mount, path) and mount != path for mount in self._mounts):
                zones.append(Zone(path))
                continue
            zones.append(Zone(path, "outline"))
            self._outlined[path] = os.stat(path).st_mtime_ns
            for entry in os.scandir(path):
                if not entry.is_dir(follow_symlinks=False) or self._is_covered(entry.path):
                    continue
                mount = self._mounts.get(entry.path)
                is_mine = os.access(entry.path, os.W_OK) and (not mount or mount.is_capturable)
                if is_mine and len(zones) + len(pending) < _MAX_ZONES:
                    pending.append(entry.path)
                else:
                    self._read_only.add(entry.path)
        return [zone for zone in set(zones) if zone.path != self._stores]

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
        places = {*self._read_only, *_REPLACED, *(zone.path for zone in self.zones)}
        return path in self._read_only or _nearest(path, places) in self._read_only

    def _mount_points_in(self, directory: str) -> list[str]:
        paths = (self._workspace, *(zone.path for zone in self.zones))
        return [path for path in paths if within(path, directory)]


def within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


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
