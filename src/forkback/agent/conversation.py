"""A branch that an agent writes, together with the state that its events fold to."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

from msgspec.structs import replace

from forkback.agent.folds import Folds
from forkback.agent.state import Reducers, merge_values
from forkback.agent.transcript import user_message
from forkback.repo.repo import Branch, core_of, writer_of
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Captured
from forkback.threads import to_the_end
from forkback.trace.commit import Commit
from forkback.trace.conversation import StateChange, SubagentActed, UserSaid
from forkback.trace.events import Event

T = TypeVar("T")


async def beside_loop(branch: Branch, work: Callable[[], T]) -> T:
    """Run work that may wait for another process or read a long history, as none in memory does."""
    return await to_the_end(work) if branch.repo.workspace else work()


class Conversation:
    """A subagent's conversation has a `parent`, whose files it uses unless it is `isolated`."""

    def __init__(
        self,
        branch: Branch,
        writer: Writer,
        reducers: Reducers,
        parent: "Conversation | None",
        isolated: bool,
    ) -> None:
        self.branch = branch
        self.core = core_of(branch)
        self.writer = writer
        self.parent = parent
        self.owner: Conversation = parent.owner if parent and not isolated else self
        """The conversation on the branch that holds the files."""
        self.changing = asyncio.Lock()
        """Held from the start of a change to this branch's files until its commit."""
        self.slow_writes: list[object] = parent.slow_writes if parent else []
        """Those that threads have under way, for this agent, its parents or their subagents."""
        self._lock = threading.RLock()
        self._folds = Folds(branch.repo, reducers)
        self._folded = writer.head
        self.state = self._folds.state_at(writer.head)

    @classmethod
    @contextmanager
    def open(
        cls,
        branch: Branch,
        reducers: Reducers,
        parent: "Conversation | None" = None,
        isolated: bool = False,
    ) -> Iterator[Self]:
        """Be the branch's only writer until the block ends. Every conversation is opened here."""
        with writer_of(branch) as writer:
            conversation = cls(branch, writer, reducers, parent, isolated)
            try:
                yield conversation
            finally:
                conversation.remember()

    @property
    def unsettled(self) -> bool:
        """Whether something happened in the sandbox that no commit holds yet."""
        return self.owner.writer.unsettled

    def record(self, event: Event, capture: bool = False) -> Commit:
        """Commit an event. With `capture`, an outcome gets a new snapshot of the sandbox."""
        with self._lock:
            if not isinstance(event, StateChange):
                return self._fold(self.writer.append(event))
            if event.updates:  # A reducer that fails must do so before the trace holds its input.
                merge_values(self.state.values, event.updates, self._folds.reducers)
            if self.owner is not self:
                event = self._pass_up(event, capture, event.files)
                snapshot = Captured(self.owner.writer.head.snapshot)
                return self._fold(self.writer.commit_capture(event, snapshot))
            if self.parent:
                event = self._pass_up(event, False, {})
            return self._fold((self.writer.settle if capture else self.writer.append)(event))

    async def write(self, work: Callable[[], T], *, slow: bool = False) -> T:
        """Run code that commits, without holding up the event loop.

        Most commits take microseconds, and run in place. A `slow` one, such as a capture, goes to
        a thread. So does any other meanwhile, because it may have to wait for that one's locks.
        """
        if not (slow or self.slow_writes):
            return work()
        self.slow_writes.append(work)
        try:
            return await to_the_end(work)
        finally:
            self.slow_writes.remove(work)

    def receive(self) -> list[Commit]:
        """Move what waits in the inbox to the conversation, each message exactly once."""
        commits, inbox = [], self.core.inbox(self.branch.name)
        for key, posted in inbox.waiting().items():
            said = UserSaid(message=user_message(posted.text), by=posted.by)
            with self._lock, self.core.atomic():
                inbox.remove([key])
                commits.append(self.record(said))
        return commits

    def remember(self) -> None:
        """Keep the present state, so that the next reader of this branch need not fold again."""
        with self._lock:
            self._folds.remember(self._folded, self.state)

    def _pass_up(
        self, change: StateChange, capture: bool, files: dict[str, bytes | None]
    ) -> StateChange:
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
            self.state = self._folds.advance(self.state, commit)
        else:  # Something else has used the writer, such as a merge.
            self.remember()
            self.state = self._folds.state_at(commit)
        self._folded = commit
        return commit
