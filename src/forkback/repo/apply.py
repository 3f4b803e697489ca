"""Writing a branch's changes to the workspace, and taking them out again."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import filterfalse

import msgspec
from msgspec.structs import replace

from forkback.errors import ConflictError, UsageError
from forkback.notices import Notice, Notices
from forkback.repo import in_use
from forkback.repo.changes import Changes, Paths
from forkback.repo.core import Core, Revision
from forkback.repo.git.commits import Commits
from forkback.repo.git.head import HeadMove
from forkback.repo.git.pulled import later_base
from forkback.repo.installs import installs_needed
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
from forkback.repo.workspace import Applied, Rewrite, changed_paths
from forkback.sandbox.protocol import TEMPORARY
from forkback.snapshot import hardlinks, owners
from forkback.snapshot.directory import INHERITED, Links
from forkback.snapshot.ignore import is_git, is_within
from forkback.snapshot.merge import Merge, real_changes
from forkback.snapshot.metadata import metadata_changes
from forkback.snapshot.resolution import OnConflict, Resolution, resolution_for
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, join, node_of
from forkback.snapshot.xattrs import CAPABILITY
from forkback.trace.operations import Operation


def apply(
    core: Core,
    revision: Revision,
    *,
    ignored: bool,
    paths: Paths = (),
    commits: bool = False,
    on_conflict: OnConflict | None = None,
    review: Review | None = None,
) -> Report:
    store, workspace = core.store, core.workspace
    workspace.require()
    notices = core.save_background(revision)
    with workspace.locked() as mended, store.pinned():
        found = Changes(core, revision, ignored=ignored, paths=paths)
        source, snapshot, base = found.source, found.snapshot, found.old
        resolution = resolution_for(on_conflict, "the workspace", source.label)
        heads, moved, not_moved = _fast_forwards(core, found) if commits else ((), [], ())
        skipped = (each for each in found.skipped() if not (commits and each.code == "skipped-git"))
        notices += (*mended, *skipped, *not_moved)
        if not found.chosen:
            notices += tuple(_outside(store, snapshot))
            notices += tuple(_attributes_alone(store, base, snapshot.workspace))
        if found.new == base and not found.owed and not heads:
            what = "no new changes there" if found.chosen else "no new changes"
            return Report(f"Nothing to apply: {source.label} has {what}.", (), notices)
        if found.selection.blocked:
            raise conflict(
                f"files of {source.label} and directories that hold ignored files or .git",
                found.selection.blocked,
                "Move those directories away and sync, or replace ignored files with --all.",
            )
        new, rewrite, merge, planned = _plan(core, found, resolution)
        notices += planned
        if review:
            review(Proposal(rewrite.before, rewrite.after, notices))
        given = tuple(move.new for move in heads)
        record = Applied(base, new, time.time(), source.applied, snapshot.origin, given)
        applied = store.put_record(record)
        groups = _changing_groups(store, base, snapshot.workspace, found.paths)
        rewrite = Rewrite(rewrite.before, _as_users_files(store, rewrite), applied, groups, heads)
        written = store.put_record(rewrite)
        title = f"apply {source.label}"
        with (
            workspace.rewriting(rewrite) as links,
            core.unlocked_transaction(title, source.branch) as tx,
        ):
            tx.set_applied(applied)
            tx.written = written
    changed = changed_paths(store.trees, rewrite.before, rewrite.after)
    summary = f"Applied {source.label}: {count(len(changed), 'file')} changed in the workspace."
    notices += (*overruled("the workspace", merge.overruled), *_describe_links(links))
    present = [path for path in changed if store.trees.find(rewrite.after, path)]
    notices += (*settled(resolution, merge), *installs_needed(present))
    return Report(" ".join([summary, *moved]), decoded(changed), notices)


def _plan(
    core: Core, found: Changes, resolution: Resolution | None
) -> tuple[Entry, Rewrite, Merge, Notices]:
    """Return the tree that the two will agree on, how to write it, its merge and notices."""
    store, workspace, base, label = core.store, core.workspace, found.old, found.source.label
    choice = resolution.choice if resolution else None
    notices: Notices = ()
    start, new, image = base, found.new, found.image
    rewrite, merge = workspace.plan(start, new, found.owed, resolution, image)
    if merge.contested:
        start = later_base(core, base, found.snapshot.workspace, merge.contested)
        rewrite, merge = workspace.plan(start, new, found.owed, resolution, image)
    if choice == "ours" and (busy := _in_use(core, rewrite, merge)):
        start, new = (_leaving_out(store, base, tree, busy, merge) for tree in (start, new))
        rewrite, merge = workspace.plan(start, new, found.owed, resolution, image)
        text = f"Left for a later apply, as a program is writing them: {listed(list(busy))}."
        notices += (Notice("skipped-in-use", text),)
    remedy = f"Compare them with `forkback diff {label}`. "
    remedy += choices("the workspace", label, resolution)
    _refuse_conflicts(label, merge, remedy)
    notices += _check_writers(core, label, rewrite, merge, choice)
    return new, rewrite, merge, notices


def _fast_forwards(core: Core, found: Changes) -> tuple[tuple[HeadMove, ...], list[str], Notices]:
    """The moves that bring in a revision's Git commits, a sentence for each, and notices."""
    if found.chosen:
        raise UsageError("A commit cannot be applied in part. Give either paths or --commits.")
    commits = Commits(core, found.snapshot.workspace, found.source.label)
    moves = tuple(commits.fast_forwards())
    return moves, [commits.describe(move) for move in moves], tuple(commits.notices)


