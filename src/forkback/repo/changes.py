"""Changes to the workspace a file at a time, for programs that filter them or show them apart."""

from collections.abc import Iterator
from contextlib import contextmanager

from forkback.repo.core import Core
from forkback.repo.diff import compared
from forkback.repo.repo import Repo, Revision, core_of
from forkback.repo.workspace import changed_paths
from forkback.snapshot.patch import patch
from forkback.snapshot.tree import Change


class Changes:
    def __init__(self, core: Core, first: Revision, second: Revision | None) -> None:
        self.store = core.store
        self._old, self.selection = compared(core, first, second)
        self.paths = changed_paths(self.store.trees, self._old, self.selection.tree)

    def __iter__(self) -> Iterator[Change]:
        return map(self.at, self.paths)

    def at(self, path: bytes) -> Change:
        find = self.store.trees.find
        return Change(path, find(self._old, path), find(self.selection.tree, path))

    def patch(self, change: Change) -> bytes:
        return patch(self.store.objects, change)


@contextmanager
def changes(repo: Repo, first: Revision, second: Revision | None = None) -> Iterator[Changes]:
    """What `Repo.diff` would show, without the cost of a patch. `gc` waits for the block to end."""
    with core_of(repo).store.pinned():
        yield Changes(core_of(repo), first, second)


def sizes(change: Change) -> list[int]:
    return [entry.size for entry in (change.old, change.new) if entry]
