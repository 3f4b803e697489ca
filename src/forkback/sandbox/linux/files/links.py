"""Keeps the names of a file together in an overlay, whose copy-up would part them.

The first write to a file in a layer copies up only the name that was used. The kernel's remedy,
`index=on`, needs root, so there are two others here:

- A bounded number of linked files is written into the upper directory before it is mounted. They
  never need a copy-up, so they behave as on any filesystem.
- The rest, such as a package manager's thousands, stay in their layers, which keeps forks cheap.
  When a capture finds a copy of one by its stamp, it links the other names to that copy.
"""

import os
from collections import defaultdict, deque
from functools import lru_cache

from msgspec.structs import replace

from forkback.sandbox.checkout import Linker
from forkback.sandbox.daemon.writers import is_open_for_writing
from forkback.sandbox.linux.files import stamps
from forkback.snapshot import files, hardlinks
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, TreeEditor, Trees, join

Groups = dict[Entry, list[bytes]]

_MOST_NAMES, _MOST_BYTES, _MOST_VISITS = 64, 4 << 20, 512
"""The limits on what is written into an upper directory, and on the search for it."""


def write_few(store: Store, upper: int, tree: Entry) -> Groups:
    """Write the linked files nearest to the root into a new upper directory, and return them."""
    groups, linker = _few(store.trees, tree), Linker(upper)
    directories = directories_of(groups)
    for place in directories:
        with files.parent_of(upper, place) as (parent, name):
            os.mkdir(name, dir_fd=parent)
    for entry, paths in groups.items():
        for path in paths:
            with files.parent_of(upper, path) as (parent, name):
                if not linker.link(parent, name, path, entry):
                    files.write_entry(store.objects, parent, name, entry)
    for place in directories:
        with files.directory_below(upper, place) as directory:
            files.set_attributes(directory, store.trees.find(tree, place) or tree)
    return groups


def directories_of(groups: Groups) -> list[bytes]:
    """Every directory on the way to one of the names, parents first."""
    routes = [path.split(b"/") for paths in groups.values() for path in paths]
    return sorted({b"/".join(names[:depth]) for names in routes for depth in range(1, len(names))})


class Links:
    """The hard links of one mounted overlay. Paths are relative to it."""

    def __init__(self, upper: str, host: bytes | None, tree: Entry, written: Groups) -> None:
        self._upper = os.fsencode(upper)
        self._prefix = host or b""
        self._mounted = tree
        self._written = written
        self._in_upper = dict(written)
        self._in_layers: Groups | None = None
        self._noted: set[bytes] = set()
        self._parted: list[bytes] = []

    def take_parted(self) -> list[bytes]:
        """The names that were changed without the file's other names, since the last call."""
        parted, self._parted = self._parted, []
        return parted

    def forget(self) -> None:
        self._in_upper = dict(self._written)

    def record(self, path: bytes, status: os.stat_result) -> None:
        """Call this for each file that is read from the upper directory."""
        if status.st_nlink > 1:
            self._noted.add(path)

    def rejoin(self, trees: Trees, merged: bytes, before: Entry, after: Entry) -> bool:
        """Undo what copy-ups did to links between two reads. Return whether to read again."""
        touched = self._touched(trees, before, after) - self._in_upper.keys()
        if not touched:
            return False
        with files.directory(merged) as root:
            copies = self._find_copies(trees, root, touched, before, after)
            for group in touched:
                untouched = [p for p in self._names(trees, group) if trees.find(after, p) == group]
                try:
                    self._join(root, group, copies[group], untouched)
                except OSError:  # A permission may have made one of the names read-only.
                    self._parted += copies[group]
        return True

    def retag(self, editor: TreeEditor, before: Entry, after: Entry) -> Entry:
        """Give a tree that was just read, in which each file has one name, its links."""
        if before == after and not self._noted:
            return after
        paths, self._noted = self._noted, set()
        for group in self._touched(editor, before, after):
            paths.update(self._in_upper.pop(group, []) or self._names(editor, group))
        by_inode: dict[object, list[bytes]] = defaultdict(list)
        for path in paths:
            try:
                by_inode[os.lstat(join(self._upper, path)).st_ino].append(path)
            except OSError:
                by_inode[path].append(path)
        after = hardlinks.link(editor, after, by_inode.values(), self._prefix)
        for path in paths:
            if (entry := editor.find(after, path)) and entry.hard_link:
                self._in_upper.setdefault(entry, []).append(path)
        return after

    def stamp_all(self) -> None:
        """Call this before the upper directory becomes a layer."""
        with files.directory(self._upper) as root:
            for entry, paths in self._in_upper.items():
                with files.parent_of(root, paths[0]) as (parent, name):
                    stamps.put(parent, name, entry)

    def _touched(self, trees: Trees, before: Entry, after: Entry) -> set[Entry]:
        """The linked files of which some name was read again, replaced or removed."""
        changes = hardlinks.changes(trees, before, after)
        return {old for _, old, _ in changes if old and old.hard_link}

    def _names(self, trees: Trees, group: Entry) -> list[bytes]:
        if self._in_layers is None:
            self._in_layers = hardlinks.groups(trees, self._mounted)
        return self._in_layers.get(group, [])

    def _find_copies(
        self, trees: Trees, root: int, touched: set[Entry], before: Entry, after: Entry
    ) -> dict[Entry, dict[bytes, Entry]]:
        """For each of those files, the changed paths that are copies of it, even if renamed."""
        by_stamp = {stamps.time_of(group): group for group in touched}
        copies: dict[Entry, dict[bytes, Entry]] = defaultdict(dict)
        for path, old, new in trees.changes(before, after):
            if not (new and new.is_file):
                continue
            was_linked = old if old in touched else None
            if not stamps.are_supported():
                if was_linked and was_linked.content != new.content:
                    self._parted.append(path)
            elif (atime := stamps.read(root, path)) is None:
                continue
            elif atime in by_stamp:
                copies[by_stamp[atime]][path] = new
            elif was_linked and atime >= stamps.LATEST:
                # Its times were set, as by `touch`. It may be another copy that was moved here.
                if len(touched) == 1 or new.content == was_linked.content:
                    copies[was_linked][path] = new
                else:
                    self._parted.append(path)
        return copies

    def _join(
        self, root: int, group: Entry, copies: dict[bytes, Entry], untouched: list[bytes]
    ) -> None:
        """Link all names to one copy. Another copy with writes of its own stays as it is."""
        original = replace(group, hard_link=b"")
        in_use = {p for p in copies if len(copies) > 1 and is_open_for_writing(root, p)}
        names = sorted(copies, key=lambda p: (copies[p] == original, p not in in_use)) + untouched
        for path in names[1:]:
            with files.parent_of(root, names[0]) as source, files.parent_of(root, path) as target:
                if path in copies and _is_same_upper_file(self._upper, names[0], path):
                    continue
                is_spare = path not in copies or copies[path] in (original, copies[names[0]])
                if is_spare and path not in in_use:
                    _replace_with_link(*source, *target)
                else:
                    self._parted.append(path)
        if group.is_file:
            for path in names if len(names) > 1 else copies:
                with files.parent_of(root, path) as (parent, name):
                    stamps.remove(parent, name)


