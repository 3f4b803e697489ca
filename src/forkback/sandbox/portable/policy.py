"""Which of a branch's permissions this system can enforce, and the rules that enforce them."""

import os
import sys
from functools import cache
from typing import NamedTuple

from forkback.sandbox.pathnames import ancestors, within
from forkback.sandbox.portable import landlock
from forkback.sandbox.portable.paths import Paths
from forkback.trace.permissions import LIMITS, Access, Permissions

NO_CONFINEMENT = "this system has neither Landlock (Linux 5.13 or later) nor Seatbelt"

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm", "dri", "kfd")


class System(NamedTuple):
    has_seatbelt: bool = False
    landlock: int = 0
    """The version of Landlock's interface, or 0 if the kernel has none."""

    @property
    def confines(self) -> bool:
        return self.has_seatbelt or bool(self.landlock)


@cache
def this_system() -> System:
    return System(sys.platform == "darwin", landlock.version())


def unenforced(system: System, permissions: Permissions, workspace: str) -> tuple[str, ...]:
    gaps = [f"{name}, as it has no limits" for name in LIMITS if permissions.limit(name)]
    for path, access in permissions.rules(defaults=False).items():
        if why := _path_gap(system, permissions, workspace, path):
            gaps.append(f"{access.name.replace('_', '-')} {path}, as {why}")
    if permissions.network is not None and (why := _network_gap(system, permissions)):
        gaps.append(f"the network, as {why}")
    return tuple(gaps)


def path_rules(
    system: System, permissions: Permissions, workspace: str, stores: str, paths: Paths
) -> dict[str, Access]:
    """The access to real paths, outer ones first. The longest rule that holds a path wins."""
    rules = {"/": Access.read_only}
    for path, access in permissions.rules().items():
        if not within(path, workspace):
            if path != "/" and not within(path, stores):
                rules[path] = min(access, Access.read_only)
        elif system.has_seatbelt or not _is_an_island(permissions, workspace, path):
            rules[paths.files + path.removeprefix(workspace)] = access
    if not system.has_seatbelt:
        graphics = [name for name in os.listdir("/dev") if name.startswith("nvidia")]
        rules["/dev"] = Access.hidden
        rules |= {f"/dev/{name}": Access.read_write for name in (*_DEVICES, *graphics)}
    # The user's workspace is hidden too. A path that escapes translation must fail, because it
    # would otherwise read files that lack the branch's changes.
    rules |= dict.fromkeys((workspace, stores), Access.hidden)
    rules |= dict.fromkeys((paths.temporary, paths.cache), Access.read_write)
    rules[paths.files] = permissions.access(workspace)
    return dict(sorted(rules.items()))


def _path_gap(system: System, permissions: Permissions, workspace: str, path: str) -> str:
    access = permissions.access(path)
    if access is Access.read_write:
        is_near = within(path, workspace) or within(workspace, path)
        return "" if is_near else "only the workspace and $TMPDIR can be written"
    if access is Access.hidden and path == "/":
        return "commands need the system's programs"
    if system.has_seatbelt:
        return ""
    if not system.landlock:
        return NO_CONFINEMENT
    if _is_an_island(permissions, workspace, path):
        return "Landlock cannot guard a path inside a writable folder"
    if system.landlock < landlock.STOPS_TRUNCATION:
        return "files can be truncated before Linux 6.2"
    if access is Access.hidden and not os.path.isfile(path):
        return "Landlock leaves the names in it visible"
    return ""


def _network_gap(system: System, permissions: Permissions) -> str:
    if system.has_seatbelt:
        return ""
    if not system.landlock:
        return NO_CONFINEMENT
    if permissions.hosts:
        return "a program can go round the proxy (only `none` holds)"
    return "" if landlock.can_close_network() else "there is no filter for this processor"


def _is_an_island(permissions: Permissions, workspace: str, path: str) -> bool:
    """Whether it has less access than a writable folder around it. Landlock only adds rights."""
    if permissions.access(path) is Access.read_write:
        return False
    folders = (folder for folder in ancestors(path) if within(folder, workspace))
    return any(permissions.access(folder) is Access.read_write for folder in folders)
