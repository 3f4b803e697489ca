"""What tools and middleware can see of a run, and how they change its state."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import msgspec

from forkback.agent.run import Run
from forkback.agent.step import Step
from forkback.agent.transcript import storable
from forkback.backends import operations
from forkback.backends.protocol import Files
from forkback.errors import UsageError
from forkback.notices import as_text
from forkback.repo.repo import Branch
from forkback.trace.commit import Commit
from forkback.trace.conversation import Interrupt
from forkback.trace.messages import Message, ToolCall

Context = TypeVar("Context")


class Pause(BaseException):
    """A call waits for a person. It is no Exception, so that error handlers let it pass."""

    def __init__(self, *interrupts: Interrupt) -> None:
        self.interrupts = interrupts


class Runtime(Generic[Context]):
    """Changes made through it are committed when the hook or the tool call returns.

    The built-in tools and middleware get the same object. They also use `run`, `step` and
    `files`, which may change in any release.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.step = Step(run)

    @property
    def context(self) -> Context:
        """What was passed as `run(context=...)`."""
        context: Context = self.run.options.context
        return context

    @property
    def agent_name(self) -> str:
        """`main`, or the name of the subagent."""
        return self.run.agent_name

    @property
    def branch(self) -> Branch:
        """This run is its only writer, so it can be read and forked, but not changed."""
        return self.run.conversation.branch

    @property
    def turn(self) -> int:
        """How many model turns this conversation has had."""
        return self.run.state.turn

    @property
    def state(self) -> Mapping[str, Any]:
        """The values that have been committed so far."""
        return MappingProxyType(self.run.state.values)

    @property
    def messages(self) -> Sequence[Message]:
        return self.run.state.messages

    def update(self, /, **values: Any) -> None:
        """Merge values into the state, each through the reducer for its key."""
        for key, value in values.items():
            try:  # The round trip gives the very value that another process would read.
                stored = msgspec.msgpack.encode(value, enc_hook=as_text)
                self.step.updates.append((key, msgspec.msgpack.decode(stored)))
            except (TypeError, ValueError, OverflowError) as error:
                raise UsageError(f"The state {key!r} must be plain data: {error}.") from None

    def tell(self, text: str) -> None:
        """Append a message for the model, which then takes another turn."""
        self.step.told.append(storable(text))

    def finish(self, answer: str) -> None:
        """End the run with this answer, once the calls of this turn are done."""
        self.step.answer = storable(answer)

    def read_text(self, path: str) -> str:
        """Read a file from the agent's backend. It blocks."""
        return operations.read_text(self.files, path)

    def write_text(self, path: str, text: str) -> None:
        """Write a file to the agent's backend. It blocks."""
        operations.write_file(self.files, path, text)

    @property
    def files(self) -> Files:
        """The agent's backend, as this hook or tool call sees it."""
        return self.step.files


class ToolRuntime(Runtime[Context]):
    """A tool gets one through a parameter of this type, which the model does not see."""

    def __init__(self, run: Run, call: ToolCall) -> None:
        super().__init__(run)
        self.tool_call_id = call.id
        self._tool_name = call.name

    def revert(self, commit: Commit, note: str) -> None:
        """Once the calls of this turn are done, revert the branch and tell the model `note`."""
        if self.run.conversation.parent:
            raise UsageError("A subagent cannot revert. Report what you learned instead.")
        if self.run.revert:
            raise UsageError("Another call of this turn already reverts the branch.")
        self.run.revert = partial(_revert, self.branch, commit, note, self._tool_name)


def _revert(branch: Branch, commit: Commit, lesson: str, by: str) -> None:
    left = branch.head
    report = branch.revert(commit)
    branch.post("\n".join([lesson, *report.notices]), by=by)
    branch.note(report.summary, by=by, data={"left": left.id})
