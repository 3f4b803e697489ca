"""Temporary bare repositories, in which the host's Git can work on what a branch recorded.

Only data is copied: objects, refs, logs and the index. The configuration is written here, so no
hook, filter or setting of the branch can run on the host.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from forkback.snapshot import files, gitdir
from forkback.snapshot.git import Git
from forkback.snapshot.scan import Scan
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry, Trees, join, node_of

_DATA = (b"HEAD", b"index", b"refs", b"packed-refs", b"reftable", b"logs", b"shallow")
_FORMATS = {"objectformat": "sha256", "refstorage": "reftable"}
_ISOLATED = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_NO_REPLACE_OBJECTS": "1",
}


def checkouts(trees: Trees, repository: Entry | None) -> list[bytes]:
    """The directories in a repository that have a HEAD: itself, and one for each worktree."""
    linked = trees.listing(node_of(trees.child(repository, b"worktrees")))
    return [b"", *(b"worktrees/" + name for name in linked if trees.child(linked[name], b"HEAD"))]


def object_files(trees: Trees, old: Entry | None, new: Entry | None) -> dict[bytes, Entry]:
    """The loose objects and packs that one repository has and another lacks, by path.

    Bitmaps and indexes of several packs are caches that only fit their own repository.
    """
    changes = trees.changes(trees.child(old, b"objects"), trees.child(new, b"objects"), b"objects")
    return {
        path: entry
        for path, had, entry in changes
        if entry and entry.is_file and not had and _is_object_file(path)
    }


def _is_object_file(path: bytes) -> bool:
    directory, _, name = path.removeprefix(b"objects/").partition(b"/")
    if directory == b"pack" and b"/" not in name:
        return name.endswith((b".pack", b".idx", b".promisor", b".mtimes")) and name[:1] != b"."
    return len(directory) == 2 and name.isalnum()


class Scratch:
    """One side's repository. Objects that Git adds go to its own directory."""

    def __init__(self, store: Store, path: bytes, repository: Entry, pool: bytes) -> None:
        self._store = store
        self.path = path
        self.entry = repository
        for name in (b"refs", b"objects/info"):
            os.makedirs(os.path.join(path, name))
        self.write(b"objects/info/alternates", pool + b"\n")
        for checkout in checkouts(store.trees, repository):
            directory = store.trees.find(repository, checkout)
            for name, entry in store.trees.listing(node_of(directory)).items():
                if name in _DATA or name.startswith(b"sharedindex."):
                    self.copy(join(checkout, name), entry)
            if checkout:
                self.write(join(checkout, b"commondir"), b"../..\n")
        self._configure()

    def git(self, checkout: bytes = b"") -> Git:
        directory = os.path.join(self.path, checkout)
        return Git(directory, GIT_DIR=os.fsdecode(directory), **_ISOLATED)

    def setting(self, key: str) -> str:
        """A value from the branch's own configuration, which is parsed and never obeyed."""
        file = os.fsdecode(self.path + b"/recorded-config")
        return Git(b"/", **_ISOLATED).line("config", "--file", file, "--no-includes", key)

    def copy(self, path: bytes, entry: Entry) -> None:
        """Write files and directories. A link could lead Git to the host's files."""
        for place, _, found in [(path, None, entry), *self._store.trees.changes(None, entry, path)]:
            if found and found.is_file:
                _write_file(self._store, self.path, place, found)

    def write(self, path: bytes, data: bytes) -> None:
        with open(_place(self.path, path), "wb") as file:
            file.write(data)

    def read(self) -> Entry:
        with self._store.edit() as editor, files.directory(self.path) as root:
            return Entry(EMPTY_DIRECTORY.mode, Scan(editor).directory(root))

    def _configure(self) -> None:
        recorded = gitdir.read(self._store.objects, self._store.trees.child(self.entry, b"config"))
        self.write(b"recorded-config", recorded)
        config = "[core]\nrepositoryformatversion=1\nbare=true\nlogAllRefUpdates=true\n"
        for key, value in _FORMATS.items():
            if value.encode() in recorded and self.setting(f"extensions.{key}") == value:
                config += f"[extensions]\n{key}={value}\n"
        self.write(b"config", config.encode())


class Scratches:
    """Makes scratch repositories that share the objects of one."""

    def __init__(self, store: Store, root: bytes, repository: Entry, host: Git) -> None:
        self._store = store
        self._root = root
        self._pooled = repository
        self._count = 0
        found = os.fsencode(host.line("rev-parse", "--git-path", "objects"))
        on_host = os.path.join(host.directory, found) if found else b""
        os.mkdir(root + b"/objects")
        folders: dict[bytes, dict[bytes, Entry]] = defaultdict(dict)
        for path, entry in object_files(store.trees, None, repository).items():
            _, folder, name = path.split(b"/")
            folders[folder][name] = entry
        for folder, entries in folders.items():
            self._pool(b"objects/" + folder, entries, on_host and join(on_host, folder))
        if on_host and store.trees.find(repository, b"objects/info/alternates"):
            self._borrow(on_host)

    def add(self, repository: Entry) -> Scratch:
        self._count += 1
        path = b"%s/%d" % (self._root, self._count)
        scratch = Scratch(self._store, path, repository, self._root + b"/objects")
        for place, entry in object_files(self._store.trees, self._pooled, repository).items():
            scratch.copy(place, entry)
        return scratch

    def _pool(self, folder: bytes, entries: dict[bytes, Entry], on_host: bytes) -> None:
        """An object's name is the hash of its content, so a link to the host's copy will do.

        The host's other objects must not show, or Git would not write one that a merge needs.
        """
        present = set(os.listdir(on_host)) if os.path.isdir(on_host) else set()
        if present == entries.keys():
            os.symlink(on_host, _place(self._root, folder))
            return
        for name, entry in entries.items():
            if name in present:
                os.symlink(join(on_host, name), _place(self._root, join(folder, name)))
            else:
                _write_file(self._store, self._root, join(folder, name), entry)

    def _borrow(self, on_host: bytes) -> None:
        """Borrow where the user's repository does, and never from a place that the branch names."""
        with suppress(FileNotFoundError), open(on_host + b"/info/alternates", "rb") as theirs:
            places = [os.path.join(on_host, line) for line in theirs.read().splitlines() if line]
            with open(_place(self._root, b"objects/info/alternates"), "wb") as ours:
                ours.write(b"\n".join(places))


@contextmanager
def scratches(store: Store, repository: Entry, host: Git) -> Iterator[Scratches]:
    with TemporaryDirectory(prefix=b"forkback-git-") as root:
        yield Scratches(store, root, repository, host)


def _place(root: bytes, path: bytes) -> bytes:
    """Where a file goes, with its directory made."""
    place = b"%s/%s" % (root, path)
    os.makedirs(os.path.dirname(place), exist_ok=True)
    return place


def _write_file(store: Store, root: bytes, path: bytes, entry: Entry) -> None:
    with open(_place(root, path), "xb") as file:
        files.write_content(store.objects, file.fileno(), entry.content, entry.size)
