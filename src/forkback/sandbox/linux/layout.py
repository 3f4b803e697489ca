"""Decides which of the host's directories a sandbox can write to, and plans its mounts."""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from forkback.sandbox.linux.rootfs import IS_ROOT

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


class Layout:
    def __init__(
        self, mountinfo: str, workspace: str, stores: str, personal: Collection[str]
    ) -> None:
        """`personal` holds the user's home and temporary directory."""
        self._workspace = workspace
        self._stores = stores
        self._mounts = dict(_parse(mountinfo))
        self._read_only: set[str] = set()
        wanted = {os.path.realpath(path) for path in (*_TEMPORARY, *personal)}
        wanted = {path for path in wanted if os.path.isdir(path) and not self._is_covered(path)}
        zones = self._zones_for_root(wanted) if IS_ROOT else self._zones_for_user(wanted)
        self.zones = sorted([*zones, Zone("/dev/shm", "nothing")])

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
        hider = self._zone_that_holds_stores()
        for zone in self.zones:
            hidden = os.path.relpath(self._stores, zone.path) if zone == hider else ""
            steps.append((zone.path, ("overlay", *zone, hidden, *overlays[zone.path])))
        if not hider and self._shows(self._stores):
            steps.append((self._stores, ("empty", self._stores, [], False)))
        return [step for _, step in sorted(steps, key=lambda pair: pair[0].split("/"))]

    def _zones_for_root(self, wanted: set[str]) -> list[Zone]:
        """An overlay stops at a mount point, so each system mount needs one of its own."""
        paths = {"/"}
        for path, writable in sorted(self._mounts.items()):
            if self._is_covered(path) or any(within(path, each) for each in _REPLACED):
                continue
            is_system = any(within(path, each) for each in _SYSTEM)
            if writable and os.path.isdir(path) and (is_system or _holds_any(path, wanted)):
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
            for entry in os.scandir(path):
                if not entry.is_dir(follow_symlinks=False) or self._is_covered(entry.path):
                    continue
                is_mine = os.access(entry.path, os.W_OK) and self._mounts.get(entry.path, True)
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

    def _zone_that_holds_stores(self) -> Zone | None:
        holder = _nearest(self._stores, {*self._read_only, *(zone.path for zone in self.zones)})
        return Zone(holder) if holder and Zone(holder) in self.zones else None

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


def _parse(mountinfo: str) -> Iterator[tuple[str, bool]]:
    """Each mount point, and whether an overlay can and should capture writes to it."""
    for line in mountinfo.splitlines():
        fields = line.split(" ")
        kind = fields[fields.index("-") + 1]
        path = _ESCAPE.sub(lambda match: chr(int(match[1], 8)), fields[4])
        yield path, fields[5].startswith("rw") and not kind.startswith(_NOT_LAYERS)
