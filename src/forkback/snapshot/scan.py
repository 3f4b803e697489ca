"""Reads a directory into a tree. A file unchanged since the last scan costs one `stat`."""

import os
import stat
from collections.abc import Callable

import msgspec

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.settings import MAX_BYTES, MAX_FILES
from forkback.snapshot import files, gitdir, hardlinks
from forkback.snapshot.mappings import Mappings
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, Entry, TreeEditor, join
from forkback.store.tables import Table, Variable

Progress = Callable[[int, int], None]
"""Takes the number of files and of bytes read so far."""

Marks = dict[bytes, files.Fingerprint | None]
decode_record = msgspec.msgpack.Decoder(tuple[bytes, Marks]).decode
"""Gives a directory's node id, and the fingerprint that each file had when it was read."""
encode_record = msgspec.msgpack.Encoder().encode
SMALL_WORKSPACE = 10_000
"""A scan of up to this many entries is quick, even if they must be read from the disk."""
_LONG_SCAN = 1000


def scan_workspace(
    store: Store,
    path: str,
    progress: Progress | None = None,
    *,
    for_branch: bool = False,
    if_long: Callable[[], None] | None = None,
) -> tuple[Entry, Notices]:
    """The workspace as it is now, and notices of what was left out. The caller holds a pin.

    With `for_branch`, each Git repository in it is made to work without the host's.
    """
    records = workspace_records(store)
    known = records.all()
    quota = _Quota(path)
    if not known and quota.check_ahead(store.stores) > _LONG_SCAN and if_long:
        if_long()
    with store.edit() as editor:
        scan = Scan(editor, known, os.stat(store.stores), quota, progress)
        with files.directory(path) as root:
            tree = scan.tree(root)
        if for_branch:
            tree = gitdir.made_whole(editor, tree, os.fsencode(path), scan.git_tops, scan.directory)
        else:  # The records of repositories outside the workspace have absolute paths, and stay.
            known = {place: record for place, record in known.items() if place[:1] != b"/"}
    if scan.learned or known:
        with store.database.transaction():
            records.update(scan.learned)
            records.remove(known)
            scanned_size(store).set(quota.files)
    return tree, describe_skipped(scan.skipped)


def workspace_records(store: Store) -> Table[bytes, bytes]:
    """What the last scan learned of each directory of the workspace, by path."""
    return Table(store.database, "scanned_directories", bytes)


def scanned_size(store: Store) -> Variable[int]:
    """How many entries the workspace had at the last scan."""
    return Variable(store.database, "workspace size", int)


def cached_nodes(store: Store) -> list[bytes]:
    """The directories that the next scan may reuse without reading them."""
    return [decode_record(record)[0] for record in workspace_records(store).all().values()]


def describe_skipped(skipped: dict[bytes, str]) -> Notices:
    if not skipped:
        return ()
    shown = [f"{path.decode(errors='replace')[:200]} ({why})" for path, why in skipped.items()]
    more = f" and {len(shown) - 5} more" if len(shown) > 5 else ""
    return (Notice("files-not-captured", f"Not captured: {', '.join(shown[:5])}{more}."),)