def _few(trees: Trees, tree: Entry) -> Groups:
    """The search is breadth first, and passes over directories that are full of links."""
    found: Groups = defaultdict(list)
    pending, visits = deque([(b"", tree)]), 0
    while pending and visits < _MOST_VISITS:
        place, directory = pending.popleft()
        linked, subdirectories = _linked_children(trees, directory.content)
        if len(linked) <= _MOST_NAMES:
            visits += len(linked)
            for name, entry in linked:
                found[entry].append(join(place, name))
        if len(subdirectories) <= _MOST_NAMES:
            pending += ((join(place, name), entry) for name, entry in subdirectories)
        visits += 1
    chosen, names, size = {}, 0, 0
    for entry, paths in found.items():
        is_whole = len(paths) == hardlinks.name_count(entry)
        if is_whole and names + len(paths) <= _MOST_NAMES and size + entry.size <= _MOST_BYTES:
            chosen[entry] = paths
            names, size = names + len(paths), size + entry.size
    return chosen


_Children = list[tuple[bytes, Entry]]


@lru_cache(maxsize=8192)
def _linked_children(trees: Trees, node_id: bytes) -> tuple[_Children, _Children]:
    """A node's links, and its directories that hold some. A list stops once it is too long."""
    node = trees.node(node_id)
    if isinstance(node, dict):
        linked = [(name, entry) for name, entry in node.items() if entry.hard_link]
        return linked, [(name, entry) for name, entry in node.items() if entry.has_hard_links]
    linked, subdirectories = [], []
    for bucket in node:
        more_linked, more_subdirectories = _linked_children(trees, bucket)
        linked += more_linked
        subdirectories += more_subdirectories
    return linked[: _MOST_NAMES + 1], subdirectories[: _MOST_NAMES + 1]


def _is_same_upper_file(upper: bytes, one: bytes, other: bytes) -> bool:
    try:
        return os.path.samestat(os.lstat(join(upper, one)), os.lstat(join(upper, other)))
    except FileNotFoundError:  # It was moved with its directory, which copies nothing up.
        return False


def _replace_with_link(source: int, source_name: bytes, parent: int, name: bytes) -> None:
    """The name never goes missing, and its directory keeps its times."""
    status, spare = os.stat(parent), b".forkback-link-" + os.urandom(8).hex().encode()
    os.link(source_name, spare, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
    try:
        os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
    finally:
        files.remove(spare, parent)
        os.utime(parent, ns=(status.st_atime_ns, status.st_mtime_ns))
