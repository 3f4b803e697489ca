"""Bringing another commit's files, or the user's own edits, into a branch."""

import os
import time
from contextlib import nullcontext, suppress

from msgspec.structs import replace

from forkback.errors import BusyError
from forkback.notices import Notice, Notices
from forkback.repo import images
from forkback.repo.core import Core, Revision
from forkback.repo.git.merge import Repositories
from forkback.repo.git.pulled import later_base
from forkback.repo.git.repository import Context
from forkback.repo.over_image import over_image
from forkback.repo.report import (
    Proposal,
    Report,
    Review,
    choices,
    conflict,
    count,
    decoded,
    listed,
    overruled,
    settled,
)
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Captured
from forkback.snapshot import files
from forkback.snapshot.databases import Database, Use, holds_data
from forkback.snapshot.ignore import is_git, is_within
from forkback.snapshot.merge import LINE_MERGE_LIMIT, Merge, same
from forkback.snapshot.metadata import metadata_changes
from forkback.snapshot.resolution import OnConflict, Resolution, resolution_for
from forkback.snapshot.snapshot import BaseImage, Origin, Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry, join, node_of
from forkback.trace.events import Merged, Outcome, Synced

_WORKSPACE = "the workspace"
_SHARED_MEMORY = b"dev/shm"


def merge(
    core: Core,
    revision: Revision,
    into: str | Writer,
    *,
    label: str = "",
    logged: bool = True,
    on_conflict: OnConflict | None = None,
    review: Review | None = None,
) -> Report:
    """Merge into a branch, or its writer, as one step. That is an operation too, if `logged`."""
    store, saved = core.store, core.save_background(revision)
    source, label = core.resolve(revision), label or core.locate(revision).label
    held = core.writer(into) if isinstance(into, str) else nullcontext(into)
    with held as writer, writer.up_to_date(), store.pinned():
        ancestor = core.history.common_ancestor(writer.head, source)
        if ancestor and ancestor.id == source.id:
            return Report(f"Nothing to merge: {writer.name} already has {label}.", (), saved)
        ours, theirs = core.snapshot(writer.head), core.snapshot(source)
        images.check_mergeable(ours, theirs)
        behind, ahead = sorted((ours, theirs), key=lambda side: side.origin.time)
        older, newer = behind.origin, ahead.origin
        base = core.snapshot(ancestor) if ancestor else Snapshot(older.tree)
        is_local = not any(map(core.history.is_pulled, (writer.head, source)))
        if ancestor and is_local and older.time > base.origin.time:
            # Both have synced since. An edit that the user took back in between is neither's work.
            shared, _ = core.workspace.merge(base.origin.tree, base.workspace, older.tree)
            base = replace(base, workspace=shared)
        target, refused, notices = _combine(core, writer, label, base, ours, theirs, on_conflict)
        newer = _without(store, newer, refused, ours.origin.tree)
        outcome = Merged(source=label, notices=notices)
        title = f"merge {label} into {writer.name}" if logged else None
        target = _with_origin(core, target, newer, behind)
        if review:
            own = core.workspace.select(ours.workspace, target.workspace).tree
            review(Proposal(ours.workspace, own, notices))
        paths, notices = _commit(core, writer, title, outcome, target, source.id)
    summary = f"Merged {label} into {writer.name}: {count(len(paths), 'file')} changed."
    return Report(summary, paths, saved + notices)


