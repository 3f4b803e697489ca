"""Changes to the workspace a file at a time, for programs that filter them or show them apart."""

import os
from typing import NamedTuple

from forkback.repo.apply import skipped
from forkback.repo.repo import Repo, Revision
from forkback.repo.workspace import changed_paths
from forkback.snapshot.tree import Change


class Changes(NamedTuple):
    files: dict[str, Change]
    """By their paths within the workspace."""
    notices: list[str]


def changes(repo: Repo, first: Revision, second: Revision | None = None) -> Changes:
    """What `Repo.diff` would show. The caller holds a pin for as long as it reads their content."""
    store, source = repo._store, repo._locate(first)
    snapshot = store.snapshot(source.commit.snapshot)
    if second is None:
        old, new = repo._workspace.base(snapshot.origin, source.applied), snapshot.workspace
    else:
        old, new = snapshot.workspace, store.snapshot(repo.resolve(second).snapshot).workspace
    chosen, find = repo._workspace.select(old, new), store.trees.find
    files = {
        os.fsdecode(path): Change(path, find(old, path), find(chosen.tree, path))
        for path in changed_paths(store.trees, old, chosen.tree)
    }
    return Changes(files, list(skipped(chosen)))
