"""Moving HEAD and the index of a repository in the workspace, and none of its files."""

import os
from contextlib import suppress

from msgspec.structs import replace

from forkback.repo.report import readable
from forkback.snapshot.git import Git, GitError
from forkback.snapshot.gitdir import IN_PROGRESS
from forkback.trace.events import Record


class HeadMove(Record, frozen=True):
    directory: bytes
    """The top of the repository, within the workspace."""
    branch: bytes
    """The ref that is checked out. It is empty for a detached HEAD."""
    old: str
    new: str
    """Each is empty for a branch with no commit."""

    def reversed(self) -> "HeadMove":
        return replace(self, old=self.new, new=self.old)


class Head:
    def __init__(self, workspace: str, move: HeadMove) -> None:
        self._git = Git(os.path.join(os.fsencode(workspace), move.directory))
        self._move = move

    def check(self) -> None:
        """Refuse a move that would lose commits, staged changes or an operation in progress."""
        git, move = self._git, self._move
        where = f"Nothing was changed, because Git in {readable(git.directory)}"
        if not self._is_at(move.old):
            name = readable(move.branch).removeprefix("refs/heads/") or "HEAD"
            raise GitError(
                f"{where} has moved on: it should be on {name} at {move.old[:10] or 'no commit'}. "
                "Put it back there and try again, or use Git itself to move the commits."
            )
        own = os.fsencode(git.line("rev-parse", "--absolute-git-dir"))
        if any(os.path.exists(os.path.join(own, name)) for name in IN_PROGRESS):
            raise GitError(f"{where} is in a merge, a rebase or the like. Finish or abort that.")
        try:
            self._move_index(move, "--dry-run")
        except GitError as error:
            raise GitError(
                f"{where} cannot update its index. If you have staged changes to these files, "
                f"unstage them with `git restore --staged`. {error}"
            ) from error

    def move(self) -> None:
        self._move_ref(self._move)
        self._move_index(self._move)

    def roll_back(self) -> None:
        """Undo however much of the move was made."""
        if self._is_at(self._move.new):
            self._move_ref(self._move.reversed())
            with suppress(GitError):  # Whatever holds the index now kept it from moving too.
                self._move_index(self._move.reversed())

    def _is_at(self, commit: str) -> bool:
        return self._git.head() == (os.fsdecode(self._move.branch), commit)

    def _move_ref(self, move: HeadMove) -> None:
        change = ("HEAD", move.new, move.old) if move.new else ("-d", "HEAD", move.old)
        self._git.run("update-ref", "-m", "forkback apply", *change)

    def _move_index(self, move: HeadMove, *options: str) -> None:
        """With -i, Git looks at no file of the workspace, and so runs no filter."""
        trees = map(self._git.tree_of, (move.old, move.new))
        self._git.run("read-tree", "-m", "-i", "--no-recurse-submodules", *options, *trees)
