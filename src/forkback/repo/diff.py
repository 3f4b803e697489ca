"""What a branch changed, or what differs between two commits."""

import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from forkback.notices import Notice, Notices
from forkback.repo.apply import skipped
from forkback.repo.core import Core, Revision
from forkback.repo.report import decoded, explained, listed
from forkback.repo.workspace import changed_paths
from forkback.snapshot.ignore import Selection, is_git
from forkback.snapshot.merge import real_changes
from forkback.snapshot.patch import patch
from forkback.snapshot.tree import Entry
from forkback.trace.commit import Commit


class Diff(Struct, frozen=True):
    patch: bytes
    """In the form that `git apply` takes."""
    paths: tuple[str, ...]
    notices: Notices


def compared(
    core: Core, first: Revision, second: Revision | None, *, ignored: bool = False
) -> tuple[Entry, Selection]:
    """The two sides of a diff. The caller holds a pin."""
    store, workspace, source = core.store, core.workspace, core.locate(first)
    snapshot = store.snapshot(source.commit.snapshot)
    if second is None:
        origin = snapshot.origin
        old = workspace.base(origin, source.applied)
        return old, workspace.select(old, snapshot.workspace, ignored=ignored, origin=origin)
    other = core.locate(second).commit
    old, new = snapshot.workspace, store.snapshot(other.snapshot).workspace
    return old, workspace.select(old, new, ignored=ignored)


def diff(core: Core, first: Revision, second: Revision | None, *, ignored: bool) -> Diff:
    store, notices = core.store, list(core.save_background(first, second))
    with store.pinned():
        old, chosen = compared(core, first, second, ignored=ignored)
        changes = real_changes(store.trees, old, chosen.tree)
        sections = {change.path: patch(store.objects, change) for change in changes}
        paths = changed_paths(store.trees, old, chosen.tree)
        notices += (*skipped(chosen), *(_given_back(core, first) if second is None else ()))
    if unsaid := [path for path in paths if not sections[path]]:
        text = f"A patch cannot hold these empty directories or modes: {listed(unsaid)}."
        notices.append(Notice("not-in-patch", text))
    return Diff(b"".join(sections.values()), decoded(paths), tuple(notices))


def _given_back(core: Core, revision: Revision) -> Iterator[Notice]:
    store, source = core.store, core.locate(revision)
    origin = store.snapshot(source.commit.snapshot).origin
    _, owed = core.workspace.agreement(origin, source.applied)
    paths = {path for each in owed for path in changed_paths(store.trees, each.before, each.after)}
    if paths:
        text = f"Apply also gives back your edits that an apply changed: {listed(sorted(paths))}."
        yield Notice("edits-given-back", text)


@explained()
def unsynced(
    core: Core, revisions: Sequence[Revision], *, if_cheap: bool = False
) -> list[tuple[str, ...]]:
    """For each revision, the paths where the workspace has moved on. It is read once for all."""
    store, workspace = core.store, core.workspace
    with store.pinned():
        bases = [
            workspace.base(store.snapshot(each.commit.snapshot).origin, each.applied)
            for each in map(core.locate, revisions)
        ]
        present = workspace.scan_if_small() if if_cheap else workspace.scan()[0].tree
        edits = {base: decoded(workspace.edits(base, present or base)) for base in set(bases)}
    return [edits[base] for base in bases]


def changed_by(core: Core, commit: Commit) -> dict[str, str]:
    """Each workspace path outside `.git` that one step changed, and how."""
    if not commit.parents:
        return {}
    store, parent = core.store, core.history.commit(commit.parents[0])
    old, new = (store.snapshot(each.snapshot).workspace for each in (parent, commit))
    find = store.trees.find
    return {
        os.fsdecode(path): "added"
        if not find(old, path)
        else "changed"
        if find(new, path)
        else "removed"
        for path in changed_paths(store.trees, old, new)
        if not is_git(path)
    }
