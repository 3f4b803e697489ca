"""Finding an agent's state at any commit without folding its whole history each time."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from forkback.agent.state import Reducers, State, fold, origin
from forkback.repo.repo import Repo, core_of
from forkback.trace.commit import Commit
from forkback.trace.conversation import SubagentStarted

_STATES_KEPT = 1024
_states: WeakKeyDictionary[Repo, OrderedDict[object, State]] = WeakKeyDictionary()
_lock = threading.Lock()


def line_of(repo: Repo, head: Commit) -> Iterator[Commit]:
    """The commits of one conversation, newest first. A subagent's leaves out its parent's."""
    for commit in core_of(repo).history.ancestry(head):
        yield commit
        if isinstance(commit.event, SubagentStarted):
            return


class Folds:
    """Folds commits, and remembers a sample of the states so that forks start from a near one."""

    def __init__(self, repo: Repo, reducers: Reducers) -> None:
        self.reducers = reducers
        self._history = core_of(repo).history
        self._kind = frozenset(reducers.items())
        with _lock:
            self._known = _states.setdefault(repo, OrderedDict())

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
            state = self.advance(state, commit)
        return state

    def advance(self, state: State, commit: Commit) -> State:
        state = fold(state, commit, self.reducers)
        if commit.id < "04":  # Ids are hashes, so this samples one commit in 64.
            self.remember(commit, state)
        return state

    def remember(self, commit: Commit, state: State) -> None:
        with _lock:
            self._known[self._kind, commit.id] = state
            if len(self._known) > _STATES_KEPT:
                self._known.popitem(last=False)