def sync(core: Core, writer: Writer, on_conflict: OnConflict | None = None) -> Report:
    store, workspace = core.store, core.workspace
    workspace.require()
    store.check_quota()
    with writer.up_to_date(), workspace.locked() as mended, store.pinned():
        ours = core.snapshot(writer.head)
        applied = core.locate(writer.name).applied
        base, owed = workspace.agreement(ours.origin, applied, ours.base_image)
        origin, unread = workspace.scan()
        origin, unsettled = _without_changing_databases(core, origin, base)
        origin = replace(origin, tree=over_image(store, ours.base_image, origin.tree, base))
        unread += unsettled
        theirs = Snapshot(workspace.giving_back(owed, origin.tree))
        target, refused, notices = _combine(
            core, writer, _WORKSPACE, Snapshot(base), ours, theirs, on_conflict
        )
        origin = _without(store, origin, refused, base)
        is_same = same(store.trees, base, origin.tree)
        if is_same and not owed and not metadata_changes(store.trees, base, origin.tree):
            rest = "the rest" if refused or unsettled else "all"
            summary = f"Nothing to sync: {writer.name} has {rest} of the workspace."
            return Report(summary, (), mended + unread + notices)
        outcome = Synced(notices=(*mended, *unread, *notices))
        target = _with_origin(core, target, origin, ours)
        paths, notices = _commit(core, writer, f"sync {writer.name}", outcome, target)
    summary = f"Synced {writer.name} with the workspace: {count(len(paths), 'file')} changed."
    return Report(summary, paths, notices)


def _without_changing_databases(core: Core, origin: Origin, base: Entry) -> tuple[Origin, Notices]:
    """Leave out each database that was written while it was read, as its parts may not match.

    If a second reading finds every part the same, there was a moment when they were all like that.
    """
    workspace, trees = core.workspace, core.store.trees
    _, merge = workspace.merge(base, base, origin.tree)
    if not merge.taken_databases:
        return origin, ()
    again = workspace.scan()[0].tree

    def has_changed(path: bytes) -> bool:
        entries = (trees.find(origin.tree, path), trees.find(again, path))
        return any(holds_data(path, entry) for entry in entries) and not same(trees, *entries)

    changing = [db.paths for db in merge.taken_databases if any(map(has_changed, db.paths))]
    if not changing:
        return origin, ()
    as_before = {path: trees.find(base, path) for paths in changing for path in paths}
    origin = replace(origin, tree=core.store.edited(origin.tree, as_before))
    names = listed([paths[0] for paths in changing])
    text = f"Left out, as a program was writing to them: {names}. Stop it, and sync again."
    return origin, (Notice("database-in-use", text),)


def _combine(
    core: Core,
    writer: Writer,
    label: str,
    base: Snapshot,
    ours: Snapshot,
    theirs: Snapshot,
    on_conflict: OnConflict | None,
) -> tuple[Snapshot, list[bytes], Notices]:
    """Return our snapshot with their changes, the workspace's paths where ours won, and notices."""
    store, ignores, now = core.store, core.workspace.ignores(), time.time_ns()
    name = writer.name
    resolution = resolution_for(on_conflict, name, label)
    databases: dict[bytes, Database] = {}
    use_inside, use_outside = _use(writer, ours)

    def must_agree(path: bytes) -> bool:
        key_file = databases[path].key_file if path in databases else path
        holders = (s.workspace for s in (ours, theirs) if store.trees.find(s.workspace, key_file))
        return not is_git(path) and not all(ignores.ignored(root, key_file) for root in holders)

    def resolve(path: bytes) -> Resolution | None:
        """Nobody would look for markers in a file that Git ignores, so only --theirs goes there."""
        if resolution and (must_agree(path) or (on_conflict == "theirs" and not is_git(path))):
            return resolution
        return None

    def merge_from(start: Entry) -> tuple[Entry, Merge]:
        with store.edit() as editor:
            merge = Merge(editor, by_line=_merges_by_line, now=now, use=use_inside, resolve=resolve)
            return merge.trees(start, ours.workspace, theirs.workspace), merge

    tree, inside = merge_from(base.workspace)
    if label == _WORKSPACE and inside.contested:
        later = later_base(core, base.workspace, ours.workspace, inside.contested)
        if later != base.workspace:
            tree, inside = merge_from(later)
    databases |= inside.kept_databases
    if busy := list(filter(must_agree, inside.open_databases)):
        remedy = f"Stop what has that database open in {name}, or keep it with --ours."
        raise conflict(f"{label} and a running program", busy, remedy)
    if conflicts := list(filter(must_agree, inside.conflicts)):
        remedy = choices(name, label, resolution)
        raise conflict(f"{name} and {label}", conflicts, remedy, databases=databases)
    tree, unmerged, git_notices = _merge_repositories(
        core, (name, label), resolution, (base, ours, theirs), tree, inside
    )
    system, kept, modes, busy = _merge_system(
        store, base.system, ours.system, theirs.system, now, ours.base_image, use_outside
    )
    merged, busy = replace(ours, workspace=tree, system=system), inside.open_databases + busy
    kept = [path for path in unmerged + kept if path not in busy]
    if ours.disk == base.disk:
        merged = replace(merged, disk=theirs.disk)
    elif theirs.disk not in (base.disk, ours.disk):
        kept.append(b"all that is outside the workspace")
    notices = (
        *overruled(name, inside.overruled + modes),
        *settled(resolution, inside),
        *git_notices,
    )
    if kept:
        text = f"Both sides changed these, and {name} keeps its own: {listed(kept)}."
        notices = (Notice("changes-not-merged", text), *notices)
    if busy:
        text = f"A process of {name} has these databases open, so it keeps its own: {listed(busy)}."
        notices = (Notice("database-in-use", text), *notices)
    side_files = [path for database in databases.values() for path in database.paths[1:]]
    return merged, inside.conflicts + side_files, notices


