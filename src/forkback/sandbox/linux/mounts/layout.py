"""Decides which of the host's directories a sandbox can write to, and plans its mounts."""

import os
import re
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from forkback.notices import Notice
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts.table import MountTable, ancestors, within
from forkback.trace.permissions import Access, Permissions

_TEMPORARY = ("/tmp", "/var/tmp")
_SYSTEM = ("/bin", "/etc", "/home", "/lib", "/nix", "/opt", "/root", "/srv", "/usr", "/var")
_REPLACED = ("/proc", "/dev", "/run")
_MAX_MOUNT_POINTS = 200
_SOCKET_PATH = re.compile(rb"\d (/(?!proc/).*)")
"""A path through /proc would lead here to whatever the daemon's other threads have open."""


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


class Layout:
    def __init__(
        self,
        mounts: MountTable,
        workspace: str,
        stores: str,
        personal: Collection[str],
        refused: Mapping[str, str],
    ) -> None:
        """`personal` holds the user's home, temporary directory and the like.

        `refused` gives the kernel's reason for each directory that cannot have an overlay.
        """
        self._workspace = workspace
        self._stores = stores
        self._mounts = mounts
        self._refused = refused
        self._read_only: set[str] = set()
        self._outlined: dict[str, int | None] = {}
        wanted = {os.path.realpath(path) for path in (*_TEMPORARY, *personal)}
        wanted = {path for path in wanted if os.path.isdir(path) and not self._is_covered(path)}
        self._wanted_mounts = {mounts.holder(path) for path in wanted}
        self._host_procs = [
            mount.path
            for mount in mounts.values()
            if (mount.filesystem, mount.root) == ("proc", "/")
            and not any(within(mount.path, path) for path in (*_REPLACED, workspace))
        ]
        """As in a chroot. They are left out, as they lead to the host's processes."""
        if IS_ROOT and "/" not in refused:
            mount_points = self._mount_points_for_root(wanted)
        else:
            mount_points = self._mount_points_for_user(wanted)
        self.mount_points = sorted([*mount_points, MountPoint("/dev/shm", "nothing")])
        self._places = {
            *self._read_only,
            *_REPLACED,
            *(mount_point.path for mount_point in self.mount_points),
        }
        self._missing: set[str] = set()
        self._usual = self._confine(Permissions())
        self._mounted_sockets = {
            path
            for path, mount in mounts.items()
            if mount.root != "/" and mount.is_ordinary and _is_socket(path)
        }

    @property
    def is_current(self) -> bool:
        """Given the same mounts. An outlined directory needs an overlay for each new folder."""
        if any(os.access(path, os.F_OK) for path in tuple(self._missing)):
            return False
        return all(_modified(path) == was for path, was in self._outlined.items())

    def notices(self, left_out: Mapping[str, str]) -> tuple[Notice, ...]:
        """What is not shown as usual. `left_out` has the reason for each mount that failed."""
        reasons = dict.fromkeys(self._host_procs, "it would show the host's processes")
        notices = [
            Notice("mount-left-out", f"The host's {path!r} is left out ({reason}).")
            for path, reason in {**reasons, **left_out}.items()
        ]
        for path, reason in self._refused.items():
            text = (
                f"{path!r} shows the host's files read-only, without any writes of the branch, as "
                f"an overlay cannot lie on its {self._mounts.holder(path).filesystem} ({reason})."
            )
            notices.append(Notice("mount-read-only", text))
        return tuple(notices)

    def confinement(self, permissions: Permissions) -> Confinement:
        return self._confine(permissions) if permissions.paths else self._usual

    def exposed_sockets(self) -> set[str]:
        """The host's Unix sockets that a read-only mount leads to. An overlay leads to none."""
        with open("/proc/net/unix", "rb") as table:
            paths = set(map(os.fsdecode, _SOCKET_PATH.findall(table.read())))
        paths |= self._mounted_sockets
        return {real for path in paths if self._shows(real := _real_path(path))}

    def plan(
        self, overlays: dict[str, tuple[list[str], str]], masks: Collection[str]
    ) -> list[tuple[Any, ...]]:
        """The steps for `RootBuilder`, given each mount point's layers and upper directory."""
        steps: list[tuple[str, tuple[Any, ...]]] = [
            ("/proc", ("proc", "/proc")),
            ("/dev", ("devices", "/dev", ["/dev/shm", *self._mount_points_in("/dev")])),
            *((path, ("read_only", path)) for path in self._read_only),
            *((path, ("leave_out", path)) for path in self._host_procs if self._shows(path)),
        ]
        if "/" in self._read_only and os.path.isdir("/run"):
            # The host's service sockets are here, and a read-only mount would not close them.
            steps.append(("/run", ("empty", "/run", self._mount_points_in("/run"), True)))
        for mount_point in self.mount_points:
            is_on_host = mount_point.beneath == "host"
            stores = self._mounts.way_down(mount_point.path, self._stores) if is_on_host else ""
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
        plain = {path for path in wanted if within(path, "/run")}
        for path in self._mounts.keys() - {"/", *self._host_procs}:
            if self._is_covered(path) or any(within(path, each) for each in _REPLACED):
                continue
            is_useful = any(within(path, each) for each in _SYSTEM) or _holds_any(path, wanted)
            if is_useful and self._can_have_overlay(path) and os.path.isdir(path):
                plain.add(path)
            else:
                self._read_only.add(path)
        mount_points = [MountPoint("/"), *self._as_many_as_fit(plain, wanted)]
        # A read-only mount brings along those below it.
        paths = {mount_point.path for mount_point in mount_points}
        both = paths | self._read_only
        self._read_only = {path for path in self._read_only if _nearest(path, both) in paths}
        return mount_points

    def _mount_points_for_user(self, wanted: set[str]) -> list[MountPoint]:
        """Without root, the kernel refuses an overlay of a directory with mounts below it."""
        self._read_only.add("/")
        wanted = {path for path in wanted if path != "/" and not within(path, "/dev")}
        pending = [path for path in wanted if not self._is_reached_through(path, wanted)]
        mount_points: list[MountPoint] = []
        plain: set[str] = set()
        above_mounts = {above for path in self._mounts for above in ancestors(path)}
        while pending:
            path = pending.pop()
            if path not in above_mounts:
                plain.add(path)
                continue
            try:
                modified, entries = _modified(path), list(os.scandir(path))
            except OSError:
                self._read_only.add(path)
                continue
            mount_points.append(MountPoint(path, "outline"))
            self._outlined[path] = modified
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False) or self._is_covered(entry.path):
                    continue
                if self._can_have_overlay(entry.path) and os.access(entry.path, os.W_OK):
                    pending.append(entry.path)
                elif entry.path not in self._host_procs:
                    self._read_only.add(entry.path)
        mount_points += self._as_many_as_fit(plain, wanted)
        return [
            mount_point for mount_point in set(mount_points) if mount_point.path != self._stores
        ]

    def _can_have_overlay(self, path: str) -> bool:
        """Other mounts than ordinary ones are tried only if they hold home or the like."""
        mount = self._mounts.get(path)
        return not mount or mount.is_ordinary or mount in self._wanted_mounts

    def _as_many_as_fit(self, paths: set[str], wanted: set[str]) -> list[MountPoint]:
        """The others become read-only. A home that lies in a crowded /tmp is never among them."""

        def rank(path: str) -> tuple[bool, int, str]:
            return not _holds_any(path, wanted), -len(_nearest(path, wanted) or ""), path

        chosen = sorted(paths - self._refused.keys(), key=rank)[:_MAX_MOUNT_POINTS]
        self._read_only |= paths - set(chosen)
        return [MountPoint(path) for path in chosen]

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


def _is_socket(path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    return False


def _modified(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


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
    return next((above for above in ancestors(path) if above in directories), None)
