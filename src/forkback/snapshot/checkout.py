"""Writes the difference of two trees into a real directory."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from forkback.snapshot import files, refusals
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, WHITEOUT, Entry, join, node_of

Shortcut = Callable[[int, bytes, bytes, Entry], bool]
"""May create an entry its own way, given its parent, name and path. Returns whether it did."""


class Linker:
    """Makes the later names of a file links to the first, while one tree is written."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._first_paths: dict[Entry, bytes] = {}

    def link(self, parent: int, name: bytes, path: bytes, entry: Entry) -> bool:
        """Return whether it made the name. If not, the caller must write the file there."""
        if not entry.hard_link or (first := self._first_paths.setdefault(entry, path)) == path:
            return False
        try:
            with files.parent_of(self._root, first) as (source, old):
                os.link(old, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
        except OSError:
            refusals.record("hard links")
            return False
        return True


def patch_directory(
    store: Store,
    parent: int,
    old_id: bytes,
    new_id: bytes,
    *,
    shortcut: Shortcut | None = None,
    path: bytes = b"",
    linker: Linker | None = None,
) -> None:
    """Update a directory from the old node to the new one. Names in neither are left alone."""
    linker = linker or Linker(parent)
    # Removals come first, because where case is ignored a new name may equal a removed one.
    changes = sorted(store.trees.differing(old_id, new_id), key=lambda each: each.new is not None)
    for name, old, new in changes:
        place = join(path, name)
        if new is None or not new.is_dir:
            files.remove(name, parent)
            if new is None or new == WHITEOUT or linker.link(parent, name, place, new):
                continue
            if not (shortcut and shortcut(parent, name, place, new)):
                files.write_entry(store.objects, parent, name, new)
            continue
        afresh = new.opaque and not (old and old.opaque)
        with suppress(FileNotFoundError):
            mode = os.lstat(name, dir_fd=parent).st_mode
            if afresh or not stat.S_ISDIR(mode):
                files.remove(name, parent)
            elif ~mode & stat.S_IRWXU:
                with suppress(OSError):
                    os.chmod(name, stat.S_IRWXU, dir_fd=parent, follow_symlinks=False)
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        with files.directory(name, parent) as child:
            shown = EMPTY if afresh else node_of(old)
            patch_directory(
                store, child, shown, new.content, shortcut=shortcut, path=place, linker=linker
            )
            with suppress(OSError):  # It may be on a mount that is read-only at this level.
                files.set_attributes(child, new)
