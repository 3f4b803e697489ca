"""Bringing another commit's files, or the user's own edits, into a branch."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from forkback.repo.core import Core
from forkback.repo.report import Report, conflict, count, decoded, listed
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Captured
from forkback.snapshot.ignore import is_git
from forkback.snapshot.merge import Merge, same
from forkback.snapshot.snapshot import Origin, Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry
from forkback.trace.commit import Commit
from forkback.trace.events import Merged, Outcome, Synced


def merge(core: Core, writer: Writer, source: Commit, label: str, *, logged: bool = True) -> Report:
    """Merge into a writer's branch as one step, which is also an operation if it is `logged`."""
    store = core.store
    with _up_to_date(writer), store.pinned():
        ancestor = core.history.common_ancestor(writer.head, source)
        if ancestor and ancestor.id == source.id:
            return Report(f"Nothing to merge: {writer.name} already has {label}.")
        ours, theirs = store.snapshot(writer.head.snapshot), store.snapshot(source.snapshot)
        behind, ahead = sorted((ours, theirs), key=lambda side: side.origin.time)
        older, newer = behind.origin, ahead.origin
        base = store.snapshot(ancestor.snapshot) if ancestor else Snapshot(older.tree)
        is_local = not any(map(core.history.is_pulled, (writer.head, source)))
        if ancestor and is_local and older.time > base.origin.time:
            # Both have synced since. An edit that the user took back in between is neither's work.
            shared, _ = core.workspace.merge(base.origin.tree, base.workspace, older.tree)
            base = replace(base, workspace=shared)
        target, refused, notices = _combine(core, writer.name, label, base, ours, theirs)
        newer = _without(store, newer, refused, ours.origin.tree)
        outcome = Merged(source=label, notices=notices)
        title = f"merge {label} into {writer.name}" if logged else None
        target = _with_origin(core, target, newer, behind)
        paths, notices = _commit(core, writer, title, outcome, target, source.id)
    summary = f"Merged {label} into {writer.name}: {count(len(paths), 'file')} changed."
    return Report(summary, paths, notices)


def sync(core: Core, writer: Writer) -> Report:
    store, workspace = core.store, core.workspace
    workspace.require()
    store.check_quota()
    with _up_to_date(writer), workspace.locked() as mended, store.pinned():
        ours = store.snapshot(writer.head.snapshot)
        base, owed = workspace.agreement(ours.origin, core.locate(writer.name).applied)
        origin, unread = workspace.scan()
        theirs = Snapshot(workspace.giving_back(owed, origin.tree))
        target, refused, notices = _combine(
            core, writer.name, "the workspace", Snapshot(base), ours, theirs
        )
        origin = _without(store, origin, refused, base)
        if same(store.trees, base, origin.tree) and not owed:
            rest = "the rest" if refused else "all"
            summary = f"Nothing to sync: {writer.name} has {rest} of the workspace."
            return Report(summary, (), mended + unread + notices)
        outcome = Synced(notices=(*mended, *unread, *notices))
        target = _with_origin(core, target, origin, ours)
        paths, notices = _commit(core, writer, f"sync {writer.name}", outcome, target)
    summary = f"Synced {writer.name} with the workspace: {count(len(paths), 'file')} changed."
    return Report(summary, paths, notices)


@contextmanager
def _up_to_date(writer: Writer) -> Iterator[None]:
    """Keep the sandbox to oneself, with all that it holds in the head commit."""
    with writer.turn():
        writer.save_background()
        yield