@contextmanager
def reversing(
    core: Core, operation: Operation, review: Review | None, *, back: bool
) -> Iterator[tuple[str, ...]]:
    """Undo or redo an apply, in one transaction with the block, which gets the paths written."""
    store, workspace = core.store, core.workspace
    assert operation.written
    done = load_rewrite(store, operation.written)
    old, new = (done.after, done.before) if back else (done.before, done.after)
    label = f"{'undoing' if back else 'redoing'} `{operation.title}`"
    rewrite, merge = workspace.plan(old, new)
    remedy = "Set your edits of those lines aside, and try again."
    _refuse_conflicts(label, merge, remedy)
    if busy := _in_use(core, rewrite, merge):
        raise _in_use_error(label, busy, "Stop that, and try again.")
    if review:
        review(Proposal(rewrite.before, rewrite.after))
    after = rewrite.after if back else _as_users_files(store, rewrite)
    heads = tuple(move.reversed() if back else move for move in done.heads)
    rewrite = replace(rewrite, after=after, hard_links=done.hard_links, heads=heads)
    _, applied = next(workspace.applies(done.applied))
    with workspace.rewriting(rewrite), core.unlocked_transaction(None, operation.branch) as tx:
        tx.set_applied(applied.previous if back else done.applied)
        yield decoded(changed_paths(store.trees, rewrite.before, rewrite.after))


def _as_users_files(store: Store, rewrite: Rewrite) -> Entry:
    """The tree to write, in which a branch grants no rights and removes no attributes."""
    edits = {}
    with store.edit() as editor:
        for path, old, new in real_changes(editor, rewrite.before, rewrite.after):
            if new is None or (new.is_dir and old and old.is_dir):
                continue
            given = {name: value for name, value in new.xattrs if name.startswith(b"user.")}
            given.pop(owners.XATTR, None)  # An image's users mean nothing on the host.
            owner = (INHERITED, INHERITED)
            if old and old.is_file and new.is_file:
                owner, given = (old.uid, old.gid), dict(old.xattrs) | given
                given.pop(CAPABILITY, None)  # The kernel drops it on any write, like set-id bits.
            edits[path] = replace(
                new,
                mode=new.mode & ~0o7000 if new.is_file else new.mode,
                uid=owner[0],
                gid=owner[1],
                xattrs=tuple(sorted(given.items())),
            )
        return editor.edit_paths(rewrite.after, edits)


def _changing_groups(
    store: Store, old: Entry, new: Entry, paths: list[bytes]
) -> tuple[tuple[bytes, ...], ...]:
    """The names of each file with hard links that has one among `paths`, in either tree."""
    groups = defaultdict(list)
    for path, *versions in hardlinks.changes(store.trees, old, new):
        for side, entry in enumerate(versions):
            if entry and entry.hard_link:
                groups[side, entry.hard_link].append(path)
    written = set(paths)
    return tuple(tuple(names) for names in groups.values() if not written.isdisjoint(names))


def _refuse_conflicts(label: str, merge: Merge, remedy: str) -> None:
    if merge.conflicts:
        sides = f"{label} and the workspace"
        raise conflict(sides, merge.conflicts, remedy, databases=merge.kept_databases)


