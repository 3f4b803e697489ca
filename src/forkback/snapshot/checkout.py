"""Writes the difference of two trees into a real directory."""

import os
import stat
from contextlib import suppress

from forkback.snapshot import files
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, WHITEOUT, node_of


def patch_directory(store: Store, parent: int, old_id: bytes, new_id: bytes) -> None:
    """Make a directory that shows one node show another. What neither names is left alone."""
    for name, old, new in store.trees.differing(old_id, new_id):
        if new is None or not new.is_dir:
            files.remove(name, parent)
            if new and new != WHITEOUT:
                files.write_entry(store.objects, parent, name, new)
            continue
        afresh = new.opaque and not (old and old.opaque)
        with suppress(FileNotFoundError):
            if afresh or not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                files.remove(name, parent)
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        with files.directory(name, parent) as child:
            patch_directory(store, child, EMPTY if afresh else node_of(old), new.content)
            with suppress(OSError):  # It may be on a mount that is read-only at this level.
                files.set_attributes(child, new)
