"""What a branch changed, or what differs between two commits."""

import os
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from forkback.notices import Notice, Notices
from forkback.repo.changes import Changes, Paths, kind
from forkback.repo.core import Core, Revision
from forkback.repo.over_image import over_image
from forkback.repo.report import decoded, explained, listed
from forkback.repo.workspace import changed_paths, counted_changes
from forkback.snapshot.ignore import is_git
from forkback.snapshot.lines import invisible_changes
from forkback.snapshot.merge import real_changes
from forkback.trace.commit import Commit


class Diff(Struct, frozen=True):
    patch: bytes
    """In the form that `git apply` takes."""
    paths: tuple[str, ...]
    notices: Notices


def diff(
    core: Core, first: Revision, second: Revision | None, *, ignored: bool, paths: Paths = ()
) -> Diff:
    trees, notices = core.store.trees, list(core.save_background(first, second))
    with core.store.pinned():
        found = Changes(core, first, second, ignored=ignored, paths=paths)
        sections = {c.path: found.patch(c) for c in real_changes(trees, found.old, found.new)}
        owed = {path for r in found.owed for path in changed_paths(trees, r.before, r.after)}
        notices += _invisible(core, found, sections)
    notices += found.skipped()
    if owed:
        text = f"Apply also gives back your edits that an apply changed: {listed(sorted(owed))}."
        notices.append(Notice("edits-given-back", text))
    if unsaid := [path for path in found.paths if not sections[path]]:
        text = f"A patch cannot hold these empty directories or modes: {listed(unsaid)}."
        notices.append(Notice("not-in-patch", text))
    return Diff(b"".join(sections.values()), decoded(found.paths), tuple(notices))


def _invisible(core: Core, found: Changes, sections: dict[bytes, bytes]) -> Iterator[Notice]:
    """Explain the changes of line endings and byte order marks, with one notice for each kind."""
    alike = defaultdict(list)
    for path, section in sections.items():
        if b"\r" in section or BOM_UTF8 in section:
            entries = (core.store.trees.find(tree, path) for tree in (found.old, found.new))
            sides = [entry for entry in entries if entry and entry.is_file]
            if len(sides) == 2:
                texts = (core.store.objects.content(side.content, side.size) for side in sides)
                alike[" ".join(invisible_changes(*texts))].append(path)
    for text, paths in alike.items():
        if text:
            yield Notice("invisible-change", f"{listed(paths)}: {text}")


@explained()
def unsynced(
    core: Core, revisions: Sequence[Revision], *, if_cheap: bool = False
) -> list[tuple[str, ...]]:
    """List the user's edits that each revision lacks, reading the workspace only once."""
    workspace = core.workspace
    with core.store.pinned():
        bases = []
        for source in map(core.locate, revisions):
            snapshot = core.snapshot(source.commit)
            base, _ = workspace.agreement(snapshot.origin, source.applied, snapshot.base_image)
            bases.append((base, snapshot.base_image))
        present = workspace.scan_if_small() if if_cheap else workspace.scan()[0].tree
        edits = {}
        for base, image in set(bases):
            shown = over_image(core.store, image, present, base) if present else base
            edits[base, image] = decoded(workspace.edits(base, shown))
    return [edits[each] for each in bases]


def changed_by(core: Core, commit: Commit) -> dict[str, str]:
    """Each workspace path outside `.git` that one step changed, and how."""
    if not commit.parents:
        return {}
    parent = core.history.commit(commit.parents[0])
    old, new = (core.snapshot(side).workspace for side in (parent, commit))
    changes = counted_changes(core.store.trees, old, new)
    return {os.fsdecode(each.path): kind(each) for each in changes if not is_git(each.path)}
