"""Finding the Git repositories in a merge of workspaces, and merging each as a repository.

File by file, one side's refs would land beside the other's packs and index.
"""

import os
from collections.abc import Collection, Iterator
from functools import partial

from forkback.notices import Notice
from forkback.repo.git.repository import Context, RepositoryMerge, is_state
from forkback.repo.git.scratch import Scratch, checkouts, object_files, scratches
from forkback.repo.report import readable
from forkback.snapshot import gitdir
from forkback.snapshot.git import Git, GitError
from forkback.snapshot.ignore import is_git, is_within
from forkback.snapshot.merge import same
from forkback.snapshot.tree import Entry, join, node_of

_HISTORY = (b"objects", b"refs", b"packed-refs", b"reftable", b"logs", b"shallow", b"HEAD")


class Repositories:
    """Corrects a workspace that was merged file by file.

    `unsettled` lists the working files that conflicted, and whose result so proves nothing.
    """

    def __init__(
        self, context: Context, workspace: str, merged: Entry, unsettled: Collection[bytes]
    ) -> None:
        self._context = context
        self._store, self._trees = context.store, context.store.trees
        self._workspace = os.fsencode(workspace)
        self._unsettled = unsettled
        self._corrected: list[bytes] = []
        self.tree = merged
        self.notices: list[Notice] = []

    def merge(self, base: Entry, ours: Entry, theirs: Entry) -> None:
        find = self._trees.find
        for path in self._changed(b"", base, ours, theirs):
            old, own, other = (find(side, path) for side in (base, ours, theirs))
            if not same(self._trees, old, own):
                self._merge(path, old, own, other)
            locks = gitdir.locks(self._trees, other, path)
            self._correct({lock: find(ours, lock) for lock in locks})

    def has_corrected(self, path: bytes) -> bool:
        return any(is_within(path, place) for place in self._corrected)

    def _changed(
        self, path: bytes, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> Iterator[bytes]:
        """The repositories that they changed and that we have or had, submodules first."""
        found = []
        for name, was, now in sorted(self._trees.differing(node_of(base), node_of(theirs))):
            place, own = join(path, name), self._trees.child(ours, name)
            versions = (was, own) if is_git(place) else ()
            is_ours = any(gitdir.is_repository(self._trees, each) for each in versions)
            if is_ours and not same(self._trees, was, now):
                found.append(place)
            if own and own.is_dir and not (is_git(path) and name == b"objects"):
                yield from self._changed(place, was, own, now)
        yield from found

    def _merge(
        self, path: bytes, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> None:
        is_repository = partial(gitdir.is_repository, self._trees)
        problem = "One side has removed it."
        if ours and theirs and is_repository(ours) and is_repository(theirs):
            try:
                merged = self._merged(path, base if is_repository(base) else None, ours, theirs)
            except GitError as error:
                problem = str(error)
            else:
                sides = (merged, ours, theirs)
                parts = {part for side in sides for part in self._parts(side, ours, theirs)}
                self._correct({join(path, each): self._trees.find(merged, each) for each in parts})
                return
        self._correct({path: ours})
        if ours or theirs:
            text = f"{readable(path)} was not merged, and {self._context.ours} keeps its own. "
            self.notices.append(Notice("git-not-merged", text + problem))

    def _merged(self, path: bytes, base: Entry | None, ours: Entry, theirs: Entry) -> Entry:
        """Each side may have packed or pruned objects that the other needs, so all are kept."""
        ours = self._store.edited(ours, object_files(self._trees, ours, theirs))
        place = os.path.join(self._workspace, path)
        host = Git(place if os.path.isdir(place) else os.path.dirname(place))
        with scratches(self._store, ours, host) as made:
            sides = (made.add(base) if base else None, made.add(ours), made.add(theirs))
            is_working_file = partial(self._is_working_file, _top(path, sides[1]))
            merge = RepositoryMerge(self._context, path, sides, host, is_working_file)
            edits = merge.run()
        self.notices += merge.notices
        return self._store.edited(ours, edits)

    def _parts(self, repository: Entry | None, ours: Entry, theirs: Entry) -> Iterator[bytes]:
        """What Git has merged. Settings, hooks and the like stay merged as files."""
        trees = self._trees
        yield b"info/refs"  # `git gc` rewrites this list of refs, for servers that cannot run Git.
        for place in set(checkouts(trees, ours)) & set(checkouts(trees, theirs)):
            for name in trees.listing(node_of(trees.find(repository, place))):
                if name in _HISTORY or is_state(name):
                    yield join(place, name)

    def _is_working_file(self, top: bytes, path: bytes, content: bytes | None) -> bool:
        path = join(top, path)
        entry = self._trees.find(self.tree, path)
        if path in self._unsettled:
            return False
        if entry is None or content is None:
            return entry is None and content is None
        return content == (
            entry.content if entry.is_link else gitdir.read(self._store.objects, entry)
        )

    def _correct(self, edits: dict[bytes, Entry | None]) -> None:
        self._corrected += edits
        self.tree = self._store.edited(self.tree, edits)


def _top(path: bytes, repository: Scratch) -> bytes:
    """The directory that holds a repository's working files."""
    if os.path.basename(path) == b".git":
        return os.path.dirname(path)
    return os.path.normpath(join(path, os.fsencode(repository.setting("core.worktree"))))
