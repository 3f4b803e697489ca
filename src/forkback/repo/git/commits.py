"""Bringing the commits that a branch made to the user's repository."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from forkback.errors import ConflictError, UsageError
from forkback.notices import Notice
from forkback.repo.core import Core
from forkback.repo.git.head import HeadMove
from forkback.repo.git.scratch import scratches
from forkback.repo.report import count, readable
from forkback.snapshot import gitdir
from forkback.snapshot.git import Git
from forkback.snapshot.tree import Entry, join

_SUBMODULE = b"160000 "
_FETCH = (
    *("-c", "protocol.file.allow=always", "-c", "fetch.fsckObjects=true", "fetch", "--quiet"),
    *("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-gc"),
)


class Commits:
    """The Git repositories in one revision's workspace. Its user holds a pin."""

    def __init__(self, core: Core, tree: Entry, label: str) -> None:
        self._store = core.store
        self._workspace = os.fsencode(core.workspace.path)
        self._tree = tree
        self._label = label
        self.notices: list[Notice] = []

    @contextmanager
    def opened(self, top: bytes) -> Iterator[Git]:
        """A copy of the repository of one directory, in which nothing of the branch can run."""
        if (found := self._find(top)) is None:
            where = readable(top) or "the top of its workspace"
            raise UsageError(f"{self._label} has no Git repository at {where}, and so no commits.")
        repository, checkout = found
        with scratches(self._store, repository, self._host(top)) as made:
            yield made.add(repository).git(checkout)

    def fast_forwards(self) -> list[HeadMove]:
        """Fetch the commits, and return the moves that would check them out on the host."""
        if not self._is_on_host(b""):
            raise UsageError("The workspace is not the top of a Git repository. Omit --commits.")
        moves = []
        for top, commit in self._fetched(b""):
            host = self._host(top)
            branch, head = host.head()
            if host.contains(head, commit):
                continue
            if host.contains(commit, head):
                moves.append(HeadMove(top, os.fsencode(branch), head, commit))
            elif top:
                self._not_moved(top, f"has diverged. Merge or check out {commit[:10]} there")
            else:
                raise ConflictError(
                    f"Nothing was changed, because your Git branch has commits that {self._label} "
                    "lacks. Bring them in with `forkback sync`, and apply again. If you have "
                    "synced, finish the merge in the branch with `git commit`, or start it there "
                    f"with `git merge {head[:10]}`."
                )
        return moves

    def describe(self, move: HeadMove) -> str:
        span = f"{move.old}..{move.new}" if move.old else move.new
        number = int(self._host(move.directory).line("rev-list", "--count", span))
        name = readable(move.branch).removeprefix("refs/heads/") or "HEAD"
        where = f" of {readable(move.directory)}" if move.directory else ""
        return f"Git's {name}{where} moved forward by {count(number, 'commit')}."

    def fetch_submodules(self, top: bytes, copy: Git) -> None:
        """Git would look for a submodule's new commits at its own remote, which lacks them."""
        for inner in self._submodules(top, copy):
            for _ in self._fetched(inner):
                pass

    def _fetched(self, top: bytes) -> Iterator[tuple[bytes, str]]:
        """Give the host the HEAD of a repository and those of its submodules, and yield each."""
        host = self._host(top)
        with self.opened(top) as copy:
            _, commit = copy.head()
            if commit and not host.contains(host.head()[1], commit):
                # Git trusts a submodule to have only those commits that one of its refs reaches.
                refspec = "+HEAD:refs/forkback/fetched" if top else "HEAD"
                host.run(*_FETCH, os.fsdecode(copy.directory), refspec)
            submodules = list(self._submodules(top, copy))
        yield top, commit
        for inner in submodules:
            yield from self._fetched(inner)

    def _submodules(self, top: bytes, copy: Git) -> Iterator[bytes]:
        if not self._store.trees.find(self._tree, join(top, b".gitmodules")):
            return
        for row in copy.ask("ls-tree", "-r", "-z", "HEAD").split(b"\0"):
            path = join(top, row.partition(b"\t")[2])
            if row.startswith(_SUBMODULE) and self._find(path):
                if self._is_on_host(path):
                    yield path
                else:
                    self._not_moved(path, "is not set up here. `git submodule update --init` does")

    def _not_moved(self, top: bytes, why: str) -> None:
        self.notices.append(Notice("submodule-not-moved", f"The submodule {readable(top)} {why}."))

    def _host(self, top: bytes) -> Git:
        return Git(os.path.join(self._workspace, top))

    def _is_on_host(self, top: bytes) -> bool:
        """A link that an apply wrote must not lead to a repository outside the workspace."""
        place = os.path.join(self._workspace, top, b".git")
        directory = os.path.dirname(place)
        return os.path.exists(place) and os.path.realpath(directory) == directory

    def _find(self, top: bytes) -> tuple[Entry, bytes] | None:
        """A directory's repository, and the place in it that has that directory's HEAD."""
        trees, path = self._store.trees, join(top, b".git")
        pointer = gitdir.read(self._store.objects, trees.find(self._tree, path))
        if target := gitdir.pointed_at(os.path.join(self._workspace, top), pointer):
            path = os.path.relpath(target, self._workspace)
        checkout = b""
        if trees.find(self._tree, join(path, b"commondir")):
            path, marker, name = path.rpartition(b"/worktrees/")
            checkout = marker[1:] + name
        entry = trees.find(self._tree, path)
        return (entry, checkout) if entry and gitdir.is_repository(trees, entry) else None
