"""Three-way merging of a repository's refs and stashes, which loses no commit of either side."""

import os
from collections.abc import Iterator

from forkback.snapshot.git import Git

_STASH = "refs/stash"
_SET_ASIDE = "refs/forkback/"


def read_refs(git: Git) -> dict[str, str]:
    """The object that each ref names. A symbolic ref has none of its own."""
    listing = os.fsdecode(git.run("for-each-ref", "--format=%(refname) %(objectname) %(symref)"))
    rows = (row.split(" ") for row in listing.split("\n")[:-1])
    return {name: object_id for name, object_id, target in rows if not target}


class Refs:
    """Works out the merged refs in `wanted`, and then writes them to our repository."""

    def __init__(self, git: Git, base: dict[str, str], theirs: dict[str, str]) -> None:
        self._git = git
        self._ours = read_refs(git)
        self._changed = {
            name: theirs.get(name, "")
            for name in sorted((base.keys() | theirs.keys()) - {_STASH})
            if base.get(name) != theirs.get(name)
        }
        self.has_stash = _STASH in base | theirs
        self.wanted = dict(self._ours)
        for name, new in self._changed.items():
            own = self._ours.get(name, "")
            if own == base.get(name, "") or (new and self._reaches(name, new, own)):
                self.wanted[name] = new

    def keep_reachable(self, name: str, commit: str) -> None:
        """Count a commit that no ref of theirs names, such as a detached HEAD, as one of theirs."""
        self._changed[name] = commit

    def keep_for_merge(self, commit: str) -> None:
        """Name a commit that is being merged, so that it outlives `git merge --abort`."""
        self.wanted[_SET_ASIDE + commit[:10]] = commit
        self._changed = {name: new for name, new in self._changed.items() if new != commit}

    def write(self, message: str) -> list[str]:
        """Return what became of each of their refs that could not be brought in under its name."""
        wanted = {name: object_id for name, object_id in self.wanted.items() if object_id}
        kept = wanted.keys() & self._ours.keys()
        folders = {folder for name in kept for folder in _folders(name)}
        for name in wanted.keys() - kept:  # Git cannot have both `fix` and `fix/typo`.
            if name in folders or not kept.isdisjoint(_folders(name)):
                del wanted[name]
        set_aside = []
        for name, new in self._changed.items():
            if not self._reaches(name, wanted.get(name, ""), new):
                wanted[_SET_ASIDE + new[:10]] = new
                set_aside.append(f"{name.removeprefix('refs/heads/')} as {_SET_ASIDE}{new[:10]}")
        removals = [f"delete {name}\n" for name in self._ours.keys() - wanted.keys()]
        updates = [f"update {n} {new}\n" for n, new in wanted.items() if self._ours.get(n) != new]
        for commands in filter(None, (removals, updates)):
            batch = os.fsencode("".join(commands))
            self._git.run("update-ref", "-m", message, "--stdin", input=batch)
        return set_aside

    def _reaches(self, name: str, new: str, old: str) -> bool:
        """A tag names one object for good, so it is never moved forward."""
        if name.startswith("refs/tags/"):
            return old in ("", new)
        return self._git.contains(new, old)


def _folders(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def merge_stashes(base: Git | None, ours: Git, theirs: Git) -> None:
    """The stashes are the log of one ref. Drop those that they dropped, and add their new ones."""
    old, own, other = (_stashes(side) if side else [] for side in (base, ours, theirs))
    merged = [each for each in own if each in other or each not in old]
    merged += [each for each in other if each not in old and each not in own]
    if merged != own:
        ours.run("update-ref", "-d", _STASH)
        for commit, _, message in (each.partition(" ") for each in merged):
            ours.run("update-ref", "--create-reflog", "-m", message or "stash", _STASH, commit)


def _stashes(git: Git) -> list[str]:
    """Each one's commit and message, oldest first."""
    return git.line("log", "--walk-reflogs", "--format=%H %gs", _STASH, "--").splitlines()[::-1]
