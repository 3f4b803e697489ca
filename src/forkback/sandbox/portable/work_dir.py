"""The directory in which one branch works: its files, its temporary files and its caches."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notices
from forkback.sandbox.daemon.writers import Writers
from forkback.sandbox.portable.clone import Donor
from forkback.sandbox.portable.mirror import Index, Mirror
from forkback.sandbox.portable.paths import Paths
from forkback.sandbox.protocol import TEMPORARY
from forkback.snapshot import files, refusals
from forkback.snapshot.scan import describe_skipped
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, Entry, node_of

_TEMPORARY = os.fsencode(TEMPORARY).lstrip(b"/")
_SHARED_DIRECTORY = Entry(stat.S_IFDIR | 0o1777, EMPTY)


class _Label(Struct):
    """The daemon writes this as it exits. A directory without one is emptied before use."""

    owner: str = ""
    is_touched: bool = False
    files: Index = msgspec.field(default_factory=Index)
    temporary: Index = msgspec.field(default_factory=Index)


class WorkDir:
    def __init__(self, store: Store, workspace: str, root: str) -> None:
        self._store = store
        self.root = root
        self.paths = paths = Paths(workspace, root, f"/tmp/forkback-{os.path.basename(root)}")
        try:
            with open(f"{root}/label", "rb") as file:
                label = msgspec.msgpack.decode(file.read(), type=_Label)
        except (OSError, msgspec.DecodeError):
            label = _Label()
            self.remove()
        files.remove(f"{root}/label")
        for directory in (paths.files, paths.temporary, paths.cache):
            os.makedirs(directory, exist_ok=True)
        self.owner = label.owner
        self.is_touched = label.is_touched
        """Something may have written to it since it was last read."""
        self._files = Mirror(store, paths, paths.files, label.files)
        self._temporary = Mirror(store, paths, paths.temporary, label.temporary)
        self._mirrors = (self._files, self._temporary)

    def enter(self, owner: str) -> None:
        if self.owner not in ("", owner):
            files.remove(self.paths.cache)
            os.mkdir(self.paths.cache)
        self.owner = owner
        self.keep_shortcut()
        if self.is_touched:
            self.read(Snapshot(), Writers())
        if self._skipped:  # No tree lists those files, so `show` would not remove them.
            for mirror in self._mirrors:
                files.remove(mirror.path)
                os.mkdir(mirror.path)
                mirror.known, mirror.skipped = Index(), {}

    def keep_shortcut(self) -> None:
        """Make the short symlink to this directory again, as some systems clean out /tmp."""
        with suppress(FileExistsError):
            os.symlink(self.root, self.paths.shortcut)
        if os.lstat(self.paths.shortcut).st_uid != os.geteuid():
            raise ForkbackError(f"Another user has made {self.paths.shortcut}. Have it removed.")

    def leave(self) -> None:
        with suppress(OSError):
            os.unlink(self.paths.shortcut)

    def show(self, snapshot: Snapshot, donors: Sequence[Donor] = ()) -> None:
        self._files.show(snapshot.workspace, donors)
        temporary = self._store.trees.find(snapshot.system, _TEMPORARY)
        self._temporary.show(replace(EMPTY_DIRECTORY, content=node_of(temporary)))

    def read(self, old: Snapshot, writers: Writers) -> Snapshot:
        """A snapshot with the files that are here now."""
        workspace, temporary = self._files.read(writers), self._temporary.read(writers)
        system = old.system
        if temporary.content != node_of(self._store.trees.find(system, _TEMPORARY)):
            with self._store.edit() as editor:
                parent = os.path.dirname(_TEMPORARY)
                changes = {parent: editor.find(system, parent) or _SHARED_DIRECTORY}
                changes[_TEMPORARY] = temporary
                system = editor.edit_paths(system or EMPTY_DIRECTORY, changes)
        self.is_touched = False
        return replace(old, workspace=workspace, system=system)

    def leaves_out(self, snapshot: Snapshot) -> bool:
        """Whether another driver captured files outside the workspace and `$TMPDIR`."""
        tree = snapshot.system
        for name in _TEMPORARY.split(b"/"):
            if self._store.trees.listing(node_of(tree)).keys() - {name}:
                return True
            tree = self._store.trees.child(tree, name)
        return bool(snapshot.disk)

    def notices(self) -> Notices:
        notices = describe_skipped(self._skipped)
        for mirror in self._mirrors:
            notices += refusals.take_notices(mirror.refused)
        return notices

    def trees(self) -> list[Entry]:
        """The trees that must be in the store for this directory to be used again."""
        return [tree for mirror in self._mirrors for tree in mirror.trees()]

    @property
    def _skipped(self) -> dict[bytes, str]:
        return self._files.skipped | self._temporary.skipped

    @property
    def size(self) -> int:
        return self._files.known.size + self._temporary.known.size

    def as_donor(self) -> Donor:
        return Donor(self._store.trees, self._files.path, self._files.known.records)

    def put_away(self) -> None:
        is_touched = self.is_touched or bool(self._skipped)
        label = _Label(self.owner, is_touched, self._files.known, self._temporary.known)
        with open(f"{self.root}/label", "wb") as file:
            file.write(msgspec.msgpack.encode(label))

    def remove(self) -> None:
        self.leave()
        files.remove(self.root)
