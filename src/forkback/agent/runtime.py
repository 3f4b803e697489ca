"""What tools and middleware can see of a run, and how they change its state."""

import asyncio
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from forkback.agent.threads import in_thread, let_finish
from forkback.agent.transcript import storable
from forkback.backends import operations
from forkback.backends.branch import BranchBackend
from forkback.backends.composite import unrouted
from forkback.backends.protocol import Files, Scope
from forkback.errors import UsageError
from forkback.notices import as_text
from forkback.repo.repo import Branch
from forkback.sandbox.protocol import Sandbox
from forkback.trace.commit import Commit
from forkback.trace.conversation import Decision, Interrupt, StateChange, Updated, Verdict
from forkback.trace.messages import Message, ToolCall

if TYPE_CHECKING:
    from forkback.agent.loop import Run

Context = TypeVar("Context")
current_run: ContextVar["Run"] = ContextVar("current_run")


class Pause(BaseException):
    """A call waits for a person. It is no Exception, so that error handlers let it pass."""

    def __init__(self, *interrupts: Interrupt) -> None:
        self.interrupts = interrupts


class Runtime(Generic[Context]):
    """Changes made through it are committed when the hook or the tool call returns."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._begin()

    def _begin(self) -> None:
        self._bound: tuple[Scope, Files] | None = None
        self._updates: list[tuple[str, Any]] = []
        self._notes: list[str] = []
        self._answer: str | None = None
        self._touched_sandbox = False

    @property
    def context(self) -> Context:
        """What was passed as `run(context=...)`."""
        context: Context = self._run.context
        return context

    @property
    def agent_name(self) -> str:
        """`main`, or the name of the subagent."""
        return self._run.agent.name

    @property
    def branch(self) -> Branch:
        """The one that this run writes, so it can be read and forked, but not changed."""
        return self._run.journal.branch

    @property
    def turn(self) -> int:
        """How many model turns this conversation has had."""
        return self._run.state.turn

    @property
    def state(self) -> Mapping[str, Any]:
        """The values that have been committed so far."""
        return MappingProxyType(self._run.state.values)

    @property
    def messages(self) -> Sequence[Message]:
        return self._run.state.messages

    def update(self, **values: Any) -> None:
        """Merge values into the state, each through the reducer for its key."""
        for key, value in values.items():
            try:  # The round trip gives the very value that another process would read.
                stored = msgspec.msgpack.encode(value, enc_hook=as_text)
                self._updates.append((key, msgspec.msgpack.decode(stored)))
            except (TypeError, ValueError, OverflowError) as error:
                raise UsageError(f"The state {key!r} must be plain data: {error}.") from None

    def tell(self, text: str) -> None:
        """Append a note for the model, which then takes another turn."""
        self._notes.append(storable(text))

    def finish(self, answer: str) -> None:
        """End the run with this answer, once the calls of this turn are done."""
        self._answer = storable(answer)

    def read_text(self, path: str) -> str:
        """Read a file from the agent's backend. It blocks."""
        return operations.read_text(self._files, path)

    def write_text(self, path: str, text: str) -> None:
        """Write a file to the agent's backend. It blocks."""
        operations.write_file(self._files, path, text)

    @property
    def _sandbox(self) -> Sandbox | None:
        """The branch's sandbox, if that is where the backend has its files and its shell."""
        is_default = isinstance(unrouted(self._run.agent.backend), BranchBackend)
        return self._run.journal.owner.writer.sandbox if is_default else None

    @property
    def _files(self) -> Files:
        return self._bind()[1]

    def _bind(self) -> tuple[Scope, Files]:
        if self._bound is None:
            owner = self._run.journal.owner
            workspace = owner.branch.repo.workspace or "/"
            scope = Scope(owner.writer, workspace, owner.state.files, self._run.context)
            self._bound = scope, self._run.agent.backend.bind(scope)
        return self._bound

    def _complete(self, change: StateChange) -> StateChange:
        """Move into an outcome all that was done through this runtime."""
        if self._updates or self._notes or self._answer is not None:
            updates, notes = tuple(self._updates), tuple(self._notes)
            change = replace(change, updates=updates, notes=notes, answer=self._answer)
        if self._bound:
            scope = self._bound[0]
            change = replace(change, files=scope.changes)
            if change.effect == "reversible" and scope.effect != "reversible":
                change = replace(change, effect=scope.effect, undo=scope.undo)
            elif scope.undo:  # An outcome has room for one effect, so this gets another.
                extra = Updated(effect=scope.effect, undo=scope.undo)
                self._run.journal.record(extra, capture=False)
        self._begin()
        return change

    async def _commit(self, change: StateChange, *, has_lock: bool = False) -> Commit:
        journal = self._run.journal
        if not (self._touched_sandbox or journal.unsettled):
            return journal.record(self._complete(change), capture=False)
        if not has_lock:
            async with journal.owner.changing:
                return await self._commit(change, has_lock=True)
        return await in_thread(partial(journal.record, self._complete(change), True), let_finish)

    async def _save(self, *, has_lock: bool = False) -> None:
        """Commit what was done through this runtime so far, if anything."""
        scope = self._bound and self._bound[0]
        wrote = scope and (scope.changes or scope.undo or self._run.journal.unsettled)
        said = self._updates or self._notes or self._answer is not None
        if wrote or said or self._touched_sandbox:
            self._run.announce("middleware", await self._commit(Updated(), has_lock=has_lock))
        self._bound = None


class ToolRuntime(Runtime[Context]):
    """A tool gets one through a parameter of this type, which the model does not see."""

    def __init__(self, run: "Run", call: ToolCall) -> None:
        super().__init__(run)
        self.tool_call_id = call.id
        self._call = call
        self._abridged_args: dict[str, Any] | str | None = None

    def revert(self, commit: Commit, note: str) -> None:
        """Once the calls of this turn are done, revert the branch and go on with this note."""
        if self._run.journal.parent:
            raise UsageError("A subagent cannot revert. Report what you learned instead.")
        if self._run.revert:
            raise UsageError("Another call of this turn already reverts the branch.")
        self._run.revert = partial(_revert, self.branch, commit, note, self._call.name)

    @property
    def _answers(self) -> tuple[tuple[Interrupt, Decision], ...]:
        return self._run.state.calls[self.tool_call_id].answers

    @property
    def _decision(self) -> Decision | None:
        """What a person decided about this very call."""
        return next((answer for asked, answer in self._answers if not asked.subagent), None)

    def _pause(self, allowed: tuple[Verdict, ...], description: str) -> Pause:
        name, args = self._call.name, self._call.args
        assert isinstance(args, dict)
        return Pause(Interrupt(secrets.token_hex(4), name, args, allowed, description))


def _revert(branch: Branch, commit: Commit, note: str, by: str) -> None:
    left = branch.head
    report = branch.revert(commit)
    branch.post("\n".join([note, *report.notices]), by=by)
    branch.note(report.summary, by=by, data={"left": left.id})


def get_stream_writer() -> Callable[[Any], None]:
    """A function that sends its argument to the stream of the current run, as a `custom` chunk."""
    run = current_run.get(None)

    def write(data: Any) -> None:
        if run is None or run.stream is None or run.event_loop.is_closed():
            return
        if asyncio._get_running_loop() is run.event_loop:
            run.emit("custom", data)
        else:
            run.event_loop.call_soon_threadsafe(run.emit, "custom", data)

    return write