def _combine(
    core: Core, name: str, label: str, base: Snapshot, ours: Snapshot, theirs: Snapshot
) -> tuple[Snapshot, list[bytes], tuple[str, ...]]:
    """Our snapshot with their changes, the workspace's paths where ours won, and notices."""
    store, ignores = core.store, core.workspace.ignores()

    def can_conflict(path: bytes) -> bool:
        holders = (s.workspace for s in (ours, theirs) if store.trees.find(s.workspace, path))
        return not is_git(path) and not all(ignores.ignored(tree, path) for tree in holders)

    with store.edit() as editor:
        inside = Merge(store.objects, editor, by_line=can_conflict, now=time.time_ns())
        outside = Merge(store.objects, editor, by_line=lambda path: False)
        merged = replace(
            ours, workspace=inside.trees(base.workspace, ours.workspace, theirs.workspace)
        )
        if theirs.system and theirs.system != base.system:
            own = ours.system or replace(theirs.system, content=EMPTY_DIRECTORY.content)
            system = outside.trees(base.system or EMPTY_DIRECTORY, own, theirs.system)
            merged = replace(merged, system=system)
    if conflicts := [path for path in inside.conflicts if can_conflict(path)]:
        remedy = "Make the two sides agree on those lines, and try again."
        raise conflict(f"{name} and {label}", conflicts, remedy)
    kept = [*inside.conflicts, *(b"/" + path for path in outside.conflicts)]
    if ours.disk == base.disk:
        merged = replace(merged, disk=theirs.disk)
    elif theirs.disk not in (base.disk, ours.disk):
        kept.append(b"all that is outside the workspace")
    notice = f"Both sides changed these, and {name} keeps its own: {listed(kept)}."
    return merged, inside.conflicts, (notice,) if kept else ()


def _without(store: Store, origin: Origin, refused: list[bytes], earlier: Entry) -> Origin:
    """An edit that a branch refused must not count as read, or `apply --all` would replace it."""
    find = store.trees.find
    held = {
        path: find(earlier, path)
        for path in refused
        if not is_git(path) and find(origin.tree, path)
    }
    with store.edit() as editor:
        return replace(origin, tree=editor.edit_paths(origin.tree, held)) if held else origin


def _with_origin(core: Core, target: Snapshot, origin: Origin, behind: Snapshot) -> Snapshot:
    """Give the target a later origin, and the files that `behind` removed while they were ignored.

    Only those that are no longer ignored come back: the next apply would delete the user's copies.
    """
    workspace, files, earlier = core.workspace, target.workspace, behind.origin.tree
    if origin.tree != earlier:
        guarded = workspace.select(origin.tree, behind.workspace, earlier=earlier)
        if guarded.ignored:
            exposed = workspace.select(origin.tree, behind.workspace)
            _refuse_replaced(guarded.blocked, set(guarded.ignored) - set(exposed.ignored))
            files, _ = workspace.merge(exposed.tree, files, guarded.tree)
    return replace(target, workspace=files, origin=origin)


def _refuse_replaced(directories: list[bytes], returning: set[bytes]) -> None:
    """A file cannot come back into a directory whose name another file has taken."""
    if taken := [d for d in directories if any(path.startswith(d + b"/") for path in returning)]:
        sides = "a branch's files and directories that hold once-ignored files"
        raise conflict(sides, taken, "Rename those files in the branch, and try again.")


def _commit(
    core: Core,
    writer: Writer,
    title: str | None,
    outcome: Outcome,
    target: Snapshot,
    *merged: str,
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Put the sandbox in the target state and commit it. Gives the changed paths, and notices."""
    store, before = core.store, writer.head
    target_id = store.put_snapshot(replace(target, parent=before.snapshot))
    old = store.snapshot(before.snapshot).workspace
    paths = decoded(core.workspace.edits(old, target.workspace))
    sandbox = writer.sandbox
    try:
        captured = sandbox.update(before.snapshot, target_id) if sandbox else Captured(target_id)
        with core.transaction(title, writer):
            after = writer.commit_capture(outcome, captured, *merged)
    except BaseException:
        if sandbox:
            sandbox.drop()  # Half of a merge must not pass for the next step's work.
        raise
    assert isinstance(after.event, Outcome)
    return paths, after.event.notices
