"""Writes the difference of two trees into a real directory."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from forkback.sandbox.filler import Filler, filling
from forkback.snapshot import files, refusals
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, WHITEOUT, Entry, Listing, join, node_of

Shortcut = Callable[[int, bytes, Listing], Listing]
"""May create entries its own way, given their open directory and its path. Returns the rest."""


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


def _no_shortcut(parent: int, path: bytes, entries: Listing) -> Listing:
    return entries


def patch_directory(
    store: Store, root: int, old_id: bytes, new_id: bytes, *, shortcut: Shortcut = _no_shortcut
) -> None:
    """Update a directory from the old node to the new one. Names in neither are left alone."""
    with filling(store) as filler:
        _Patch(store, filler, Linker(root), shortcut).directory(root, b"", old_id, new_id)


@dataclass
class _Patch:
    store: Store
    filler: Filler
    linker: Linker
    shortcut: Shortcut

    def directory(
        self, parent: int, path: bytes, old_id: bytes, new_id: bytes, own: Entry | None = None
    ) -> None:
        """`own` has the attributes that the directory gets once it is filled."""
        entries: Listing = {}
        # Removals come first, because where case is ignored a new name may equal a removed one.
        changes = self.store.trees.differing(old_id, new_id)
        for name, old, new in sorted(changes, key=lambda each: each.new is not None):
            if new and new.is_dir:
                self._subdirectory(parent, name, join(path, name), old, new)
                continue
            if old or not new or new == WHITEOUT or new.hard_link:
                files.remove(name, parent)
            if new and new.hard_link:
                self._link(parent, name, path, new)
            elif new and new != WHITEOUT:
                entries[name] = new
        finish = partial(_try_attributes, own)
        self.filler.fill(parent, self.shortcut(parent, path, entries), finish)

    def _link(self, parent: int, name: bytes, path: bytes, entry: Entry) -> None:
        """The first of a file's names is written at once, as the others need it."""
        if not self.linker.link(parent, name, join(path, name), entry):
            for rest in self.shortcut(parent, path, {name: entry}).values():
                files.write_entry(self.store.objects, parent, name, rest)

    def _subdirectory(
        self, parent: int, name: bytes, path: bytes, old: Entry | None, new: Entry
    ) -> None:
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
            self.directory(child, path, EMPTY if afresh else node_of(old), new.content, new)


def _try_attributes(entry: Entry | None, directory: int) -> None:
    if entry:
        with suppress(OSError):  # It may be on a mount that is read-only at this level.
            files.set_attributes(directory, entry)
