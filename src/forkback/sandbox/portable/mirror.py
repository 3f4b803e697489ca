"""A real directory that is kept equal to a tree, in both directions."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from forkback.sandbox.checkout import patch_directory
from forkback.sandbox.daemon.writers import Writers
from forkback.sandbox.portable.clone import Donor
from forkback.sandbox.portable.paths import LARGEST_TEXT, Paths, ties_to_its_place
from forkback.sandbox.portable.sieve import Folder, sift
from forkback.snapshot import files, refusals
from forkback.snapshot.lines import is_binary
from forkback.snapshot.scan import Marks, Scan, decode_record, encode_record
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, Entry, Listing, TreeEditor, join

_ATTEMPTS = 3


class Index(Struct):
    """What a mirror knows of its files, so that it reads and writes only those that changed."""

    shown: Entry = EMPTY_DIRECTORY
    records: dict[bytes, bytes] = {}
    """For each directory, its node and its files' fingerprints at the last scan."""
    size: int = 0
    """The bytes in its files at that scan."""
    folders: dict[bytes, Folder] = {}
    """The directories below the root that would show any change by their fingerprints."""


class Mirror:
    def __init__(self, store: Store, paths: Paths, path: str, known: Index) -> None:
        self._store = store
        self._paths = paths
        self.path = path
        self.known = known
        self.skipped: dict[bytes, str] = {}
        """What the last scan could not store."""
        self.refused: set[str] = set()
        """What files could not be given when they were written."""

    def show(self, tree: Entry, donors: Sequence[Donor] = ()) -> None:
        """Make the directory hold a tree, by writing only what differs from the last one."""
        if tree == (old := self.known.shown):
            return
        os.chmod(self.path, stat.S_IRWXU)
        with refusals.collecting(self.refused), files.directory(self.path) as root:
            shortcut = partial(self._create_some, donors)
            patch_directory(self._store, root, old.content, tree.content, shortcut=shortcut)
            if old.content == EMPTY:
                known = Index(tree)
                with self._store.edit() as editor:
                    _index(known, editor, root, b"", tree.content)
                self.known = known
            files.set_attributes(root, tree)
        self.known.shown = tree

    def read(self, writers: Writers) -> Entry:
        """Store the directory as a tree. Each file costs a `stat`, and changed ones are read."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._read(writers)
            except OSError:  # A running process may have put one kind of file in another's place.
                continue
        return self._read(writers)

    def trees(self) -> tuple[Entry, Entry]:
        """The trees that it refers to. The records have their own, which lacks the hard links."""
        record = self.known.records.get(b"")
        return self.known.shown, Entry(stat.S_IFDIR, decode_record(record)[0] if record else EMPTY)

    def _read(self, writers: Writers) -> Entry:
        known, unvisited = self.known, dict(self.known.records)
        status = os.lstat(self.path)
        with (
            self._store.edit() as editor,
            _readable(None, os.fsencode(self.path), status),
            files.directory(self.path) as root,
        ):
            sizes = sift(self._store, root, known.records, known.folders)
            unchanged = {path: known.folders[path] for path in sizes}
            scan = _Scan(editor, unvisited, self._paths, writers, unchanged)
            tree = scan.tree(root, status)
        for path in sorted(unchanged):  # The scan did not go down into these, and they stay.
            if path in scan.passed_over or path.rpartition(b"/")[0] in scan.passed_over:
                scan.passed_over.add(path)
                scan.folders[path] = unchanged[path]
                scan.size += sizes[path]
                del unvisited[path]
        kept = {path: each for path, each in known.records.items() if path not in unvisited}
        self.known = Index(tree, kept | scan.learned, scan.size, scan.folders)
        self.skipped = scan.skipped
        return tree

    def _create_some(
        self, donors: Sequence[Donor], parent: int, path: bytes, entries: Listing
    ) -> Listing:
        """Create the entries that need their paths translated, and those that can be cloned."""
        objects, inward = self._store.objects, self._paths.inward
        donors = [donor for donor in donors if donor.can_clone]
        rest = {}
        for name, entry in entries.items():
            place = join(path, name)
            if entry.is_link:
                rest[name] = replace(entry, content=inward(entry.content))
            elif not (entry.is_file and entry.size):
                rest[name] = entry
            elif entry.size <= LARGEST_TEXT and ties_to_its_place(place):
                data = objects.content(entry.content, entry.size)
                real = data if is_binary(data) else inward(data)
                files.remove(name, parent)
                files.write_entry(objects, parent, name, entry, real)
            elif not (donors and any(each.give(parent, name, place, entry) for each in donors)):
                rest[name] = entry
        return rest


def _index(known: Index, editor: TreeEditor, directory: int, path: bytes, node_id: bytes) -> bytes:
    """Learn what a scan would of a directory that was just written, without reading its files.

    Return the id of its node in the records, where each hard link is a separate file.
    """
    listing, writers = editor.listing(node_id), Writers()
    # The sieve wants the directory's own order. The next scan drops any name that was refused.
    marks: Marks = dict.fromkeys([*files.names_in(directory), *listing])
    changes = {}
    for name, entry in listing.items():
        place = join(path, name)
        try:
            status = os.lstat(name, dir_fd=directory)
        except FileNotFoundError:
            continue
        if entry.is_dir:
            is_settled = files.is_settled(status)
            with _readable(directory, name, status), files.directory(name, directory) as inner:
                below = _index(known, editor, inner, place, entry.content)
            changes[name] = replace(entry, content=below)
            if is_settled:
                known.folders[place] = Folder(files.fingerprint(status), changes[name])
            continue
        known.size += status.st_size
        if entry.hard_link:
            changes[name] = replace(entry, hard_link=b"")
        if _is_reliable(writers, directory, name, status) and not ties_to_its_place(place):
            marks[name] = files.fingerprint(status)
    node_id = editor.edit(node_id, changes)
    known.records[path] = encode_record((node_id, marks))
    return node_id


def _is_reliable(writers: Writers, parent: int, name: bytes, status: os.stat_result) -> bool:
    """Whether any write to a file from now on would change its fingerprint."""
    return files.is_settled(status) and not writers.may_change_unseen(parent, name, status)


class _Scan(Scan):
    """Stores text and symlinks with the workspace's path in place of the work directory's."""

    def __init__(
        self,
        editor: TreeEditor,
        known: dict[bytes, bytes],
        paths: Paths,
        writers: Writers,
        unchanged: Mapping[bytes, Folder],
    ) -> None:
        super().__init__(editor, known)
        self._outward = paths.outward
        self._writers = writers
        self._unchanged = unchanged
        self.passed_over: set[bytes] = set()
        self.folders: dict[bytes, Folder] = {}
        self.size = 0

    def _advance(self, count: int, size: int) -> None:
        self.size += size

    def _file(
        self, parent: int, name: bytes, path: bytes, status: os.stat_result
    ) -> tuple[Entry, bool]:
        settled = _is_reliable(self._writers, parent, name, status)
        with _readable(parent, name, status):
            if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_TEXT:
                entry = files.read_entry(self._editor.batch, parent, name, status)
                content = self._outward(entry.content) if entry.is_link else entry.content
                return replace(entry, content=content), settled
            with files.opened(name, parent) as descriptor:
                data = os.read(descriptor, status.st_size)
                told = data if is_binary(data) else self._outward(data)
                content = self._editor.batch.put_content(told)
                entry = files.entry_from(status, content, len(told), descriptor=descriptor)
        # A translated file gets no fingerprint, so that no other branch clones the real paths.
        return entry, settled and told == data

    def _subdirectory(
        self, parent: int, name: bytes, path: bytes, status: os.stat_result
    ) -> Entry | None:
        mark, is_settled = files.fingerprint(status), files.is_settled(status)
        if (folder := self._unchanged.get(path)) and folder.mark == mark:
            self.passed_over.add(path)
            return folder.entry
        skipped_before = len(self.skipped)
        with _readable(parent, name, status):
            entry = super()._subdirectory(parent, name, path, status)
        if entry and is_settled and len(self.skipped) == skipped_before:
            self.folders[path] = Folder(mark, entry)
        return entry


@contextmanager
def _readable(parent: int | None, name: bytes, status: os.stat_result) -> Iterator[None]:
    """Give the owner read access for the length of the block, if the mode denies it."""
    mode = stat.S_IMODE(status.st_mode)
    needed = stat.S_IRUSR | (stat.S_IXUSR if stat.S_ISDIR(status.st_mode) else 0)
    if mode & needed == needed or stat.S_ISLNK(status.st_mode) or os.geteuid() == 0:
        yield
        return
    os.chmod(name, mode | needed, dir_fd=parent, follow_symlinks=False)
    try:
        yield
    finally:
        os.chmod(name, mode, dir_fd=parent, follow_symlinks=False)
