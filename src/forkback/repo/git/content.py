"""Merging the files of two Git commits, by the same rules as the files of the workspace.

Git's own merge would follow renames and attributes, and so disagree with the working files.
"""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from forkback.snapshot import lines
from forkback.snapshot.git import Git
from forkback.snapshot.resolution import Resolution

ABSENT, SUBMODULE, FILES = "000000", "160000", ("100644", "100755")


class Version(NamedTuple):
    """One path in one commit. Both fields are all zeros if the commit lacks it."""

    mode: str
    id: str


Stages = dict[bytes, tuple[Version, ...]]
"""For each path, its one new version, or those of the base, ours and theirs if they conflict."""


def changes(git: Git, old: str, new: str) -> dict[bytes, tuple[Version, Version]]:
    fields = git.run("diff-tree", "-r", "-z", git.tree_of(old), git.tree_of(new)).split(b"\0")
    found = {}
    for row, path in zip(fields[:-1:2], fields[1::2], strict=True):
        old_mode, new_mode, old_id, new_id, _ = row[1:].decode().split()
        found[path] = (Version(old_mode, old_id), Version(new_mode, new_id))
    return found


def stage(git: Git, stages: Stages, **variables: str) -> None:
    """Set some paths of the index. What is staged at the others stays."""
    rows = [b"0 %s\t%s\0" % (b"0" * len(each[0].id), path) for path, each in stages.items()]
    for path, versions in stages.items():
        for number, (mode, object_id) in enumerate(versions, start=len(versions) > 1):
            if mode != ABSENT:
                rows.append(f"{mode} {object_id} {number:d}\t".encode() + path + b"\0")
    git.run("update-index", "-z", "--index-info", input=b"".join(rows), **variables)


def commit_merge(
    git: Git, ours: str, theirs: str, stages: Stages, message: str, author: Git
) -> str:
    """Commit our tree with these changes, under the name that `author` has been given."""
    index = os.fsdecode(os.path.join(git.directory, b"merge-index"))
    git.run("read-tree", ours, GIT_INDEX_FILE=index)
    stage(git, stages, GIT_INDEX_FILE=index)
    tree = git.run("write-tree", "--missing-ok", GIT_INDEX_FILE=index).decode().strip()
    os.unlink(index)
    name = author.line("config", "user.name") or "Forkback"
    email = author.line("config", "user.email") or "forkback@localhost"
    identity = ("-c", f"user.name={name}", "-c", f"user.email={email}")
    parents = ("-p", ours, "-p", theirs)
    return git.run(*identity, "commit-tree", *parents, "-m", message, tree).decode().strip()


class ContentMerge(NamedTuple):
    git: Git
    resolution: Resolution | None
    submodules: Mapping[tuple[str, str], str]
    """The commit that each pair of a submodule's commits was merged into."""
    is_working_file: Callable[[bytes, bytes | None], bool]
    """Whether the working files came out with that content at a path, and with no conflict."""

    def stages(self, base: str, ours: str, theirs: str) -> Stages:
        """What to change in our commit."""
        own, stages = changes(self.git, base, ours), Stages()
        for path, (was, now) in changes(self.git, base, theirs).items():
            if path not in own:
                stages[path] = (now,)
            elif (mine := own[path][1]) != now:
                merged = self._merge(path, was, mine, now)
                stages[path] = (merged,) if merged else (was, mine, now)
        return stages

    def _merge(self, path: bytes, base: Version, ours: Version, theirs: Version) -> Version | None:
        if ours.mode == SUBMODULE and (merged := self.submodules.get((ours.id, theirs.id))):
            return Version(SUBMODULE, merged)
        if joined := self._by_line(base, ours, theirs, None):
            return joined
        for side in (ours, theirs):
            content = None if side.mode == ABSENT else self._content(side)
            if side.mode != SUBMODULE and self.is_working_file(path, content):
                return side  # The user has already made the two sides agree.
        if self.resolution is None or self.resolution.choice == "markers":
            return None
        winner = ours if self.resolution.choice == "ours" else theirs
        return self._by_line(base, ours, theirs, self.resolution.settle) or winner

    def _by_line(
        self, base: Version, ours: Version, theirs: Version, settle: lines.Settle | None
    ) -> Version | None:
        if ours.mode not in FILES or theirs.mode not in FILES:
            return None
        mode = theirs.mode if ours.mode == base.mode else ours.mode
        if theirs.id in (base.id, ours.id):
            return Version(mode, ours.id)
        if ours.id == base.id:
            return Version(mode, theirs.id)
        old = self._content(base) if base.mode in FILES else b""
        text = lines.merge(old, self._content(ours), self._content(theirs), settle)
        if text is None:
            return None
        stored = self.git.run("hash-object", "-w", "--stdin", input=text)
        return Version(mode, stored.decode().strip())

    def _content(self, version: Version) -> bytes:
        return b"" if version.mode == SUBMODULE else self.git.run("cat-file", "blob", version.id)
