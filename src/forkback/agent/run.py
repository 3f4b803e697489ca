"""One agent at work on one branch, as far as its tools and middleware can know of it."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forkback.agent.conversation import Conversation
from forkback.agent.state import State
from forkback.agent.stream import Stream, chunks_of
from forkback.backends.branch import BranchBackend
from forkback.backends.composite import unrouted
from forkback.backends.protocol import Backend
from forkback.models.protocol import Model
from forkback.notices import Notices
from forkback.sandbox.protocol import Sandbox
from forkback.threads import running_loop
from forkback.trace.commit import Commit
from forkback.trace.events import Effect
from forkback.trace.messages import AssistantMessage, Usage

if TYPE_CHECKING:
    from forkback.agent.spans import Spans

MAX_STEPS = 2000


@dataclass(frozen=True)
class Options:
    """What the caller chose for one run. A subagent has its parent's, in a namespace of its own."""

    context: Any = None
    max_steps: int = MAX_STEPS
    stream: Stream | None = None
    namespace: tuple[str, ...] = ()


@dataclass(eq=False)
class Run(ABC):
    """`Loop` adds the tools and the middleware, which depend on this class."""

    agent_name: str
    model: Model
    backend: Backend
    added: Sequence[Any]
    """The middleware from `with_middleware`, which subagents get as well."""
    conversation: Conversation
    options: Options

    def __post_init__(self) -> None:
        self.event_loop = asyncio.get_running_loop()
        self.usage = Usage()
        self.notices: Notices = ()
        self.spans = _spans(self.agent_name, self.conversation)
        self.background: dict[str, asyncio.Task[Any]] = {}
        """Work that middleware has under way. It is cancelled when the run ends."""
        self.unforeseen: dict[str, Effect] = {}
        """The tools that a toolset has added, or given another effect, since the agent was made."""
        self.revert: Callable[[], None] | None = None
        """Set by a tool. The run pauses, and this is called once the branch has no writer."""

    @property
    def state(self) -> State:
        return self.conversation.state

    @property
    def sandbox(self) -> Sandbox | None:
        """The branch's sandbox, if that is where the backend has its files and its shell."""
        is_default = isinstance(unrouted(self.backend), BranchBackend)
        return self.conversation.owner.writer.sandbox if is_default else None

    @abstractmethod
    async def ask(self, **changes: Any) -> AssistantMessage:
        """Send the model the next request with these changes, and keep the reply off the branch."""

    def emit(self, kind: str, data: object) -> None:
        if stream := self.options.stream:
            stream.put(kind, self.options.namespace, data)

    def announce(self, source: str, commit: Commit) -> None:
        if self.spans:
            self.spans.committed(source, commit)
        if self.options.stream:
            for kind, data in chunks_of(self.agent_name, source, commit):
                self.emit(kind, data)


def _spans(agent: str, conversation: Conversation) -> "Spans | None":
    """None unless the program has set a tracer provider, for which it must import that module."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    if not hasattr(trace, "get_tracer_provider"):  # Another thread may be halfway through it.
        return None
    unset = trace.ProxyTracerProvider | trace.NoOpTracerProvider
    if isinstance(trace.get_tracer_provider(), unset):
        return None
    from forkback.agent.spans import Spans

    return Spans(agent, conversation)


current_run: ContextVar[Run] = ContextVar("current_run")


def get_stream_writer() -> Callable[[Any], None]:
    """A function that sends its argument to the stream of the current run, as a `custom` chunk."""
    run = current_run.get(None)

    def write(data: Any) -> None:
        if run is None or run.options.stream is None or run.event_loop.is_closed():
            return
        if running_loop() is run.event_loop:
            run.emit("custom", data)
        else:
            run.event_loop.call_soon_threadsafe(run.emit, "custom", data)

    return write