def _use(writer: Writer, snapshot: Snapshot) -> tuple[Use, Use]:
    """What a branch's processes write to in its workspace, and outside it."""
    pids = [process.pid for process in snapshot.processes]
    paths = writer.sandbox.files_in_use(writer.head.snapshot) if writer.sandbox else ()
    inside = {path for path in paths if not os.path.isabs(path)}
    outside = {path[1:] for path in paths if os.path.isabs(path)}
    return Use(pids, inside), Use(pids, {p for p in outside if not is_within(p, _SHARED_MEMORY)})


def _merge_repositories(
    core: Core,
    names: tuple[str, str],
    resolution: Resolution | None,
    sides: tuple[Snapshot, Snapshot, Snapshot],
    tree: Entry,
    files: Merge,
) -> tuple[Entry, list[bytes], Notices]:
    """Return the tree with each `.git` merged by Git, the conflicts that are left, and notices."""
    base, ours, theirs = sides
    applied = core.workspace.applied_commits(ours.origin, core.locate(names[0]).applied)
    context = Context(core.store, *names, resolution, applied if names[1] == _WORKSPACE else (), {})
    found = Repositories(context, core.workspace.path, tree, set(files.contested))
    found.merge(base.workspace, ours.workspace, theirs.workspace)
    left = [path for path in files.conflicts if not found.has_corrected(path)]
    return found.tree, left, tuple(found.notices)


def _merges_by_line(path: bytes) -> bool:
    """Apart from its settings, Git's own files are text that only Git can merge."""
    return not is_git(path) or path.endswith((b"/config", b"/info/exclude"))


def _merge_system(
    store: Store,
    base: Entry | None,
    ours: Entry | None,
    theirs: Entry | None,
    now: int,
    image: BaseImage | None,
    use: Use,
) -> tuple[Entry | None, list[bytes], list[bytes], list[bytes]]:
    """Merge what was written outside the workspace.

    Also list the files and the modes where ours won, and the open databases among those files.
    """
    if theirs is None or theirs == base:
        return ours, [], [], []
    ours = ours or replace(theirs, content=EMPTY_DIRECTORY.content)

    def is_beneath(path: bytes) -> bool:
        return bool(images.locate(store, image, path)) if image else os.path.lexists(b"/" + path)

    with store.edit() as editor:
        merge = Merge(editor, by_line=_merges_by_line, now=now, beneath=is_beneath, use=use)
        merged = merge.trees(base or EMPTY_DIRECTORY, ours, theirs)
        if use.pids:
            # The target keeps its processes, and so the memory that they share through files.
            shared = editor.listing(node_of(editor.find(ours, _SHARED_MEMORY)))
            own_memory = {join(_SHARED_MEMORY, name): entry for name, entry in shared.items()}
            merged = editor.edit_paths(merged, own_memory)
    # A file that each side was the first to write has its common version beneath the branch.
    find, joined = store.trees.find, {}
    with store.edit() as editor:
        again = Merge(editor, by_line=_merges_by_line, now=now)
        for path in merge.conflicts:
            own, other = find(ours, path), find(theirs, path)
            if find(base, path) or path in merge.kept_databases or not (own and other):
                continue
            if (common := _file_beneath(store, image, path)) and (
                new := again.file(path, common, own, other)
            ):
                joined[path] = new
        merged = editor.edit_paths(merged, joined)
    kept = [b"/" + path for path in merge.conflicts if path not in joined]
    modes = [b"/" + path for path in merge.overruled + again.overruled]
    return merged, kept, modes, [b"/" + path for path in merge.open_databases]


