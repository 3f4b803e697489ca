"""Three-way merging of trees. Times and owners never count as a change."""

import os
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from forkback.snapshot import databases, lines
from forkback.snapshot.databases import Database
from forkback.snapshot.metadata import merge_metadata
from forkback.snapshot.resolution import Resolution
from forkback.snapshot.tree import EMPTY, Change, Entry, TreeEditor, Trees, join, node_of

LINE_MERGE_LIMIT = 64 << 20


def alike(one: Entry | None, other: Entry | None) -> bool:
    """Whether two entries have the same type, mode and bytes. A directory's children aside."""
    if one is None or other is None:
        return one is other
    if one.mode != other.mode:
        return False
    return one.opaque == other.opaque if one.is_dir else one.content == other.content


def real_changes(trees: Trees, old: Entry | None, new: Entry | None) -> Iterator[Change]:
    """What differs below two roots in more than its time or owner, parents first."""
    return (change for change in trees.changes(old, new) if not alike(change.old, change.new))


def same(trees: Trees, one: Entry | None, other: Entry | None) -> bool:
    if not alike(one, other):
        return False
    return node_of(one) == node_of(other) or not any(real_changes(trees, one, other))


class Merge:
    """Brings their changes into our tree. Where that cannot be done, ours stays and is listed.

    Only the paths that differ between the base and theirs are looked up in ours. A database is
    taken whole from one side, unless `whole_databases` is off. `beneath` is for trees that hold
    only what was written over the host or an image. `use` tells of our side's processes.
    `resolve` says how to settle a conflict at a path, if at all.
    """

    def __init__(
        self,
        editor: TreeEditor,
        *,
        by_line: Callable[[bytes], bool] = lambda path: True,
        now: int = 0,
        whole_databases: bool = True,
        beneath: databases.Beneath = lambda path: False,
        use: databases.Use = databases.UNUSED,
        resolve: Callable[[bytes], Resolution | None] = lambda path: None,
    ) -> None:
        self._objects = editor.batch.objects
        self._editor = editor
        self._by_line = by_line
        self._now = now
        """The mtime for a file that is changed, so that build tools notice."""
        self._whole_databases = whole_databases
        self._beneath = beneath
        self._use = use
        self._resolve = resolve
        self.conflicts: list[bytes] = []
        self.settled_lines: list[bytes] = []
        self.settled_whole: list[bytes] = []
        """The conflicts that were resolved within a text, and those where one entry was chosen."""
        self.overruled: list[bytes] = []
        """The paths where both sides changed the mode or one attribute, and ours stays."""
        self.kept_databases: dict[bytes, Database] = {}
        """Those that conflict, each under its path in `conflicts`."""
        self.open_databases: list[bytes] = []
        """The paths in `conflicts` of those that a process of ours has open."""
        self.taken_databases: list[Database] = []

    @property
    def contested(self) -> list[bytes]:
        """Every path that conflicted, whether or not that was settled."""
        return self.conflicts + self.settled_lines + self.settled_whole

    def trees(self, base: Entry, ours: Entry, theirs: Entry) -> Entry:
        merged = replace(ours, content=self._children(b"", base, ours, theirs))
        merged, overruled = merge_metadata(self._editor, base, ours, theirs, merged)
        self.overruled += overruled
        return self._sparing_open_files(ours, merged)

    def _sparing_open_files(self, ours: Entry, merged: Entry) -> Entry:
        """A file in use is not replaced for the sake of its attributes or its other names."""
        spared = {}
        for path in self._use.files:
            own, new = self._editor.find(ours, path), self._editor.find(merged, path)
            if own != new and alike(own, new):
                spared[path] = own
        self.overruled += sorted(spared.keys() - set(self.overruled))
        return self._editor.edit_paths(merged, spared)

    def _children(
        self, path: bytes, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> bytes:
        merged: dict[bytes, Entry | None] = {}
        for name, was, now in sorted(self._editor.differing(node_of(base), node_of(theirs))):
            if name in merged:
                continue
            place = join(path, name)
            if database := self._database_at(place, base, ours, theirs):
                merged |= self._database(database, base, ours, theirs)
            else:
                merged[name] = self._entry(place, was, self._editor.child(ours, name), now)
        changed = {
            name: new for name, new in merged.items() if new != self._editor.child(ours, name)
        }
        return self._editor.edit(node_of(ours), changed)

    def _database_at(self, path: bytes, *parents: Entry | None) -> Database | None:
        if not self._whole_databases:
            return None
        return databases.find(self._objects, self._editor, path, parents, self._beneath, self._use)

    def _database(self, database: Database, *parents: Entry | None) -> dict[bytes, Entry | None]:
        """The entries of all its parts by name, from whichever side changed it."""
        names = [os.path.basename(path) for path in database.paths]
        base, ours, theirs = ({n: self._editor.child(p, n) for n in names} for p in parents)

        def agree(*sides: dict[bytes, Entry | None]) -> bool:
            return all(
                same(self._editor, *(side[name] for side in sides))
                for name in names
                if any(databases.holds_data(name, side[name]) for side in sides)
            )

        if agree(base, theirs) or agree(ours, theirs):
            return ours
        # A running server has a part of its database in memory, which would not match their files.
        is_open = databases.is_open(
            self._objects, self._editor, database, ours[names[0]], self._use
        )
        if is_open or not agree(base, ours):
            path = database.paths[0]
            choice = resolution.choice if (resolution := self._resolve(path)) else None
            if choice != "ours" and (is_open or choice != "theirs"):
                self.conflicts.append(path)
                self.kept_databases[path] = database
                if is_open:
                    self.open_databases.append(path)
                return ours
            self.settled_whole.append(path)
            if choice == "ours":
                return ours
        self.taken_databases.append(database)
        return {
            name: self._entry(path, ours[name], ours[name], theirs[name])
            for name, path in zip(names, database.paths, strict=True)
        }

    def _entry(
        self, path: bytes, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> Entry | None:
        if ours and ours.is_dir:
            if theirs and theirs.is_dir:
                return self._directory(path, base, ours, theirs)
            if base and base.is_dir:
                return self._remove_directory(path, base, ours, theirs)
        if same(self._editor, base, theirs) or alike(ours, theirs):
            return ours
        if alike(base, ours):
            return self._touched(theirs) if ours and theirs else theirs
        survivor = None if ours and theirs else ours or theirs
        if base and survivor and base.is_dir != survivor.is_dir:
            return survivor  # Both sides removed it, and one put something else in its place.
        if base and survivor and base.is_dir:
            added = self._children(path, base, None, survivor)
            return None if added == EMPTY else replace(survivor, content=added)
        if base and ours and theirs and (merged := self.file(path, base, ours, theirs)):
            return merged
        return self._conflict(path, base, ours, theirs)

    def _conflict(
        self, path: bytes, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> Entry | None:
        resolution = self._resolve(path)
        # Our directory may hold files that neither side's changes name, so it is never replaced.
        if resolution is None or (resolution.choice == "theirs" and node_of(ours) != EMPTY):
            self.conflicts.append(path)
            return ours
        if ours and theirs:
            common = base or replace(ours, content=b"", size=0)
            if merged := self.file(path, common, ours, theirs, resolution.settle):
                self.settled_lines.append(path)
                return merged
        self.settled_whole.append(path)
        if resolution.choice == "theirs" or (resolution.choice == "markers" and ours is None):
            return theirs and self._touched(theirs)
        return ours

    def _directory(self, path: bytes, base: Entry | None, ours: Entry, theirs: Entry) -> Entry:
        before = base if base and base.is_dir else theirs
        return replace(
            ours,
            mode=self._mode(path, before, ours, theirs),
            opaque=theirs.opaque if ours.opaque == bool(base and base.opaque) else ours.opaque,
            content=self._children(path, base, ours, theirs),
        )

    def _remove_directory(
        self, path: bytes, base: Entry, ours: Entry, theirs: Entry | None
    ) -> Entry | None:
        """What only we put in a directory outlives its removal, and blocks its replacement."""
        left = self._children(path, base, ours, None)
        if left == EMPTY:
            return theirs
        if theirs is None:
            return replace(ours, content=left)
        return self._conflict(path, base, ours, theirs)

    def file(
        self,
        path: bytes,
        base: Entry,
        ours: Entry,
        theirs: Entry,
        settle: lines.Settle | None = None,
    ) -> Entry | None:
        """One file with the changes of both sides, or None if they conflict."""
        versions = (base, ours, theirs)
        if not all(version.is_file for version in versions):
            return None
        mode = self._mode(path, base, ours, theirs)
        if theirs.content in (base.content, ours.content):
            return self._touched(replace(ours, mode=mode))
        if ours.content == base.content:
            return self._touched(replace(theirs, mode=mode))
        if max(each.size for each in versions) > LINE_MERGE_LIMIT or not self._by_line(path):
            return None
        old, own, other = map(self._text, versions)
        text = lines.merge(old, own, other, settle)
        if text is None:
            return None
        content = self._editor.batch.put_content(text)
        return self._touched(replace(ours, mode=mode, content=content, size=len(text)))

    def _text(self, entry: Entry) -> bytes:
        """The empty base of a file that both sides added is not in the store."""
        return self._objects.content(entry.content, entry.size) if entry.size else b""

    def _mode(self, path: bytes, base: Entry, ours: Entry, theirs: Entry) -> int:
        if len({base.mode, ours.mode, theirs.mode}) == 3:
            self.overruled.append(path)
        return theirs.mode if ours.mode == base.mode else ours.mode

    def _touched(self, entry: Entry) -> Entry:
        return replace(entry, mtime=max(entry.mtime, self._now))
