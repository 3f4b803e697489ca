"""Which files a step changed, and which are still to be applied."""

from rich.console import RenderableType

from forkback.cli.chat.drawing import patch_lines, styled
from forkback.repo.changes import changes, sizes
from forkback.repo.differences import differences, how, name
from forkback.repo.repo import Branch, Repo, core_of
from forkback.repo.report import count, decoded, listed
from forkback.repo.steps import around
from forkback.repo.workspace import changed_paths
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry
from forkback.trace.commit import Commit

_MOST_FILES = 20
_MOST_BYTES = 1 << 20
_MOST_LINES = 40


def unapplied(branch: Branch) -> list[bytes]:
    with changes(core_of(branch), branch) as found:
        return found.paths


def files_in(repo: Repo, tree: Entry) -> tuple[str, ...]:
    """Its paths outside `.git` that Git does not ignore."""
    core = core_of(repo)
    with core.store.pinned():
        chosen = core.workspace.select(EMPTY_DIRECTORY, tree).tree
        return decoded(changed_paths(core.store.trees, EMPTY_DIRECTORY, chosen))


def changes_of(repo: Repo, commit: Commit) -> list[RenderableType]:
    parent = repo.resolve(commit.parents[0])
    if parent.snapshot == commit.snapshot:
        return []
    return [*_patch(repo, parent, commit), *_removals_outside_patch(repo, commit)]


def _removals_outside_patch(repo: Repo, commit: Commit) -> list[RenderableType]:
    """No patch shows that `.git` or an ignored file such as `.env` is gone."""
    core = core_of(repo)
    with core.store.pinned():
        found = differences(core, *around(core, commit))
    gone = [name(each) for each in (*found["git"], *found["ignored"]) if how(each) == "removed"]
    return [styled(f"Removed {listed(gone)}, which no diff shows.", "yellow")] if gone else []


def _patch(repo: Repo, parent: Commit, commit: Commit) -> list[RenderableType]:
    """A step's patch, or only the paths if it is a large one."""
    with changes(core_of(repo), parent, commit) as found:
        if not (paths := found.paths):
            return []
        small = len(paths) <= _MOST_FILES and sum(sum(sizes(each)) for each in found) <= _MOST_BYTES
    if small and (patch := repo.diff(parent, commit).patch):
        return [patch_lines(patch, _MOST_LINES)]
    return [styled(f"Changed {count(len(paths), 'path')}: {listed(paths)}")]
