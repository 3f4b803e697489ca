"""Reading and rewriting chosen paths of a real directory, without ever following a link."""

import os
import stat
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.snapshot import databases, files, overwrite, xattrs
from forkback.snapshot.merge import alike, real_changes
from forkback.snapshot.scan import Scan
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY_DIRECTORY, Change, Entry, TreeEditor, join, node_of
from forkback.store.disk import sync_file

INHERITED = -1
"""As an entry's owner, it says that the file takes its owner and ACL from its directory."""
_UNREAD = Entry(0)
"""Stands for something that only matters in that it keeps its directory from being empty."""
_MANY_FILES = 500
"""Past this, one sync of everything is quicker than one for each file."""


class Links(NamedTuple):
    """What became of the rewritten files that had other hard links."""

    followed: list[bytes]
    """Other names of these changed with them."""
    parted: list[bytes]
    """These are now separate files."""


def _is_dir(entry: Entry | None) -> bool:
    return bool(entry and entry.is_dir)


class Directory:
    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self._path = path

    def read(self, old: Entry, new: Entry) -> Entry:
        """A tree of what is now at the paths where `old` and `new` differ.

        It has the whole of each database that one of those paths belongs to.
        """
        with self._open(b"") as root, self._store.edit() as editor:
            return replace(EMPTY_DIRECTORY, content=self._read(editor, root, b"", old, new))

    def rewrite(self, before: Entry, after: Entry, groups: Sequence[Sequence[bytes]] = ()) -> Links:
        """Turn what `read` gave into `after`, and put it on the disk.

        New content is written under temporary names first, so a full disk changes nothing. Only a
        file that must keep its inode is written in place, after all the others. A new file becomes
        a hard link if one of the `groups` of paths has it together with an equal file.
        """
        changes = list(real_changes(self._store.trees, before, after))
        # One `sync` of the whole machine is quicker for many files, but only Linux waits for it.
        many = len(changes) > _MANY_FILES and sys.platform == "linux"
        in_place, links = self._choose_in_place(changes)
        kept = {change.path for names in in_place for change in names}
        replaced = [change for change in changes if change.path not in kept]
        for change in replaced:
            if change.new and not change.new.is_dir:
                self._stage(before, change, sync=not many)
        if many:
            os.sync()
        for change in changes:
            self._check_untouched(change)
        for change in reversed(replaced):
            self._clear(change)
        for change in replaced:
            self._place(before, change)
        for (path, old, new), *_ in in_place:
            assert old and new
            with self._parent(path) as (directory, name):
                _expect(old, path, directory, name)
                overwrite.overwrite(self._store.objects, name, directory, old, new)
        self._link(before, [change for change in changes if not change.old], groups)
        for path, old, new in reversed(changes):  # This comes last, as a mode may forbid writing.
            if new and new.is_dir:
                with self._open(path) as directory:
                    if not _is_dir(old):
                        _set_xattrs(directory, new)
                    os.fchmod(directory, stat.S_IMODE(new.mode))
        self._sync_directories(after, changes, many)
        return links

    def remove_staged(self, before: Entry, after: Entry) -> None:
        """Take away the temporary files of a `rewrite` that did not finish."""
        for change in real_changes(self._store.trees, before, after):
            place, name = self._staging(before, change.path)
            with suppress(FileNotFoundError, NotADirectoryError), self._open(place) as directory:
                os.lstat(name, dir_fd=directory)  # On a read-only disk, any unlink is refused.
                os.unlink(name, dir_fd=directory)

    def _read(
        self, editor: TreeEditor, directory: int, path: bytes, old: Entry | None, new: Entry | None
    ) -> bytes:
        listing = {} if _is_dir(new) else dict.fromkeys(files.names_in(directory), _UNREAD)
        changes = list(editor.differing(node_of(old), node_of(new)))
        related = {member for change in changes for member in databases.family(change.path)}
        related -= {change.path for change in changes}
        if any(each.old is None for each in changes) and any(each.new is None for each in changes):
            # Where case is ignored, a file that is to be renamed would be found under both names.
            names = set(files.names_in(directory))
            changes = [each for each in changes if each.path in names]
        wanted = {name: Change(name, None, None) for name in related if _is_file(name, directory)}
        wanted |= {change.path: change for change in changes}
        for name, was, now in wanted.values():
            with self._naming(join(path, name)), suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=directory)
                if not stat.S_ISDIR(status.st_mode):
                    listing[name] = files.read_entry(editor.batch, directory, name, status)
                    continue
                with files.directory(name, directory) as inner:
                    if databases.folder_marker(editor, (was, now)):
                        below = Scan(editor).directory(inner)
                    else:
                        below = self._read(editor, inner, join(path, name), was, now)
                    listing[name] = files.directory_entry(inner, below, status)
        return editor.build(listing)

    def _choose_in_place(self, changes: list[Change]) -> tuple[list[list[Change]], Links]:
        """The changes to each file that keeps its inode, one for each of its names."""
        by_inode: dict[tuple[int, int, int], list[Change]] = defaultdict(list)
        in_place, links = [], Links([], [])
        for change in changes:
            path, old, new = change
            if not (old and new and old.is_file and new.is_file):
                continue
            with suppress(FileNotFoundError), self._parent(path) as (directory, name):
                status = os.lstat(name, dir_fd=directory)
                if overwrite.is_needed(path, status) and overwrite.is_possible(
                    name, directory, status, new
                ):
                    by_inode[status.st_dev, status.st_ino, status.st_nlink].append(change)
                elif status.st_nlink > 1:
                    links.parted.append(path)
        for (_, _, name_count), names in by_inode.items():
            if all(alike(change.new, names[0].new) for change in names):
                in_place.append(names)
                if name_count > len(names):
                    links.followed.append(names[0].path)
            else:
                links.parted.extend(change.path for change in names)
        return in_place, links

    def _link(self, before: Entry, added: list[Change], groups: Sequence[Sequence[bytes]]) -> None:
        """A copy holds the same bytes, so it stays where the filesystem refuses a link."""
        new_files = {change.path: change for change in added}
        for group in groups:
            first, *others = sorted(group, key=lambda path: path in new_files)
            for path in filter(new_files.__contains__, others):
                place, staged = self._staging(before, path)
                with (
                    suppress(OSError),
                    self._parent(first) as (source, first_name),
                    self._parent(path) as (directory, name),
                    self._open(place) as staging,
                    self._store.objects.batch() as batch,
                ):
                    status = os.lstat(first_name, dir_fd=source)
                    found = files.read_entry(batch, source, first_name, status)
                    if found.is_file and alike(found, new_files[path].new):
                        os.link(first_name, staged, src_dir_fd=source, dst_dir_fd=staging)
                        os.rename(staged, name, src_dir_fd=staging, dst_dir_fd=directory)

    def _staging(self, before: Entry, path: bytes) -> tuple[bytes, bytes]:
        """The nearest directory above a path that exists already, and a name to use in it."""
        place = os.path.dirname(path)
        while not _is_dir(self._store.trees.find(before, place)):
            place = os.path.dirname(place)
        return place, b".forkback-%s.tmp" % sha256(path).hexdigest()[:16].encode()

    def _stage(self, before: Entry, change: Change, *, sync: bool) -> None:
        path, old, new = change
        assert new
        place, name = self._staging(before, path)
        with self._naming(path), self._open(place) as directory:
            owner = _owner(old if old and not old.is_dir else new, directory)
            if new.is_link:
                os.symlink(new.content, name, dir_fd=directory)
                _give(name, directory, owner)
                return
            with files.opened(name, directory, files.CREATE) as descriptor:
                files.write_content(self._store.objects, descriptor, new.content, new.size)
                # Set-id rights must not pass to another owner.
                permitted = 0o7777 if _give(name, directory, owner) else 0o777
                if old and old.is_file:
                    _copy_labels(os.path.basename(path), directory, descriptor)
                _set_xattrs(descriptor, new)
                os.fchmod(descriptor, new.mode & permitted)
                if sync:
                    sync_file(descriptor)

    def _check_untouched(self, change: Change) -> None:
        """A new name is checked only in its turn: it may be another spelling of one that goes."""
        if change.old and not change.old.is_dir:
            try:
                with self._parent(change.path) as (directory, name):
                    _expect(change.old, change.path, directory, name)
            except (FileNotFoundError, NotADirectoryError):
                raise _changed(change.path) from None

    def _clear(self, change: Change) -> None:
        """Remove what a rename cannot replace."""
        path, old, new = change
        if old and (new is None or old.is_dir != new.is_dir):
            with self._parent(path) as (directory, name):
                if old.is_dir:
                    os.rmdir(name, dir_fd=directory)
                else:
                    _expect(old, path, directory, name)
                    os.unlink(name, dir_fd=directory)

    def _place(self, before: Entry, change: Change) -> None:
        path, old, new = change
        if new is None or (new.is_dir and _is_dir(old)):
            return
        with self._parent(path) as (directory, name):
            if new.is_dir:
                os.mkdir(name, stat.S_IMODE(new.mode) | 0o700, dir_fd=directory)
                _give(name, directory, _owner(new, directory))
            else:
                place, staged = self._staging(before, path)
                with self._open(place) as source:
                    _expect(None if _is_dir(old) else old, path, directory, name)
                    os.rename(staged, name, src_dir_fd=source, dst_dir_fd=directory)

    def _sync_directories(self, after: Entry, changes: list[Change], many: bool) -> None:
        if many:
            os.sync()
            return
        for path in {os.path.dirname(change.path) for change in changes}:
            if _is_dir(self._store.trees.find(after, path)):
                with suppress(PermissionError), self._open(path) as directory:
                    sync_file(directory)

    @contextmanager
    def _open(self, path: bytes) -> Iterator[int]:
        with files.directory(self._path) as root, files.directory_below(root, path) as directory:
            yield directory

    @contextmanager
    def _parent(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        with self._naming(path), self._open(os.path.dirname(path)) as directory:
            yield directory, os.path.basename(path)

    @contextmanager
    def _naming(self, path: bytes) -> Iterator[None]:
        """Have an error name the whole path, instead of one part or a temporary name."""
        try:
            yield
        except OSError as error:
            if not isinstance(error.filename, str):
                error.filename = os.path.join(self._path, os.fsdecode(path))
            raise


def _expect(old: Entry | None, path: bytes, directory: int, name: bytes) -> None:
    """Asked again just before each file is replaced, as writing many takes seconds."""
    try:
        status = os.lstat(name, dir_fd=directory)
        found = (status.st_mode, status.st_mtime_ns)
    except FileNotFoundError:
        found = None
    if found != (old and (old.mode, old.mtime)):
        raise _changed(path)


def _changed(path: bytes) -> ForkbackError:
    shown = path.decode(errors="backslashreplace")
    return ForkbackError(f"{shown} changed just as it was to be written. Try again.")


def _is_file(name: bytes, directory: int) -> bool:
    try:
        return stat.S_ISREG(os.lstat(name, dir_fd=directory).st_mode)
    except OSError:
        return False


def _owner(entry: Entry, directory: int) -> tuple[int, int]:
    """An apply by root leaves a user's project in that user's hands."""
    if entry.uid != INHERITED:
        return entry.uid, entry.gid
    status = os.fstat(directory)
    return status.st_uid, status.st_gid


def _give(name: bytes, directory: int, owner: tuple[int, int]) -> bool:
    try:
        os.chown(name, *owner, dir_fd=directory, follow_symlinks=False)
    except OSError:
        return False
    return True


def _set_xattrs(descriptor: int, entry: Entry) -> None:
    inherited = xattrs.read(descriptor) if entry.uid == INHERITED else ()
    xattrs.write(descriptor, inherited + entry.xattrs)


def _copy_labels(name: bytes, directory: int, target: int) -> None:
    """Carry over the attributes that no snapshot holds, such as an SELinux label or an NFS ACL."""
    if sys.platform == "linux":
        with suppress(OSError), files.opened(name, directory) as source:
            for label in map(os.fsencode, os.listxattr(source)):
                if not xattrs.is_kept(label):
                    with suppress(OSError):
                        os.setxattr(target, label, os.getxattr(source, label))
