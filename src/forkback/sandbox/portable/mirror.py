"""A real directory that is kept equal to a tree, in both directions."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from forkback.sandbox.daemon.writers import Writers
from forkback.sandbox.portable.clone import Donor
from forkback.sandbox.portable.paths import LARGEST_TEXT, Paths, is_text, ties_to_its_place
from forkback.snapshot import files, refusals
from forkback.snapshot.checkout import patch_directory
from forkback.snapshot.scan import Scan, decode_record
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, Entry, TreeEditor

_ATTEMPTS = 3


class Index(Struct):
    """What a mirror knows of its files, so that it reads and writes only those that changed."""

    shown: Entry = EMPTY_DIRECTORY
    records: dict[bytes, bytes] = {}
    """For each directory, its node and its files' fingerprints at the last scan."""
    size: int = 0
    """The bytes in its files at that scan."""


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
            shortcut = partial(self._create, donors)
            patch_directory(self._store, root, old.content, tree.content, shortcut=shortcut)
            files.set_attributes(root, tree)
        self.known.shown = tree
        if old.content == EMPTY:
            self.read(Writers(), just_written=tree)

    def read(self, writers: Writers, *, just_written: Entry | None = None) -> Entry:
        """Store the directory as a tree. Each file costs a `stat`, and changed ones are read."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._read(writers, just_written)
            except OSError:  # A running process may have put one kind of file in another's place.
                continue
        return self._read(writers, just_written)

    def trees(self) -> tuple[Entry, Entry]:
        """The trees that it refers to. The records have their own, which lacks the hard links."""
        record = self.known.records.get(b"")
        return self.known.shown, Entry(stat.S_IFDIR, decode_record(record)[0] if record else EMPTY)

    def _read(self, writers: Writers, just_written: Entry | None) -> Entry:
        unvisited = dict(self.known.records)
        status = os.lstat(self.path)
        with (
            self._store.edit() as editor,
            _readable(None, os.fsencode(self.path), status),
            files.directory(self.path) as root,
        ):
            scan = _Scan(editor, unvisited, self._paths, writers, just_written)
            tree = scan.tree(root, status)
        kept = {path: each for path, each in self.known.records.items() if path not in unvisited}
        self.known, self.skipped = Index(tree, kept | scan.learned, scan.size), scan.skipped
        return tree

    def _create(
        self, donors: Sequence[Donor], parent: int, name: bytes, path: bytes, entry: Entry
    ) -> bool:
        objects, inward = self._store.objects, self._paths.inward
        if entry.is_link:
            files.write_entry(objects, parent, name, replace(entry, content=inward(entry.content)))
            return True
        if not (entry.is_file and entry.size):
            return False
        if entry.size <= LARGEST_TEXT and ties_to_its_place(path):
            data = objects.content(entry.content, entry.size)
            with files.created(name, parent, entry) as descriptor:
                files.write_all(descriptor, inward(data) if is_text(data) else data)
            return True
        return any(donor.give(parent, name, path, entry) for donor in donors)


class _Scan(Scan):
    """Stores text and symlinks with the workspace's path in place of the work directory's."""

    def __init__(
        self,
        editor: TreeEditor,
        known: dict[bytes, bytes],
        paths: Paths,
        writers: Writers,
        written: Entry | None,
    ) -> None:
        super().__init__(editor, known)
        self._outward = paths.outward
        self._writers = writers
        self._written = written
        self.size = 0

    def _advance(self, count: int, size: int) -> None:
        self.size += size

    def _file(
        self, parent: int, name: bytes, path: bytes, status: os.stat_result
    ) -> tuple[Entry, bool]:
        settled = files.is_settled(status)
        settled &= not self._writers.may_change_unseen(parent, name, status)
        if not ties_to_its_place(path) and (entry := self._editor.find(self._written, path)):
            return replace(entry, hard_link=b""), settled
        with _readable(parent, name, status):
            if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_TEXT:
                entry, _ = super()._file(parent, name, path, status)
                content = self._outward(entry.content) if entry.is_link else entry.content
                return replace(entry, content=content), settled
            with files.opened(name, parent) as descriptor:
                data = os.read(descriptor, status.st_size)
                told = self._outward(data) if is_text(data) else data
                content = self._editor.batch.put_content(told)
                entry = files.entry_from(status, content, len(told), descriptor=descriptor)
        # A translated file gets no fingerprint, so that no other branch clones the real paths.
        return entry, settled and told == data

    def _subdirectory(
        self, parent: int, name: bytes, path: bytes, status: os.stat_result
    ) -> Entry | None:
        with _readable(parent, name, status):
            return super()._subdirectory(parent, name, path, status)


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
