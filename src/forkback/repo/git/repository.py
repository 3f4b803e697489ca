"""Merging one Git repository that both sides changed, much as `git pull` would.

The working files have been merged already. This makes HEAD and the index tell the truth about them.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from forkback.errors import ConflictError
from forkback.notices import Notice
from forkback.repo.git import content
from forkback.repo.git.refs import Refs, merge_stashes, read_refs
from forkback.repo.git.scratch import Scratch, checkouts
from forkback.repo.report import listed, readable
from forkback.snapshot import gitdir
from forkback.snapshot.git import Git
from forkback.snapshot.merge import real_changes
from forkback.snapshot.resolution import Resolution
from forkback.snapshot.store import Store
from forkback.snapshot.tree import Entry, join, node_of


class Context(NamedTuple):
    """What all the repositories of one merge have in common."""

    store: Store
    ours: str
    theirs: str
    """What messages call the two sides."""
    resolution: Resolution | None
    applied: tuple[str, ...]
    """The commits that `apply --commits` has given the user since the base, newest first."""
    merged: dict[tuple[str, str], str]
    """What each pair of HEADs has been merged into so far, for a superproject to record."""


class _Checkout(NamedTuple):
    branch: str = ""
    commit: str = ""
    staged: bytes = b""
    in_progress: tuple[bytes, ...] = ()

    @property
    def head(self) -> tuple[str, str]:
        return self.branch, self.commit


class RepositoryMerge:
    """Brings their changes into our scratch repository, which has the objects of both sides."""

    def __init__(
        self,
        context: Context,
        path: bytes,
        sides: tuple[Scratch | None, Scratch, Scratch],
        host: Git,
        is_working_file: Callable[[bytes, bytes | None], bool],
    ) -> None:
        self._context = context
        self._trees = context.store.trees
        self._path = path
        self._base, self._ours, self._theirs = sides
        self._host = host
        self._is_working_file = is_working_file
        self._message = f"Merge {readable(context.theirs)} into {context.ours}"
        self._name = f"Git in {context.ours}" + (f" ({readable(path)})" if path != b".git" else "")
        self._state: dict[bytes, Entry | None] = {}
        self.notices: list[Notice] = []

    def run(self) -> dict[bytes, Entry | None]:
        """Return the changes to make to our repository, by path."""
        ours, theirs, git = self._ours, self._theirs, self._ours.git()
        untouched = ours.read()
        self._merge_shallow()
        places = set(checkouts(self._trees, ours.entry)) & set(checkouts(self._trees, theirs.entry))
        states = {place: self._read_checkouts(place) for place in sorted(places)}
        base_refs = read_refs(self._base.git()) if self._base else {}
        base, own, _ = states[b""]
        if base.branch and base.head == own.head:
            base_refs[base.branch] = base.commit
        refs = Refs(git, base_refs, read_refs(theirs.git()))
        heads = {place: self._merge_checkout(place, refs, *states[place]) for place in states}
        if set_aside := refs.write(self._message):
            text = f"{self._name} has these of {self._context.theirs} under other names: "
            text += f"{listed(set_aside)}."
            self.notices.append(Notice("git-refs-set-aside", text))
        for place, (branch, commit) in heads.items():
            if branch and branch != states[place][1].branch:
                ours.git(place).run("symbolic-ref", "HEAD", branch)
            elif not branch and (branch, commit) != states[place][1].head:
                ours.git(place).run("update-ref", "--no-deref", "HEAD", commit)
        if refs.has_stash:
            merge_stashes(self._base.git() if self._base else None, git, theirs.git())
        self._context.merged[own.commit, states[b""][2].commit] = heads[b""][1]
        return self._written(untouched) | self._state

    def _merge_shallow(self) -> None:
        """A commit at which either side's history ends stays so, unless its parents have come."""
        own, other = (self._text(side, b"shallow") for side in (self._ours, self._theirs))
        if own == other:
            return
        git = self._ours.git()

        def is_cut(commit: str) -> bool:
            header = git.line("cat-file", "commit", commit).partition("\n\n")[0].split("\n")
            parents = (row.split()[1] for row in header if row.startswith("parent "))
            return not all(git.ask("cat-file", "-t", parent) for parent in parents)

        if ends := [each for each in sorted({*os.fsdecode(own + other).split()}) if is_cut(each)]:
            self._ours.write(b"shallow", "".join(f"{each}\n" for each in ends).encode())
        elif own:
            os.unlink(self._ours.path + b"/shallow")

    def _read_checkouts(self, place: bytes) -> tuple[_Checkout, _Checkout, _Checkout]:
        sides = (self._base, self._ours, self._theirs)
        base, ours, theirs = (self._read_checkout(side, place) for side in sides)
        git = self._ours.git()
        shared = (each for each in self._context.applied if git.contains(ours.commit, each))
        return base._replace(commit=next(shared, base.commit)), ours, theirs

    def _read_checkout(self, side: Scratch | None, place: bytes) -> _Checkout:
        directory = self._trees.find(side.entry, place) if side else None
        if not (side and directory):
            return _Checkout()
        git = side.git(place)
        unfinished = tuple(n for n in gitdir.IN_PROGRESS if self._trees.child(directory, n))
        return _Checkout(*git.head(), git.run("ls-files", "--stage", "-z"), unfinished)

    def _merge_checkout(
        self, place: bytes, refs: Refs, base: _Checkout, ours: _Checkout, theirs: _Checkout
    ) -> tuple[str, str]:
        """Bring the index up to date, and return the branch and commit that HEAD is to have."""
        git = self._ours.git(place)
        can_follow = refs.wanted.get(theirs.branch, theirs.commit) == theirs.commit
        if ours == base and can_follow:
            self._take_state(place)
            return theirs.head
        branch, commit = ours.head
        # In the middle of a rebase or a bisection, their HEAD is not a result yet.
        is_passing = theirs.in_progress and not theirs.branch
        if theirs.head != base.head and theirs.commit and not is_passing:
            if ours.in_progress:
                self._require_nothing_new(git, ours, theirs)
            elif ours.head == base.head and can_follow:
                branch, commit = theirs.head
                self._move_index(git, ours.commit, commit)
            elif self._are_one_line(git, base, ours, theirs):
                commit = self._merge_commits(place, refs, base.commit, ours.commit, theirs.commit)
            if not theirs.branch and not git.contains(commit, theirs.commit):
                refs.keep_reachable("HEAD", theirs.commit)
        if branch:  # A ref that moved without its index would have the next commit revert work.
            refs.wanted[branch] = commit
        return branch, commit

    def _require_nothing_new(self, git: Git, ours: _Checkout, theirs: _Checkout) -> None:
        if not git.contains(ours.commit, theirs.commit):
            raise ConflictError(
                f"Nothing was changed, because {self._context.theirs} has new commits, and "
                f"{self._name} is in a merge, a rebase or the like. Finish or abort that "
                "in the branch, and try again.",
                [os.fsdecode(self._path)],
            )

    def _are_one_line(self, git: Git, base: _Checkout, *sides: _Checkout) -> bool:
        """A side that only switched to an older branch has no wish to have that merged."""
        return len({side.branch for side in sides}) == 1 or all(
            side.branch == base.branch or git.contains(side.commit, base.commit) for side in sides
        )

    def _merge_commits(self, place: bytes, refs: Refs, base: str, ours: str, theirs: str) -> str:
        git, context = self._ours.git(place), self._context
        common = git.line("merge-base", ours, theirs)
        if common == theirs:
            return ours
        if common == ours:
            self._move_index(git, ours, theirs)
            return theirs
        if git.contains(base, common) and git.ask("cat-file", "-t", base):
            common = base  # A side rewrote its history, and the working files merged from here.
        is_working_file = self._is_working_file if not place else lambda *_: False
        merge = content.ContentMerge(git, context.resolution, context.merged, is_working_file)
        stages = merge.stages(common, ours, theirs)
        content.stage(git, stages)
        if conflicts := [path for path, versions in stages.items() if len(versions) > 1]:
            for name, text in ((b"MERGE_HEAD", theirs), (b"MERGE_MSG", self._message)):
                self._ours.write(join(place, name), f"{text}\n".encode())
            text = (
                f"{self._name} is merging the commits of {context.theirs}, which conflict in "
                f"{listed(conflicts)}. Resolve those in the branch, then `git add` them and "
                "`git commit`."
            )
            self.notices.append(Notice("git-merge-unfinished", text))
            refs.keep_for_merge(theirs)
            return ours
        commit = content.commit_merge(git, ours, theirs, stages, self._message, self._host)
        text = (
            f"{self._name} merged the commits of {context.theirs} with its own, as {commit[:10]}."
        )
        self.notices.append(Notice("git-merge-made", text))
        return commit

    def _move_index(self, git: Git, old: str, new: str) -> None:
        changes = content.changes(git, old, new)
        content.stage(git, {path: (version,) for path, (_, version) in changes.items()})

    def _take_state(self, place: bytes) -> None:
        """Take their index, with any operation that they have in progress."""
        own, other = (node_of(self._trees.find(s.entry, place)) for s in (self._ours, self._theirs))
        for name, _, entry in self._trees.differing(own, other):
            if is_state(name):
                self._state[join(place, name)] = entry

    def _written(self, untouched: Entry) -> dict[bytes, Entry | None]:
        edits: dict[bytes, Entry | None] = {}
        for path, old, new in real_changes(self._trees, untouched, self._ours.read()):
            if not (new and new.is_dir) and not (old and old.is_dir and new is None):
                # Git rereads each file that is no older than the index, so that keeps its time.
                was = self._trees.find(self._ours.entry, path)
                is_index = os.path.basename(path) == b"index"
                edits[path] = replace(new, mtime=was.mtime) if new and was and is_index else new
        return edits

    def _text(self, side: Scratch, name: bytes) -> bytes:
        return gitdir.read(self._context.store.objects, self._trees.child(side.entry, name))


def is_state(name: bytes) -> bool:
    """Whether a file beside HEAD is the index, or something that Git notes down as it works."""
    if name == b"index" or name.startswith(b"sharedindex."):
        return True
    return name in gitdir.IN_PROGRESS or (name.isupper() and name != b"HEAD")
