"""Writing a branch's changes to the workspace, and taking them out again."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse

import msgspec
from msgspec.structs import replace

from forkback.notices import Notice
from forkback.repo import in_use
from forkback.repo.changes import Changes
from forkback.repo.core import Core, Revision
from forkback.repo.report import Report, conflict, count, decoded, listed, overruled
from forkback.repo.workspace import Applied, Rewrite, changed_paths
from forkback.sandbox.protocol import TEMPORARY
from forkback.snapshot import hardlinks
from forkback.snapshot.directory import INHERITED, Links
from forkback.snapshot.ignore import is_git
from forkback.snapshot.merge import Merge, real_changes
from forkback.snapshot.metadata import metadata_changes
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, join, node_of
from forkback.snapshot.xattrs import CAPABILITY
from forkback.trace.operations import Operation


def apply(core: Core, revision: Revision, *, ignored: bool) -> Report:
    store, workspace = core.store, core.workspace
    workspace.require()
    notices = core.save_background(revision)
    with workspace.locked() as mended, store.pinned():
        found = Changes(core, revision, ignored=ignored)
        source, snapshot, base = found.source, found.snapshot, found.old
        notices += (*mended, *found.skipped(), *_outside(store, snapshot))
        notices += tuple(_attributes_alone(store, base, snapshot.workspace))
        if found.new == base and not found.owed:
            return Report(f"Nothing to apply: {source.label} has no new changes.", (), notices)
        if found.selection.blocked:
            raise conflict(
                f"files of {source.label} and directories that hold ignored files or .git",
                found.selection.blocked,
                "Move those directories away and sync, or replace ignored files with --all.",
            )
        rewrite, merge = workspace.plan(base, found.new, found.owed)
        remedy = (
            f"Compare them with `forkback diff {source.label}`, make the two sides agree on those "
            "lines, and apply again."
        )
        _refuse_conflicts(core, source.label, rewrite, merge, remedy)
        record = Applied(base, found.new, time.time(), source.applied, snapshot.origin)
        applied = store.put_record(record)
        groups = _changing_groups(store, base, snapshot.workspace, found.paths)
        rewrite = Rewrite(rewrite.before, _as_users_files(store, rewrite), applied, groups)
        written = store.put_record(rewrite)
        title = f"apply {source.label}"
        with (
            workspace.rewriting(rewrite) as links,
            core.unlocked_transaction(title, source.branch) as tx,
        ):
            tx.set_applied(applied)
            tx.written = written
    paths = decoded(changed_paths(store.trees, rewrite.before, rewrite.after))
    summary = f"Applied {source.label}: {count(len(paths), 'file')} changed in the workspace."
    notices += (*overruled("the workspace", merge.overruled), *_describe_links(links))
    return Report(summary, paths, notices)


@contextmanager
def reversing(core: Core, operation: Operation, *, back: bool) -> Iterator[tuple[str, ...]]:
    """Undo or redo an apply, in one transaction with the block, which gets the paths written."""
    store, workspace = core.store, core.workspace
    assert operation.written
    done = load_rewrite(store, operation.written)
    old, new = (done.after, done.before) if back else (done.before, done.after)
    label = f"{'undoing' if back else 'redoing'} `{operation.title}`"
    rewrite, merge = workspace.plan(old, new)
    remedy = "Set your edits of those lines aside, and try again."
    _refuse_conflicts(core, label, rewrite, merge, remedy)
    after = rewrite.after if back else _as_users_files(store, rewrite)
    rewrite = replace(rewrite, after=after, hard_links=done.hard_links)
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


def _refuse_conflicts(core: Core, label: str, rewrite: Rewrite, merge: Merge, remedy: str) -> None:
    """Refuse to write over the user's edits, or over a file that a program is writing."""
    if merge.conflicts:
        sides = f"{label} and the workspace"
        raise conflict(sides, merge.conflicts, remedy, databases=merge.kept_databases)
    trees, before, root = core.store.trees, rewrite.before, os.fsencode(core.workspace.path)
    parts = set()
    for path in (path for database in merge.taken_databases for path in database.paths):
        if entry := trees.find(before, path):
            below = trees.changes(None, entry, path)
            parts |= {path, *(inner for inner, _, found in below if found and found.is_file)}
    changes = real_changes(trees, before, rewrite.after)
    paths = parts | {path for path, old, _ in changes if old and old.is_file}
    whole = {join(root, path): path for path in paths}
    if found := in_use.writers(whole, {join(root, path) for path in parts}):
        raise conflict(
            f"{label} and a running program",
            [whole[path] for path in found],
            f"In use by {listed(sorted(set(found.values())))}. Stop that, and try again.",
        )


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
        with store.edit() as editor:
            system = editor.edit_paths(system, {own: None})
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
