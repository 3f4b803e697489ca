"""All that differs between two snapshots, for people to read, whether or not `apply` takes it."""

import os
import stat
from collections.abc import Iterator
from typing import Literal

from forkback.repo.changes import kind, sizes
from forkback.repo.core import Core
from forkback.repo.report import count, listed
from forkback.repo.workspace import changed_paths
from forkback.snapshot import lines
from forkback.snapshot.ignore import Ignores, Selection
from forkback.snapshot.merge import real_changes, same
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.tree import EMPTY, WHITEOUT, Change, Trees, node_of

Area = Literal["project", "ignored", "git", "system"]
"""A person's work, what Git ignores, Git's own files, or anything outside the workspace."""

LARGEST_TEXT = 1_000_000
"""A larger file is not read just to be described."""


def differences(
    core: Core, old: Snapshot, new: Snapshot, ignores: Ignores | None = None
) -> dict[Area, list[Change]]:
    """Outside the project, a directory stands for all that changed in it. The caller holds a pin.

    Paths outside the workspace are absolute.
    """
    trees = core.store.trees
    ignores = ignores or core.workspace.ignores()
    selection = Selection(core.store, ignores, old.workspace, new.workspace)
    project = changed_paths(trees, old.workspace, selection.tree) + selection.special
    paths: dict[Area, list[bytes]] = {
        "project": sorted(project),
        "ignored": selection.ignored,
        "git": selection.git,
        "system": list(_places(trees, change_at(trees, old, new, b"/"))),
    }
    return {
        area: [change_at(trees, old, new, path) for path in found] for area, found in paths.items()
    }


def change_at(trees: Trees, old: Snapshot, new: Snapshot, path: bytes) -> Change:
    roots = (side.system if path.startswith(b"/") else side.workspace for side in (old, new))
    return Change(path, *(trees.find(root, path.lstrip(b"/")) for root in roots))


def within(trees: Trees, directory: Change) -> Iterator[Change]:
    """The files, links and empty directories that changed below a directory."""
    for path, old, new in real_changes(trees, directory.old, directory.new):
        if node_of(old) == node_of(new) or not is_directory(Change(path, old, new)):
            yield Change(os.path.join(directory.path, path), old, new)


def is_directory(change: Change) -> bool:
    present = [entry for entry in (change.old, change.new) if entry and entry != WHITEOUT]
    return bool(present) and all(entry.is_dir for entry in present)


def how(change: Change) -> str:
    """Outside the workspace, a snapshot does not know whether the host had a file of that name."""
    if change.new == WHITEOUT:
        return "removed"
    if change.path.startswith(b"/") and change.new and not change.old:
        return "changed" if change.new.is_dir and change.new.content != EMPTY else "written"
    return kind(change)


def name(change: Change) -> bytes:
    """Its path, with a slash at the end if it is a directory's."""
    return change.path + b"/" if is_directory(change) else change.path


def explain(core: Core, change: Change) -> list[str]:
    """Sentences on what a diff of this change would not show, or would show badly."""
    path, old, new = change
    found = []
    if old and new and WHITEOUT not in (old, new) and old.mode != new.mode:
        found.append(f"Its mode went from {stat.filemode(old.mode)} to {stat.filemode(new.mode)}.")
    if new and stat.S_IFMT(new.mode) not in (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        found.append("It is a socket, a pipe or a device.")
    elif new and stat.S_ISLNK(new.mode):
        found.append("It is a symbolic link.")
    elif os.path.basename(path) == b".git":
        found += _explain_git(core.store.trees, change)
    elif is_directory(change):
        if files := sum(1 for _ in within(core.store.trees, change)):
            found.append(f"That is {count(files, 'file')}.")
    elif old and new and old.is_file and new.is_file and max(sizes(change)) <= LARGEST_TEXT:
        content = core.store.objects.content
        found += lines.invisible_changes(*(content(side.content, side.size) for side in (old, new)))
    return found


def _explain_git(trees: Trees, change: Change) -> Iterator[str]:
    if not (change.old and change.new):
        yield f"The Git repository is {'new' if change.new else 'gone, with its history'}."
        return
    parts: dict[bytes, None] = {}
    for inner in within(trees, change):
        path = inner.path[len(change.path) + 1 :]
        top = path.partition(b"/")[0]
        part = top if top in (b"objects", b"logs") else path
        parts[part + b" (removed)" if part == path and not inner.new else part] = None
    if parts:
        # Objects and logs change with every commit, so refs, hooks and settings come first.
        ordered = sorted(
            parts, key=lambda part: not part.startswith((b"hooks", b"config", b"refs"))
        )
        yield f"What changed is {listed(ordered)}."


def _places(trees: Trees, directory: Change) -> Iterator[bytes]:
    """For each child that changed, the deepest path that holds all of its changes."""
    for child in _children(trees, directory):
        place = child
        while how(place) == "changed" and len(below := _children(trees, place)) == 1:
            [place] = below
        yield place.path


def _children(trees: Trees, directory: Change) -> list[Change]:
    found = sorted(trees.differing(node_of(directory.old), node_of(directory.new)))
    return [
        Change(os.path.join(directory.path, child), old, new)
        for child, old, new in found
        if not same(trees, old, new)
    ]