def _check_writers(
    core: Core, label: str, rewrite: Rewrite, merge: Merge, on_conflict: OnConflict | None
) -> Notices:
    """Only --theirs replaces a file that a program is writing, and never an open database."""
    if not (busy := _in_use(core, rewrite, merge)):
        return ()
    remedy = "Stop that and try again, or leave those for later with --ours."
    if _database_parts(merge, busy):
        raise _in_use_error(label, busy, remedy)
    if on_conflict != "theirs":
        raise _in_use_error(label, busy, f"{remedy} --theirs replaces them even so.")
    programs = listed(sorted(set(busy.values())))
    text = f"Replaced while open: {listed(list(busy))}. Restart {programs}, or its writes are lost."
    return (Notice("replaced-in-use", text),)


def _database_parts(merge: Merge, paths: Collection[bytes]) -> list[bytes]:
    """All the parts of each database to be written that one of these paths belongs to."""
    return [
        part
        for database in merge.taken_databases
        if any(is_within(path, part) for path in paths for part in database.paths)
        for part in database.paths
    ]


def _leaving_out(
    store: Store, base: Entry, new: Entry, paths: Collection[bytes], merge: Merge
) -> Entry:
    """The new tree without its changes to these paths and their databases."""
    left_out = {*paths, *_database_parts(merge, paths)}
    return store.edited(new, {path: store.trees.find(base, path) for path in left_out})


def _in_use_error(label: str, busy: dict[bytes, str], remedy: str) -> ConflictError:
    programs = listed(sorted(set(busy.values())))
    return conflict(f"{label} and a running program", list(busy), f"In use by {programs}. {remedy}")


def _in_use(core: Core, rewrite: Rewrite, merge: Merge) -> dict[bytes, str]:
    """Each path to be written that a program on the host is writing too, with that program."""
    trees, before, root = core.store.trees, rewrite.before, os.fsencode(core.workspace.path)
    parts = set()
    for path in (path for database in merge.taken_databases for path in database.paths):
        if entry := trees.find(before, path):
            below = trees.changes(None, entry, path)
            parts |= {path, *(inner for inner, _, found in below if found and found.is_file)}
    changes = real_changes(trees, before, rewrite.after)
    paths = parts | {path for path, old, _ in changes if old and old.is_file}
    whole = {join(root, path): path for path in paths}
    found = in_use.writers(whole, {join(root, path) for path in parts})
    return {whole[path]: program for path, program in found.items()}


def _describe_links(links: Links) -> Iterator[Notice]:
    if links.followed:
        text = f"The other hard links to these changed with them: {listed(links.followed)}."
        yield Notice("hard-links-followed", text)
    if links.parted:
        text = f"These no longer share a file with their other hard links: {listed(links.parted)}."
        yield Notice("hard-links-parted", text)


def load_rewrite(store: Store, object_id: bytes) -> Rewrite:
    return msgspec.msgpack.decode(store.objects.get(object_id), type=Rewrite)


def _attributes_alone(store: Store, old: Entry, new: Entry) -> Iterator[Notice]:
    """An attribute that is missing does not count, as a sandbox drops those that it cannot hold."""

    def attributes(root: Entry, path: bytes) -> set[tuple[bytes, bytes]]:
        entry = store.trees.find(root, path)
        return set(entry.xattrs if entry else ())

    changed = filterfalse(is_git, metadata_changes(store.trees, old, new))
    if paths := [path for path in changed if attributes(new, path) - attributes(old, path)]:
        text = f"Skipped changes to extended attributes alone: {listed(paths)}."
        yield Notice("skipped-attributes", text)


def _outside(store: Store, snapshot: Snapshot) -> Iterator[Notice]:
    """Name each place by the deepest directory that holds all that was written there."""
    system, own, places = snapshot.system, os.fsencode(TEMPORARY[1:]), []
    if system and store.trees.find(system, own):
        system = store.edited(system, {own: None})
    for name, entry in sorted(store.trees.listing(node_of(system)).items()):
        path = b"/" + name
        while len(below := store.trees.listing(node_of(entry))) == 1:
            [(name, entry)] = below.items()
            path += b"/" + name
        is_from_pull = entry.is_link and entry.content == snapshot.origin.path
        if below or not (entry.is_dir or is_from_pull):
            places.append(path)
    if places:
        text = f"Skipped what was written outside the workspace: {listed(places)}."
        yield Notice("skipped-outside", text)
