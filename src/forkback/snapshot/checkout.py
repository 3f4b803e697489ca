"""Writes the difference of two trees into a real directory."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from forkback.snapshot import files
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, WHITEOUT, Entry, join, node_of

Shortcut = Callable[[int, bytes, bytes, Entry], bool]
"""Takes a parent, a name, a path and an entry, and says whether it has created that itself."""


def patch_directory(
    store: Store,
    parent: int,
    old_id: bytes,
    new_id: bytes,
    *,
    shortcut: Shortcut | None = None,
    path: bytes = b"",
) -> None:
    """Make a directory that shows one node show another. What neither names is left alone."""
    # Removals first: where case is ignored, a name that goes may stand for one that comes.
    changes = sorted(store.trees.differing(old_id, new_id), key=lambda each: each.new is not None)
    for name, old, new in changes:
        if new is None or not new.is_dir:
            files.remove(name, parent)
            if new is None or new == WHITEOUT:
                continue
            if not (shortcut and shortcut(parent, name, join(path, name), new)):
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
                store, child, shown, new.content, shortcut=shortcut, path=join(path, name)
            )
            with suppress(OSError):  # It may be on a mount that is read-only at this level.
                files.set_attributes(child, new)
