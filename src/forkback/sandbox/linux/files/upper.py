"""Reads what an overlay's upper directory has gained, and brings a tree up to date with it."""

import os
import stat
from dataclasses import dataclass, field

from msgspec.structs import replace

from forkback.sandbox.daemon.writers import (
    Writers,
    is_open_for_writing,
    stamps_mapped_writes,
    write_protect,
)
from forkback.sandbox.linux.files.links import Groups, Links, directories_of
from forkback.sandbox.linux.files.usage import weigh
from forkback.sandbox.linux.files.watch import Dirty, Watcher
from forkback.sandbox.linux.kernel import OVERLAY_OPAQUE, OVERLAY_REDIRECT
from forkback.snapshot import files
from forkback.snapshot.scan import Scan
from forkback.snapshot.tree import EMPTY, WHITEOUT, Entry, TreeEditor, Trees, join


@dataclass(slots=True)
class _Seen:
    """An upper directory as of the last read."""

    opaque: bool = False
    redirect: bytes | None = None
    children: "dict[bytes, _Seen | files.Fingerprint | None]" = field(default_factory=dict)


class Upper:
    """A file is read again unless its fingerprint shows that nothing can have written to it."""

    def __init__(
        self,
        path: str,
        host: bytes | None,
        tree: Entry,
        written: Groups,
        is_over_image: bool = False,
    ) -> None:
        """`host` is the host's directory that lies beneath the overlay, if one does.

        `written` are the linked files of the tree that the upper directory starts with. Over
        an image, which is not on the host to be asked, every deletion is taken to hide something.
        """
        self.links = Links(path, host, tree, written)
        self.path = path
        self.tree = tree
        self.weight = 0
        """The total cost of reading the changes so far, in the units of `weigh`."""
        self.skipped: dict[bytes, str] = {}
        self._mounted_at = self._merged = b""
        self._writers = Writers()
        self._host = host
        self._is_over_image = is_over_image
        self._lowest = tree
        self._initial_weight = sum(weigh(file.size) * len(paths) for file, paths in written.items())
        self._initial_weight += len(directories_of(written))
        self._seen = _Seen()
        self._watcher: Watcher | None = None

    def read(self, editor: TreeEditor, root: str, mounted_at: str, writers: Writers) -> Entry:
        """The tree as it is now. `root` leads to the root directory of the overlay's sandbox."""
        self._mounted_at = os.fsencode(mounted_at.rstrip("/"))
        self._merged, self._writers = os.fsencode(root + mounted_at), writers
        before, is_first = self.tree, not self._seen.children
        self._read(editor)
        if self.tree != before and self.links.rejoin(editor, self._merged, before, self.tree):
            self._read(editor)
        self.tree = self.links.retag(editor, before, self.tree)
        if is_first:  # The links written at mount time are no reason to make a layer.
            self.weight = max(self.weight - self._initial_weight, 0)
        return self.tree

    def forget(self) -> None:
        """Start again from the mounted tree, because what the last read made was not stored."""
        self.close()
        self.links.forget()
        self.tree, self._seen, self.weight = self._lowest, _Seen(), 0

    def restore_directory_times(self, trees: Trees) -> None:
        """CRIU briefly recreates each deleted but open file, which moves its directory's mtime."""
        top = os.fsencode(self.path)
        for place, folders, names, descriptor in os.fwalk(top):
            entry = trees.find(self._lowest, place[len(top) + 1 :])
            status = os.stat(descriptor)
            has_moved = entry and entry.mtime != status.st_mtime_ns
            if entry and has_moved and all(trees.child(entry, name) for name in folders + names):
                os.utime(descriptor, ns=(status.st_atime_ns, entry.mtime))

    def watch(self) -> None:
        """From the next read on, look only at the paths that may have changed."""
        self._watcher = self._watcher or Watcher(os.fsencode(self.path), self._merged)

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher = None

    def _read(self, editor: TreeEditor) -> None:
        dirty = self._watcher.changes() if self._watcher else None
        with files.directory(self.path) as top:
            node = self._directory(editor, top, b"", self.tree, self._seen, self._host, dirty)
            self.tree = replace(files.directory_entry(top, node), opaque=self.tree.opaque)

    def _directory(
        self,
        editor: TreeEditor,
        descriptor: int,
        path: bytes,
        before: Entry,
        seen: _Seen,
        host: bytes | None,
        dirty: Dirty | None,
    ) -> bytes:
        if dirty is None:
            if self._watcher:
                self._watcher.watch_directory(path)
            dirty = dict.fromkeys([*files.names_in(descriptor), *seen.children])
        changes: dict[bytes, Entry | None] = {}
        for name, below in dirty.items():
            try:
                status = os.lstat(name, dir_fd=descriptor)
            except FileNotFoundError:
                # It left no whiteout, so no lower layer holds this name.
                if seen.children.pop(name, False) is not False:
                    changes[name] = None
                continue
            if stat.S_ISDIR(status.st_mode):
                old = editor.child(before, name)
                place = (descriptor, name, join(path, name))
                new = self._subdirectory(
                    editor, *place, old, seen, host and join(host, name), below
                )
                if new != old:
                    changes[name] = new
                continue
            mark = files.fingerprint(status)
            is_held = self._follow(descriptor, name, join(path, name), status)
            if mark != seen.children.get(name):
                is_reliable = self._is_reliable(descriptor, name, join(path, name), status, is_held)
                self.weight += weigh(status.st_size) - (name in seen.children)
                seen.children[name] = mark if is_reliable else None
                if stat.S_ISCHR(status.st_mode):
                    hides = host and (self._is_over_image or os.path.lexists(join(host, name)))
                    changes[name] = WHITEOUT if hides else None
                else:
                    changes[name] = files.read_entry(editor.batch, descriptor, name, status)
                    self.links.record(join(path, name), status)
        return editor.edit(before.content, changes)

    def _follow(self, parent: int, name: bytes, path: bytes, status: os.stat_result) -> bool:
        """Make the next read notice a change to a file. Return whether it is open for writing."""
        if self._watcher and not stat.S_ISCHR(status.st_mode):  # All whiteouts share one inode.
            self._watcher.watch_file(path, status)
        may_be_held = bool(self._writers.pids) and stat.S_ISREG(status.st_mode)
        is_held = may_be_held and is_open_for_writing(parent, name)
        if is_held and self._watcher:
            self._watcher.revisit(path)
        return is_held

    def _is_reliable(
        self, parent: int, name: bytes, path: bytes, status: os.stat_result, is_held: bool
    ) -> bool:
        """Whether any write to a file from now on would change its fingerprint."""
        if not (files.is_settled(status) and stamps_mapped_writes()):
            return False
        if is_held and self._writers.may_be_writing(status):
            return False
        is_mapped = is_held and self._writers.may_map(self._mounted_at + b"/" + path, status)
        return not is_mapped or write_protect(parent, name, status)

    def _subdirectory(
        self,
        editor: TreeEditor,
        parent: int,
        name: bytes,
        path: bytes,
        old: Entry | None,
        siblings: _Seen,
        host: bytes | None,
        dirty: Dirty | None,
    ) -> Entry | None:
        if path.count(b"/") >= files.MAX_DEPTH:
            self.skipped[path] = f"nested more than {files.MAX_DEPTH} deep"
            return None
        with files.directory(name, parent) as descriptor:
            marks = {OVERLAY_OPAQUE, OVERLAY_REDIRECT}.intersection(os.listxattr(descriptor))
            values = {mark: os.getxattr(descriptor, mark) for mark in marks}
            opaque, redirect = values.get(OVERLAY_OPAQUE) == b"y", values.get(OVERLAY_REDIRECT)
            seen = siblings.children.get(name)
            if not (
                old
                and isinstance(seen, _Seen)
                and (seen.opaque, seen.redirect) == (opaque, redirect)
            ):
                is_copy_up = old and old.is_dir and name not in siblings.children
                seen = siblings.children[name] = _Seen(opaque, redirect)
                dirty = None
                self.weight += 1
                if redirect and not opaque:
                    old = Entry(stat.S_IFDIR, self._moved(editor, path), opaque=bool(host))
                elif opaque or not (old and is_copy_up):
                    old = Entry(stat.S_IFDIR, EMPTY, opaque=opaque and bool(host))
            shown = None if old.opaque else host
            node = self._directory(editor, descriptor, path, old, seen, shown, dirty)
            return replace(files.directory_entry(descriptor, node), opaque=old.opaque)

    def _moved(self, editor: TreeEditor, path: bytes) -> bytes:
        """A renamed directory keeps its contents in lower layers, so read it as commands see it."""
        scan = Scan(editor)
        with files.directory(self._merged + b"/" + path) as descriptor:
            node = scan.directory(descriptor, path)
        self.skipped |= scan.skipped
        self.weight += sum(map(len, scan.learned.values())) // 40
        return node
