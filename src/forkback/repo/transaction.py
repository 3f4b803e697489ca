"""The changes that an operation can make to a branch, and the log entry that they add up to."""

from forkback.trace.commit import Commit
from forkback.trace.events import Event
from forkback.trace.history import History, Tip
from forkback.trace.operations import Operation


class Transaction:
    """Made by `Core.transaction`, which holds the locks. It changes only its own branch."""

    def __init__(self, history: History, branch: str) -> None:
        self._history = history
        self.branch = branch
        self.before = history.tip(branch)
        """Where the branch stood when the transaction began, if it existed."""
        self.compensated = False
        """Set it if undo functions ran for this operation, as `undo` cannot take those back."""
        self.written: bytes | None = None
        """Set it to the id of the record of what this operation wrote to the workspace."""

    def move(self, commit_id: str) -> None:
        """Point the branch at a commit, making it if need be. What it has applied stays applied."""
        self.place(Tip(commit_id, self.before.applied if self.before else None))

    def place(self, tip: Tip) -> None:
        """Point the branch at a commit, and give it that record of applies."""
        self._history.require(tip.head)  # `gc` may have run since the caller found the commit.
        self._history.move(self.branch, tip)

    def append(self, event: Event, parents: tuple[str, ...], snapshot: bytes) -> Commit:
        """Make a commit, and point the branch at it."""
        return self._history.append(self.branch, event, parents, snapshot)

    def remove(self) -> None:
        self._history.move(self.branch, None)

    def set_applied(self, applied: bytes | None) -> None:
        self._history.set_applied(self.branch, applied)

    def operation(self, title: str) -> Operation:
        """What has been done so far, as `undo` needs to know it."""
        if self.written:
            return Operation(title, self.branch, written=self.written)
        after = self._history.tip(self.branch)
        left_at = after.head if after else None
        return Operation(title, self.branch, self.before, left_at, compensated=self.compensated)