def _file_beneath(store: Store, image: BaseImage | None, path: bytes) -> Entry | None:
    if not (place := images.locate(store, image, path) if image else b"/" + path):
        return None
    directory, name = os.path.split(place)
    with suppress(OSError), files.directory(directory) as parent, store.objects.batch() as batch:
        status = os.lstat(name, dir_fd=parent)
        if status.st_size <= LINE_MERGE_LIMIT:
            return files.read_entry(batch, parent, name, status)
    return None


def _without(store: Store, origin: Origin, refused: list[bytes], earlier: Entry) -> Origin:
    """An edit that a branch refused must not count as read, or `apply --all` would replace it."""
    find = store.trees.find
    held = {
        path: find(earlier, path)
        for path in refused
        if not is_git(path) and find(origin.tree, path)
    }
    return replace(origin, tree=store.edited(origin.tree, held)) if held else origin


def _with_origin(core: Core, target: Snapshot, origin: Origin, behind: Snapshot) -> Snapshot:
    """Give the target a later origin, whose rules may no longer ignore what `behind` changed.

    The next apply must not harm the user's copies of those paths. So what `behind` removed comes
    back, and what it rewrote stays protected.
    """
    workspace, tree, trees = core.workspace, target.workspace, core.store.trees
    if origin.tree != behind.origin.tree or behind.origin.protected:
        guarded = workspace.select(origin.tree, behind.workspace, origin=behind.origin)
        if guarded.ignored:
            exposed = workspace.select(origin.tree, behind.workspace, origin=origin)
            rewritten = {
                path
                for path in set(guarded.ignored) - set(exposed.ignored)
                if trees.find(behind.workspace, path)
                and not same(trees, trees.find(origin.tree, path), trees.find(tree, path))
            }
            if rewritten:
                origin = replace(origin, protected=tuple(sorted({*origin.protected, *rewritten})))
                exposed = workspace.select(origin.tree, behind.workspace, origin=origin)
            _refuse_replaced(guarded.blocked, set(guarded.ignored) - set(exposed.ignored))
            tree, _ = workspace.merge(exposed.tree, tree, guarded.tree)
    return replace(target, workspace=tree, origin=origin)


def _refuse_replaced(directories: list[bytes], returning: set[bytes]) -> None:
    """A file cannot come back into a directory whose name another file has taken."""
    if taken := [d for d in directories if any(path.startswith(d + b"/") for path in returning)]:
        sides = "a branch's files and directories that hold once-ignored files"
        raise conflict(sides, taken, "Rename those files in the branch, and try again.")


def _refuse_late_writes(core: Core, writer: Writer, paths: tuple[str, ...]) -> None:
    """A command in another terminal may have written one of the paths while they were merged."""
    merged_from = core.snapshot(writer.head).workspace
    writer.save_background()
    late = decoded(core.workspace.edits(merged_from, core.snapshot(writer.head).workspace))
    if both := sorted(set(late).intersection(paths)):
        raise BusyError(f"A command in {writer.name} is writing {listed(both)}. Try again.")


def _commit(
    core: Core,
    writer: Writer,
    title: str | None,
    outcome: Outcome,
    target: Snapshot,
    *merged: str,
) -> tuple[tuple[str, ...], Notices]:
    """Put the sandbox in the target state and commit it. Return the changed paths and notices."""
    store, before = core.store, writer.head
    target_id = store.put_snapshot(replace(target, parent=before.snapshot))
    old = core.snapshot(before).workspace
    paths = decoded(core.workspace.edits(old, target.workspace))
    sandbox = writer.sandbox
    if sandbox and sandbox.has_jobs():
        _refuse_late_writes(core, writer, paths)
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
