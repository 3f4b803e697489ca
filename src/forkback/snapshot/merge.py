"""Three-way merging of trees. Times and owners never count as a change."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from msgspec.structs import replace

from forkback.snapshot import lines
from forkback.snapshot.tree import EMPTY, Change, Entry, TreeEditor, Trees, join, node_of
from forkback.store.objects import Objects

_LINE_MERGE_LIMIT = 64 << 20

_Value = TypeVar("_Value")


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
    return alike(one, other) and not any(real_changes(trees, one, other))


def _pick(base: _Value, ours: _Value, theirs: _Value) -> _Value:
    return theirs if ours == base else ours


class Merge:
    """Brings their changes into our tree. Where that cannot be done, ours stays and is listed.

    Only the paths that differ between the base and theirs are looked up in ours.
    """

    def __init__(
        self,
        objects: Objects,
        editor: TreeEditor,
        *,
        by_line: Callable[[bytes], bool] = lambda path: True,
        now: int = 0,
    ) -> None:
        self._objects = objects
        self._editor = editor
        self._by_line = by_line
        self._now = now
        """The mtime for a file that is changed, so that build tools notice."""
        self.conflicts: list[bytes] = []

    def trees(self, base: Entry, ours: Entry, theirs: Entry) -> Entry:
        return replace(ours, content=self._children(b"", base, ours, theirs))

    def _children(
        self, path: bytes, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> bytes:
        changed = {}
        for name, was, now in sorted(self._editor.differing(node_of(base), node_of(theirs))):
            own = self._editor.child(ours, name)
            if (merged := self._entry(join(path, name), was, own, now)) != own:
                changed[name] = merged
        return self._editor.edit(node_of(ours), changed)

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
        if base and ours and theirs and (merged := self._file(path, base, ours, theirs)):
            return self._touched(merged)
        self.conflicts.append(path)
        return ours

    def _directory(self, path: bytes, base: Entry | None, ours: Entry, theirs: Entry) -> Entry:
        before = base if base and base.is_dir else theirs
        return replace(
            ours,
            mode=_pick(before.mode, ours.mode, theirs.mode),
            opaque=_pick(before.opaque, ours.opaque, theirs.opaque),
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
        self.conflicts.append(path)
        return ours

    def _file(self, path: bytes, base: Entry, ours: Entry, theirs: Entry) -> Entry | None:
        versions = (base, ours, theirs)
        if not all(version.is_file for version in versions):
            return None
        mode = _pick(base.mode, ours.mode, theirs.mode)
        if theirs.content in (base.content, ours.content):
            return replace(ours, mode=mode)
        if ours.content == base.content:
            return replace(theirs, mode=mode)
        if max(each.size for each in versions) > _LINE_MERGE_LIMIT or not self._by_line(path):
            return None
        text = lines.merge(*(self._objects.content(each.content, each.size) for each in versions))
        if text is None:
            return None
        return replace(
            ours, mode=mode, content=self._editor.batch.put_content(text), size=len(text)
        )

    def _touched(self, entry: Entry) -> Entry:
        return replace(entry, mtime=max(entry.mtime, self._now))