class _Quota:
    """Refuses a workspace that is larger than the user has allowed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._max_files, self._max_bytes = MAX_FILES.read(), MAX_BYTES.read()
        self.files = self.bytes = 0

    def charge(self, count: int, size: int) -> None:
        self.files += count
        self.bytes += size
        if self.files > self._max_files:
            raise self._refusal(f"{self._max_files:,.0f} files", MAX_FILES.name)
        if self.bytes > self._max_bytes:
            raise self._refusal(f"{self._max_bytes:,.0f} bytes", MAX_BYTES.name)

    def check_ahead(self, stores: str) -> int:
        """Count the entries before copying, so that a refusal is quick and leaves nothing."""
        pending = [self._path]
        while pending:
            try:
                with os.scandir(pending.pop()) as listing:
                    entries = [entry for entry in listing if entry.path != stores]
                pending += (entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
                size = sum(e.stat().st_size for e in entries if e.is_file(follow_symlinks=False))
            except OSError:
                continue  # The scan itself reports what cannot be read.
            self.charge(len(entries), size)
        count, self.files, self.bytes = self.files, 0, 0
        return count

    def _refusal(self, limit: str, setting: str) -> ForkbackError:
        return ForkbackError(
            f"{self._path} holds more than {limit}, the limit for a workspace. Run Forkback in a "
            f"project's directory (or name one with -C), or raise {setting}."
        )


class Scan:
    """One walk of a directory, which reuses the records of an earlier one to skip unchanged files.

    Records that it visits are removed from `known`, so those left are of deleted directories.
    """

    def __init__(
        self,
        editor: TreeEditor,
        known: dict[bytes, bytes] | None = None,
        excluded: os.stat_result | None = None,
        quota: _Quota | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._editor = editor
        self._known = {} if known is None else known
        self._excluded = excluded
        self._quota = quota
        self._progress = progress
        self._mappings = Mappings()
        self.learned: dict[bytes, bytes] = {}
        self.skipped: dict[bytes, str] = {}
        self.git_tops: list[bytes] = []
        """The directories that hold a `.git`."""
        self._names_by_inode: dict[tuple[int, int], list[bytes]] = {}

    def tree(self, root: int, status: os.stat_result | None = None) -> Entry:
        """The whole of an open directory. A file whose other names lie outside it is no link.

        The records hold no tags, since a directory's tags depend on what lies outside it.
        """
        tree = files.directory_entry(root, self.directory(root), status)
        linked = (paths for paths in self._names_by_inode.values() if len(paths) > 1)
        return hardlinks.link(self._editor, tree, linked)

    def directory(self, descriptor: int, path: bytes = b"") -> bytes:
        """The id of the node for an open directory, with each hard link as a separate file."""
        record = self._known.pop(path, None)
        node_id, old_marks = decode_record(record) if record else (EMPTY, {})
        marks: Marks = {}
        changes: dict[bytes, Entry | None] = {}
        size = 0
        for name in self._names_in(descriptor):
            try:
                status = os.lstat(name, dir_fd=descriptor)
                mark = files.fingerprint(status)
                if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                    inode = (status.st_dev, status.st_ino)
                    self._names_by_inode.setdefault(inode, []).append(join(path, name))
                if old_marks.get(name) == mark:
                    marks[name] = mark
                    size += status.st_size
                elif stat.S_ISDIR(status.st_mode):
                    changes[name] = self._subdirectory(descriptor, name, join(path, name), status)
                    marks[name] = None
                elif stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
                    self.skipped[join(path, name)] = "a device"
                else:
                    self._advance(1, status.st_size)
                    changes[name], settled = self._file(descriptor, name, join(path, name), status)
                    marks[name] = mark if settled else None
            except FileNotFoundError:
                continue
            except PermissionError:
                self.skipped[join(path, name)] = "permission denied"
        self._advance(len(marks) - len(changes), size)
        if b".git" in marks and path[:1] != b"/":
            self.git_tops.append(path)
        changes |= dict.fromkeys(old_marks.keys() - marks.keys())
        new_id = self._editor.edit(node_id, changes)
        if new_id != node_id or marks != old_marks or not record:
            self.learned[path] = encode_record((new_id, marks))
        return new_id

    def _names_in(self, descriptor: int) -> list[bytes]:
        """A large workspace may be out of the kernel's cache, so it is read in the disk's order."""
        if not (self._quota and self._quota.files > SMALL_WORKSPACE):
            return files.names_in(descriptor)
        with os.scandir(descriptor) as listing:
            return [os.fsencode(each.name) for each in sorted(listing, key=os.DirEntry.inode)]

    def _file(
        self, parent: int, name: bytes, path: bytes, status: os.stat_result
    ) -> tuple[Entry, bool]:
        """Store a file. Also return whether any later write is sure to change its fingerprint."""
        settled = files.is_settled(status) and not self._mappings.may_hold(parent, name, status)
        return files.read_entry(self._editor.batch, parent, name, status), settled

    def _subdirectory(
        self, parent: int, name: bytes, path: bytes, status: os.stat_result
    ) -> Entry | None:
        self._advance(1, 0)
        if self._excluded and os.path.samestat(status, self._excluded):
            return None
        if path.count(b"/") >= files.MAX_DEPTH:
            self.skipped[path] = f"nested more than {files.MAX_DEPTH} deep"
            return None
        with files.directory(name, parent) as descriptor:
            return files.directory_entry(descriptor, self.directory(descriptor, path), status)

    def _advance(self, count: int, size: int) -> None:
        if self._quota:
            self._quota.charge(count, size)
            if self._progress:
                self._progress(self._quota.files, self._quota.bytes)
