"""Changes to the workspace a file at a time, for programs that filter them or show them apart."""

import os
from typing import NamedTuple

from forkback.repo.apply import skipped
from forkback.repo.diff import compared
from forkback.repo.repo import Repo, Revision, core_of
from forkback.repo.workspace import changed_paths
from forkback.snapshot.tree import Change


class Changes(NamedTuple):
    files: dict[str, Change]
    """By their paths within the workspace."""
    notices: list[str]


def changes(repo: Repo, first: Revision, second: Revision | None = None) -> Changes:
    """What `Repo.diff` would show. The caller holds a pin for as long as it reads their content."""
    core = core_of(repo)
    store = core.store
    old, chosen = compared(core, first, second)
    find = store.trees.find
    files = {
        os.fsdecode(path): Change(path, find(old, path), find(chosen.tree, path))
        for path in changed_paths(store.trees, old, chosen.tree)
    }
    return Changes(files, list(skipped(chosen)))
