"""Which files a step changed, and which are still to be applied."""

from rich.console import RenderableType

from forkback.cli.chat.drawing import patch_lines, styled
from forkback.repo.diff import compared
from forkback.repo.repo import Branch, Repo, core_of
from forkback.repo.report import count, decoded, listed
from forkback.repo.workspace import changed_paths
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry
from forkback.trace.commit import Commit

_MOST_FILES = 20
_MOST_BYTES = 1 << 20
_MOST_LINES = 40


def unapplied(branch: Branch) -> list[bytes]:
    """The paths that `diff` would show, without the cost of a patch."""
    core = core_of(branch)
    with core.store.pinned():
        base, chosen = compared(core, branch, None)
        return changed_paths(core.store.trees, base, chosen.tree)


def files_in(repo: Repo, tree: Entry) -> tuple[str, ...]:
    """Those outside `.git` that Git does not ignore."""
    with core_of(repo).store.pinned():
        return decoded(_paths(repo, EMPTY_DIRECTORY, tree))


def changes_of(repo: Repo, commit: Commit) -> list[RenderableType]:
    """A step's patch, or only the paths if it is a large one."""
    core = core_of(repo)
    store, parent = core.store, core.history.commit(commit.parents[0])
    if parent.snapshot == commit.snapshot:
        return []
    with store.pinned():
        trees = [store.snapshot(each.snapshot).workspace for each in (parent, commit)]
        if not (paths := _paths(repo, *trees)):
            return []
        entries = (store.trees.find(tree, path) for tree in trees for path in paths)
        small = len(paths) <= _MOST_FILES and sum(e.size for e in entries if e) <= _MOST_BYTES
    if small and (patch := repo.diff(parent, commit).patch):
        return [patch_lines(patch, _MOST_LINES)]
    return [styled(f"Changed {count(len(paths), 'path')}: {listed(paths)}")]


def _paths(repo: Repo, old: Entry, new: Entry) -> list[bytes]:
    core = core_of(repo)
    return changed_paths(core.store.trees, old, core.workspace.select(old, new).tree)
