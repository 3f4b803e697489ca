"""Allowing for commits that reached the workspace by `git pull`, which leaves no record."""

import os
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.repo.core import Core
from forkback.repo.git import content
from forkback.repo.git.commits import Commits
from forkback.snapshot.git import Git, GitError
from forkback.snapshot.ignore import is_git
from forkback.snapshot.merge import same
from forkback.snapshot.tree import Entry


def later_base(core: Core, base: Entry, branch: Entry, conflicts: Collection[bytes]) -> Entry:
    """The base, with each conflicting file as it is in the last commit that both sides have.

    Otherwise the branch's next change to a line would conflict with its own earlier one.
    """
    trees = core.store.trees
    paths = [path for path in conflicts if not is_git(path)]
    if not paths or same(trees, trees.child(base, b".git"), trees.child(branch, b".git")):
        return base
    with suppress(GitError, UsageError):  # With no repository to ask, the conflicts stand.
        with Commits(core, base, "").opened(b"") as copy:
            _, start = copy.head()
        with Commits(core, branch, "").opened(b"") as copy:
            since = ("rev-list", "--topo-order", "HEAD", *([f"^{start}"] if start else []), "--")
            on_host = set(Git(os.fsencode(core.workspace.path)).run(*since).split())
            for commit in copy.run(*since).split():
                if commit in on_host:
                    changed = content.changes(copy, start, commit.decode())
                    versions = {path: changed[path][1] for path in paths if path in changed}
                    return _with_files(core, base, copy, versions)
    return base


def _with_files(core: Core, tree: Entry, git: Git, versions: dict[bytes, content.Version]) -> Entry:
    edits: dict[bytes, Entry | None] = {}
    with core.store.edit() as editor:
        for path, version in versions.items():
            if version.mode == content.ABSENT:
                edits[path] = None
            elif version.mode in content.FILES:
                data = git.run("cat-file", "blob", version.id)
                old = editor.find(tree, path)
                entry = old if old and old.is_file else Entry(int(version.mode, 8))
                edits[path] = replace(entry, content=editor.batch.put_content(data), size=len(data))
        return editor.edit_paths(tree, edits)
