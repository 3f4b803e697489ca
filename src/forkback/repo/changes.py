"""Which changes to the workspace may leave a branch, for `apply` and for whatever shows them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from forkback.errors import UsageError
from forkback.notices import Notice
from forkback.repo.core import Core, Revision
from forkback.repo.over_image import if_present
from forkback.repo.report import listed
from forkback.repo.workspace import Rewrite, changed_paths, counted_changes
from forkback.snapshot.tree import Change, Entry

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Changes:
    """What `apply` would write of one revision, or what leads from it to a second one.

    Its user holds a pin. With `ignored`, it includes what Git ignores. With `paths`, it has
    only what is at or below those.
    """

    def __init__(
        self,
        core: Core,
        first: Revision,
        second: Revision | None = None,
        *,
        ignored: bool = False,
        paths: Paths = (),
    ) -> None:
        self.store = core.store
        self.source = core.locate(first)
        self.snapshot = core.snapshot(self.source.commit)
        self.image = if_present(self.store, self.snapshot.base_image)
        self.owed: list[Rewrite] = []
        if second is None:
            new, origin = self.snapshot.workspace, self.snapshot.origin
            self.old, self.owed = core.workspace.agreement(origin, self.source.applied, self.image)
        else:
            new, origin = core.snapshot(core.locate(second).commit).workspace, None
            self.old = self.snapshot.workspace
        self.chosen = _chosen(core, paths, self.old, new)
        self.selection = core.workspace.select(
            self.old, new, ignored=ignored, origin=origin, paths=self.chosen
        )
        self.new = self.selection.tree
        self.paths = changed_paths(self.store.trees, self.old, self.new)

    def __iter__(self) -> Iterator[Change]:
        return counted_changes(self.store.trees, self.old, self.new)

    def patch(self, change: Change) -> bytes:
        from forkback.snapshot.patch import patch  # `exec` loads this module, and shows no patch.

        return patch(self.store.objects, change)

    def skipped(self) -> Iterator[Notice]:
        chosen = self.selection
        if chosen.ignored:
            text = f"Skipped what Git ignores (--all includes it): {listed(chosen.ignored)}."
            yield Notice("skipped-ignored", text)
        if chosen.git:
            text = (
                f"Skipped Git's own files (apply --commits brings commits): {listed(chosen.git)}."
            )
            yield Notice("skipped-git", text)
        if chosen.special:
            text = f"Skipped sockets, pipes and devices: {listed(chosen.special)}."
            yield Notice("skipped-special", text)


def _chosen(core: Core, paths: Paths, *trees: Entry) -> list[bytes]:
    """A mistyped path is refused, as it would otherwise pass for one with no changes."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not (chosen := [core.workspace.relative(path) for path in given]):
        return []
    find = core.store.trees.find
    if unknown := [path for path in chosen if not any(find(tree, path) for tree in trees)]:
        raise UsageError(f"Neither side has {listed(unknown)}. Name files or directories.")
    return chosen


@contextmanager
def changes(core: Core, first: Revision, second: Revision | None = None) -> Iterator[Changes]:
    """What `Repo.diff` would show, without the cost of a patch. `gc` waits for the block to end."""
    with core.store.pinned():
        yield Changes(core, first, second)


def sizes(change: Change) -> list[int]:
    return [entry.size for entry in (change.old, change.new) if entry]


def kind(change: Change) -> str:
    return "added" if not change.old else "changed" if change.new else "removed"
