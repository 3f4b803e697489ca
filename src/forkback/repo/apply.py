"""Writing a branch's changes to the workspace, and taking them out again."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from forkback.repo.core import Core, Revision
from forkback.repo.report import Report, conflict, count, decoded, listed
from forkback.repo.workspace import Applied, Rewrite, changed_paths
from forkback.sandbox.protocol import TEMPORARY
from forkback.snapshot.ignore import Selection
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import node_of
from forkback.trace.operations import Operation


def apply(core: Core, revision: Revision, *, ignored: bool) -> Report:
    store, workspace = core.store, core.workspace
    workspace.require()
    with workspace.locked() as notices, store.pinned():
        source = core.locate(revision)
        snapshot = store.snapshot(source.commit.snapshot)
        origin = snapshot.origin
        base, owed = workspace.agreement(origin, source.applied)
        chosen = workspace.select(base, snapshot.workspace, ignored=ignored, earlier=origin.tree)
        notices += (*skipped(chosen), *_outside(store, snapshot))
        if chosen.tree == base and not owed:
            return Report(f"Nothing to apply: {source.label} has no new changes.", (), notices)
        if chosen.blocked:
            raise conflict(
                f"files of {source.label} and directories that hold ignored files or .git",
                chosen.blocked,
                "Move those directories away and sync, or replace ignored files with --all.",
            )
        rewrite, conflicts = workspace.plan(base, chosen.tree, owed)
        if conflicts:
            raise conflict(
                f"{source.label} and the workspace",
                conflicts,
                f"Compare them with `forkback diff {source.label}`, make the two sides agree on "
                "those lines, and apply again.",
            )
        record = Applied(base, chosen.tree, time.time(), source.applied, origin)
        applied = store.put_record(record)
        written = store.put_record(replace(rewrite, applied=applied))
        title = f"apply {source.label}"
        with workspace.rewriting(rewrite), core.unlocked_transaction(title, source.branch) as tx:
            tx.set_applied(applied)
            tx.written = written
    paths = decoded(changed_paths(store.trees, rewrite.before, rewrite.after))
    summary = f"Applied {source.label}: {count(len(paths), 'file')} changed in the workspace."
    return Report(summary, paths, notices)


@contextmanager
def turning(core: Core, operation: Operation, *, back: bool) -> Iterator[tuple[str, ...]]:
    """Undo or redo an apply, in one transaction with the block. It gives the paths written."""
    store, workspace = core.store, core.workspace
    assert operation.written
    done = load_rewrite(store, operation.written)
    old, new = (done.after, done.before) if back else (done.before, done.after)
    rewrite, conflicts = workspace.plan(old, new)
    if conflicts:
        raise conflict(
            f"{'undoing' if back else 'redoing'} `{operation.title}` and your later edits",
            conflicts,
            "Set your edits of those lines aside, and try again.",
        )
    _, applied = next(workspace.applies(done.applied))
    with workspace.rewriting(rewrite), core.unlocked_transaction(None, operation.branch) as tx:
        tx.set_applied(applied.previous if back else done.applied)
        yield decoded(changed_paths(store.trees, rewrite.before, rewrite.after))


def load_rewrite(store: Store, object_id: bytes) -> Rewrite:
    return msgspec.msgpack.decode(store.objects.get(object_id), type=Rewrite)


def skipped(chosen: Selection) -> Iterator[str]:
    if chosen.ignored:
        yield f"Skipped what Git ignores (--all includes it): {listed(chosen.ignored)}."
    if chosen.git:
        yield f"Skipped Git's own files: {listed(chosen.git)}."
    if chosen.special:
        yield f"Skipped sockets, pipes and devices: {listed(chosen.special)}."


def _outside(store: Store, snapshot: Snapshot) -> Iterator[str]:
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
        yield f"Skipped what was written outside the workspace: {listed(places)}."
