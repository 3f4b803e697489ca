"""A branch that an agent writes, together with the state that its events fold to."""

import asyncio
import threading
from collections import OrderedDict
from typing import TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from forkback.agent.state import Reducers, State, fold, merge_values, origin
from forkback.repo.repo import Branch, Repo, core_of
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Captured
from forkback.trace.commit import Commit
from forkback.trace.conversation import StateChange, SubagentActed, UserSaid
from forkback.trace.events import Event
from forkback.trace.messages import Text, UserMessage

_Change = TypeVar("_Change", bound=StateChange)
_FOLDS_KEPT = 1024
_folds: WeakKeyDictionary[Repo, OrderedDict[object, State]] = WeakKeyDictionary()
_folds_lock = threading.Lock()


class Folder:
    """Folds commits, and remembers a sample of the states so that forks start from a near one."""

    def __init__(self, repo: Repo, reducers: Reducers) -> None:
        self.reducers = reducers
        self._history = core_of(repo).history
        self._kind = frozenset(reducers.items())
        with _folds_lock:
            self._known = _folds.setdefault(repo, OrderedDict())

    def state_at(self, head: Commit) -> State:
        unread = []
        for commit in self._history.ancestry(head):
            if state := self._known.get((self._kind, commit.id)):
                break
            unread.append(commit)
            if state := origin(commit):
                break
        assert state
        for commit in reversed(unread):
            state = self.step(state, commit)
        return state

    def step(self, state: State, commit: Commit) -> State:
        state = fold(state, commit, self.reducers)
        if commit.id < "04":  # One commit in 64, as ids are hashes.
            self.remember(commit, state)
        return state

    def remember(self, commit: Commit, state: State) -> None:
        with _folds_lock:
            self._known[self._kind, commit.id] = state
            if len(self._known) > _FOLDS_KEPT:
                self._known.popitem(last=False)


class Journal:
    """A subagent's has a `parent`, whose files it uses unless it is `isolated`."""

    def __init__(
        self,
        branch: Branch,
        writer: Writer,
        reducers: Reducers,
        parent: "Journal | None" = None,
        isolated: bool = False,
    ) -> None:
        self.branch = branch
        self.writer = writer
        self.parent = parent
        self.owner: Journal = parent.owner if parent and not isolated else self
        """The journal of the branch that holds the files."""
        self.changing = asyncio.Lock()
        """Held from the start of a change to this branch's files until its commit."""
        self.inbox = core_of(branch).inbox(branch.name)
        self._lock = threading.RLock()
        self._folder = Folder(branch.repo, reducers)
        self._folded = writer.head
        self.state = self._folder.state_at(writer.head)

    @property
    def unsettled(self) -> bool:
        """Whether something happened in the sandbox that no commit holds yet."""
        return self.owner.writer.unsettled

    def append(self, event: Event) -> Commit:
        with self._lock:
            return self._fold(self.writer.append(event))

    def receive(self) -> list[Commit]:
        """Move what waits in the inbox to the conversation, each message exactly once."""
        commits = []
        for key, posted in self.inbox.waiting().items():
            said = UserSaid(message=UserMessage((Text(posted.text),)), by=posted.by)
            with self._lock, core_of(self.branch).atomic():
                self.inbox.remove([key])
                commits.append(self.append(said))
        return commits

    def record(self, change: StateChange, capture: bool) -> Commit:
        """Commit an outcome, with a new snapshot of the sandbox if `capture` is set."""
        with self._lock:
            if change.updates:  # A reducer that fails must do so before the trace holds its input.
                merge_values(self.state.values, change.updates, self._folder.reducers)
            if self.owner is not self:
                change = self._pass_up(change, capture, change.files)
                snapshot = Captured(self.owner.writer.head.snapshot)
                return self._fold(self.writer.commit_capture(change, snapshot))
            if self.parent:
                change = self._pass_up(change, False, {})
            return self._fold((self.writer.settle if capture else self.writer.append)(change))

    def close(self) -> None:
        with self._lock:
            self._folder.remember(self._folded, self.state)

    def _pass_up(self, change: _Change, capture: bool, files: dict[str, bytes | None]) -> _Change:
        """Put a subagent's effects on its parent's branch, which is the one that gets reverted."""
        assert self.parent
        if not (capture or files or change.effect != "reversible"):
            return change
        acted = SubagentActed(
            branch=self.branch.name,
            label=change.summary(),
            effect=change.effect,
            undo=change.undo,
            files=files,
        )
        stored = self.parent.record(acted, capture).event
        assert isinstance(stored, SubagentActed)
        return replace(
            change,
            undo=None,
            files={} if files else change.files,
            notices=change.notices + stored.notices,
        )

    def _fold(self, commit: Commit) -> Commit:
        if commit.parents[0] == self._folded.id:
            self.state = self._folder.step(self.state, commit)
        else:  # Something else used the writer, such as a merge.
            self.close()
            self.state = self._folder.state_at(commit)
        self._folded = commit
        return commit
