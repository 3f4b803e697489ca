"""Decides which of the host's directories a sandbox can write to, and plans its mounts."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from forkback.notices import Notice
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts import plan
from forkback.sandbox.linux.mounts.binds import is_socket
from forkback.sandbox.linux.mounts.table import MountTable
from forkback.sandbox.pathnames import ancestors, within
from forkback.trace.permissions import Access, Permissions

_TEMPORARY = ("/tmp", "/var/tmp")
_SYSTEM = ("/bin", "/etc", "/home", "/lib", "/nix", "/opt", "/root", "/srv", "/usr", "/var")
_REPLACED = ("/proc", "/dev", "/run")
_MAX_OVERLAYS = 200
_SOCKET_PATH = re.compile(rb" (/(?!proc/).*)")
"""Paths through /proc are skipped, because here they would name the daemon's own open files."""


class Confinement(NamedTuple):
    """How a sandbox enforces the paths in its permissions."""

    whiteouts: tuple[str, ...]
    """Credentials, which the overlays show as missing, so that commands can make their own."""
    binds: dict[str, str]
    """The paths that get a bind mount, each with the name of its `Access`."""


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
        self.workspace = workspace
        self._stores = stores
        self._mounts = mounts
        self._refused = refused
        self._read_only: set[str] = set()
        self._outlined: dict[str, int | None] = {}
        """When each directory of which only an outline is shown was last modified."""
        wanted = {os.path.realpath(path) for path in (*_TEMPORARY, *personal)}
        wanted = {path for path in wanted if os.path.isdir(path) and not within(path, workspace)}
        self._wanted_mounts = {mounts.holder(path) for path in wanted}
        self._host_procs = [
            mount.path
            for mount in mounts.values()
            if (mount.filesystem, mount.root) == ("proc", "/")
            and not any(within(mount.path, path) for path in (*_REPLACED, workspace))
        ]
        """Further mounts of /proc, as in a chroot. They would lead to the host's processes."""
        choose = self._for_root if IS_ROOT and "/" not in refused else self._for_user
        beneath: dict[str, plan.Beneath] = dict.fromkeys(choose(wanted), "host")
        beneath |= dict.fromkeys(self._outlined, "outline")
        beneath["/dev/shm"] = "nothing"
        self.mount_points = dict(sorted(beneath.items()))
        """The directories outside the workspace that have an overlay, which captures writes."""
        self._places = {*self._read_only, *_REPLACED, *self.mount_points}
        self._missing: set[str] = set()
        self._whiteouts_in = lru_cache(self._find_whiteouts_in)
        self._usual = self._confine(Permissions())
        self._mounted_sockets = {
            path
            for path, mount in mounts.items()
            if mount.root != "/" and mount.is_ordinary and is_socket(path)
        }

    @property
    def is_current(self) -> bool:
        """Whether it still fits the host's directories. The caller watches the host's mounts."""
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
        """The host's Unix sockets that commands could connect to.

        A read-only mount does not stop `connect`. An overlay does, as it has inodes of its own.
        """
        with open("/proc/net/unix", "rb") as table:
            paths = set(map(os.fsdecode, _SOCKET_PATH.findall(table.read())))
        paths |= self._mounted_sockets
        return {real for path in paths if self._is_read_only(real := _real_path(path))}

    def plan_mounts(
        self, overlays: Mapping[str, tuple[list[str], str]], whiteouts: tuple[str, ...]
    ) -> list[plan.Mount]:
        """The mounts, outer ones first. `overlays` has each mount point's layers and upper one."""
        hidden = filter(self._is_read_only, (self._stores, *self._host_procs))
        mounts: list[plan.Mount] = [
            plan.Proc("/proc"),
            plan.Devices("/dev", self._mount_points_in("/dev")),
            *map(plan.ReadOnly, self._read_only),
            *(plan.Empty(path) for path in hidden if os.path.isdir(path)),
        ]
        if "/" in self._read_only and os.path.isdir("/run"):
            # The host's service sockets are here, and a read-only mount would not close them.
            mounts.append(plan.Empty("/run", self._mount_points_in("/run"), keeps_links=True))
        for path, beneath in self.mount_points.items():
            stores = self._mounts.way_down(path, self._stores) if beneath == "host" else ""
            own = self._whiteouts_in(path, whiteouts)
            mounts.append(plan.Overlay(path, beneath, *overlays[path], own, stores))
        return sorted(mounts, key=lambda mount: mount.path.split("/"))

    def _confine(self, permissions: Permissions) -> Confinement:
        stated, binds = permissions.rules(defaults=False), {}
        whiteouts: dict[str, None] = {}
        needed = [self.workspace, self._stores, *self._places, *stated]
        for path, access in permissions.rules().items():
            is_in_overlay = self.mount_points.get(self._place(path)) == "host"
            if path in stated:
                binds[path] = access.name
            elif is_in_overlay and not (within(path, self.workspace) or _holds_any(path, needed)):
                whiteouts[self._first_missing(path)] = None
            elif os.path.exists(path) and not within(self.workspace, path):
                binds[path] = Access.hidden.name
        return Confinement(tuple(whiteouts), binds)

    def _find_whiteouts_in(self, mount_point: str, whiteouts: tuple[str, ...]) -> list[str]:
        own = (name for name in whiteouts if self._place(name) == mount_point)
        return [os.path.relpath(name, mount_point) for name in own]

    def _first_missing(self, path: str) -> str:
        """A whiteout's parents would show as directories, so it goes where the host's ones end."""
        while not os.path.isdir(parent := os.path.dirname(path)):
            path = parent
            if not os.path.lexists(path):
                self._missing.add(path)
        return path

    def _for_root(self, wanted: set[str]) -> set[str]:
        """An overlay does not show what is mounted below it, so each mount needs one of its own."""
        possible = {path for path in wanted if within(path, "/run")}
        for path in self._mounts.keys() - {"/", *self._host_procs}:
            if any(within(path, top) for top in (self.workspace, *_REPLACED)):
                continue
            is_useful = any(within(path, top) for top in _SYSTEM) or _holds_any(path, wanted)
            if is_useful and self._can_have_overlay(path) and os.path.isdir(path):
                possible.add(path)
            else:
                self._read_only.add(path)
        chosen = {"/", *self._as_many_as_fit(possible, wanted)}
        # A read-only mount brings along those below it, so they need no mount of their own.
        both = chosen | self._read_only
        self._read_only = {path for path in self._read_only if _nearest(path, both) in chosen}
        return chosen

    def _for_user(self, wanted: set[str]) -> set[str]:
        """Without root, the kernel refuses an overlay of a directory with mounts below it.

        It would reveal what they hide. So such a directory is shown as an outline, and each of
        its subdirectories gets an overlay of its own.
        """
        self._read_only.add("/")
        wanted = {path for path in wanted if path != "/" and not within(path, "/dev")}
        pending = [path for path in wanted if not self._is_reached_through(path, wanted)]
        possible: set[str] = set()
        above_mounts = {above for path in self._mounts for above in ancestors(path)}
        while pending:
            if (path := pending.pop()) not in above_mounts:
                possible.add(path)
                continue
            try:
                modified, entries = _modified(path), list(os.scandir(path))
            except OSError:
                self._read_only.add(path)
                continue
            self._outlined[path] = modified
            for entry in entries:
                is_replaced = within(entry.path, self.workspace) or entry.path == self._stores
                if is_replaced or not entry.is_dir(follow_symlinks=False):
                    continue
                if self._can_have_overlay(entry.path) and os.access(entry.path, os.W_OK):
                    pending.append(entry.path)
                elif entry.path not in self._host_procs:
                    self._read_only.add(entry.path)
        return self._as_many_as_fit(possible - {self._stores}, wanted)

    def _can_have_overlay(self, path: str) -> bool:
        """A network or FUSE mount may hang, so it is tried only if it holds home or the like."""
        mount = self._mounts.get(path)
        return not mount or mount.is_ordinary or mount in self._wanted_mounts

    def _as_many_as_fit(self, paths: set[str], wanted: set[str]) -> set[str]:
        """Choose those nearest to the wanted directories, and make the others read-only."""

        def rank(path: str) -> tuple[bool, int, str]:
            return not _holds_any(path, wanted), -len(_nearest(path, wanted) or ""), path

        chosen = set(sorted(paths - self._refused.keys(), key=rank)[:_MAX_OVERLAYS])
        self._read_only |= paths - chosen
        return chosen

    def _is_reached_through(self, path: str, wanted: set[str]) -> bool:
        """Whether an overlay further up can take writes here.

        It must copy up each directory on the way, and cannot if the namespace lacks its owner.
        """
        outer = _nearest(path, wanted)
        while outer and path != outer:
            status = os.stat(path)
            if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                return False
            path = os.path.dirname(path)
        return bool(outer)

    def _is_read_only(self, path: str) -> bool:
        return self._place(path) in self._read_only

    def _place(self, path: str) -> str:
        """The mount of the sandbox that holds a path."""
        return path if path in self._places else _nearest(path, self._places) or "/"

    def _mount_points_in(self, directory: str) -> tuple[str, ...]:
        paths = (self.workspace, *self.mount_points)
        return tuple(path for path in paths if within(path, directory))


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
