"""The host's mounts, read from the kernel's table alone, as touching a dead mount can hang."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from forkback.sandbox.pathnames import ancestors, within

_ESCAPE = re.compile(r"\\([0-7]{3})")
_LOCAL = frozenset(
    ("ext2", "ext3", "ext4", "xfs", "btrfs", "bcachefs", "f2fs", "jfs", "zfs", "tmpfs", "ramfs")
)


class HostMount(NamedTuple):
    id: str
    parent_id: str
    device: str
    root: str
    """The directory of its filesystem that it shows. It is "/" unless this is a bind mount."""
    path: str
    filesystem: str
    is_writable: bool

    @property
    def is_ordinary(self) -> bool:
        """Whether it holds writable files on this machine, with no server that could hang."""
        return self.is_writable and self.filesystem in _LOCAL


class MountTable(dict[str, HostMount]):
    """The mounts by path, without those that a later mount has hidden."""

    def __init__(self, mountinfo: str) -> None:
        # A path may hold any line separator but the newline, so `splitlines` would not do.
        mounts = [_parse(line) for line in mountinfo.split("\n") if line]
        super().__init__((mount.path, mount) for mount in _visible(mounts))

    def holder(self, path: str) -> HostMount:
        """The mount that a path lies in."""
        return next(self[above] for above in (path, *ancestors(path)) if above in self)

    def way_down(self, directory: str, path: str) -> str:
        """The relative path from a directory to a path below it on one filesystem, or "".

        It compares their places on the disk, as overlayfs does, so bind mounts cannot mislead it.
        """
        (device, outer), (other_device, inner) = map(self._on_disk, (directory, path))
        is_below = device == other_device and within(inner, outer)
        return os.path.relpath(inner, outer) if is_below else ""

    def _on_disk(self, path: str) -> tuple[str, str]:
        mount = self.holder(path)
        inside = os.path.join(mount.root, os.path.relpath(path, mount.path))
        return mount.device, os.path.normpath(inside)


def _parse(line: str) -> HostMount:
    fields = line.split(" ")
    root, path = (_ESCAPE.sub(lambda octal: chr(int(octal[1], 8)), text) for text in fields[3:5])
    filesystem = fields[fields.index("-") + 1]
    return HostMount(fields[0], fields[1], fields[2], root, path, filesystem, fields[5][:2] == "rw")


def _visible(mounts: list[HostMount]) -> Iterator[HostMount]:
    """Parents come first, so a mount that lies right on top of its parent takes its place."""
    ids = {mount.id for mount in mounts}
    children: dict[str | None, dict[str, HostMount]] = defaultdict(dict)
    for mount in mounts:
        has_parent = mount.parent_id in ids and mount.parent_id != mount.id
        children[mount.parent_id if has_parent else None][mount.path] = mount
    pending = [children[None]]
    while pending:
        siblings = pending.pop()
        for path, mount in siblings.items():
            if not any(above in siblings for above in ancestors(path)):
                yield mount
                pending.append(children[mount.id])
