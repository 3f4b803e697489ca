"""Collecting what a hook or a tool call does, and committing it as one outcome."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from forkback.agent.run import Run
from forkback.backends.protocol import Files, Scope
from forkback.sandbox.protocol import Sandbox
from forkback.trace.commit import Commit
from forkback.trace.conversation import StateChange, Updated


class Step:
    """A step in the making. It is empty again after each commit."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.abridged_args: dict[str, Any] | str | None = None
        """What later requests show in place of the arguments of a tool call."""
        self._clear()

    def _clear(self) -> None:
        self.updates: list[tuple[str, Any]] = []
        self.told: list[str] = []
        self.answer: str | None = None
        self._bound: tuple[Scope, Files] | None = None
        self._used_sandbox = False

    @property
    def scope(self) -> Scope:
        return self._bind()[0]

    @property
    def files(self) -> Files:
        return self._bind()[1]

    @contextmanager
    def using_sandbox(self) -> Iterator[tuple[Sandbox, bytes]]:
        """Gives the sandbox and its snapshot. A capture follows, as any use may wake processes."""
        assert self._run.sandbox
        self._used_sandbox = True
        with self._run.conversation.owner.writer.reserved() as at:
            yield self._run.sandbox, at

    async def commit(self, change: StateChange, *, has_lock: bool = False) -> Commit:
        """`has_lock` says that the caller already holds the conversation's `changing` lock."""
        conversation = self._run.conversation
        capture = self._used_sandbox or conversation.unsettled
        if capture and not has_lock:
            async with conversation.owner.changing:
                return await self.commit(change, has_lock=True)
        return await conversation.write(partial(self._record, change, capture), slow=capture)

    async def save(self, *, has_lock: bool = False) -> None:
        """Commit what was done so far, if anything, without waiting for the step to end."""
        scope = self._bound and self._bound[0]
        wrote = scope and (scope.changes or scope.undo or self._run.conversation.unsettled)
        if wrote or self._has_said or self._used_sandbox:
            self._run.announce("middleware", await self.commit(Updated(), has_lock=has_lock))
        self._bound = None

    @property
    def _has_said(self) -> bool:
        return bool(self.updates or self.told) or self.answer is not None

    def _bind(self) -> tuple[Scope, Files]:
        if self._bound is None:
            run, owner = self._run, self._run.conversation.owner
            workspace = owner.branch.workdir or "/"
            scope = Scope(owner.writer, workspace, owner.state.files, run.options.context)
            self._bound = scope, run.backend.bind(scope)
        return self._bound

    def _record(self, change: StateChange, capture: bool) -> Commit:
        conversation = self._run.conversation
        if self._has_said:
            updates, told = tuple(self.updates), tuple(self.told)
            change = replace(change, updates=updates, notes=told, answer=self.answer)
        if self._bound:
            scope = self._bound[0]
            change = replace(change, files=scope.changes)
            if change.effect == "reversible" and scope.effect != "reversible":
                change = replace(change, effect=scope.effect, undo=scope.undo)
            elif scope.undo:  # An outcome has room for one effect, so this one gets its own commit.
                conversation.record(Updated(effect=scope.effect, undo=scope.undo))
        self._clear()
        return conversation.record(change, capture)
