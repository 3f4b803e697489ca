"""An agent: a model with its tools and middleware, ready to run on any branch."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Literal, Self, TypeVar

from forkback.agent.conversation import Conversation
from forkback.agent.decisions import Command, match_decisions
from forkback.agent.definition import Definition
from forkback.agent.loop import Status, open_loop
from forkback.agent.middleware import Middleware, checked_middleware
from forkback.agent.run import MAX_STEPS, Options
from forkback.agent.seed import Seed
from forkback.agent.stream import Chunk, Stream
from forkback.agent.transcript import user_message
from forkback.errors import UsageError
from forkback.notices import Notices
from forkback.repo.core import Core
from forkback.repo.repo import Branch, Repo
from forkback.threads import blocking, blocking_generator, to_the_end
from forkback.trace.conversation import Decided, Interrupt, UserSaid
from forkback.trace.messages import Message, Usage, UserMessage

Output = TypeVar("Output")
Prompt = str | UserMessage | Command | None


@dataclass(frozen=True)
class Result(Generic[Output]):
    status: Status
    output: Output | None
    """The final answer. None unless the status is `done`."""
    branch: Branch
    usage: Usage
    """The total of this run, with its subagents and summaries."""
    interrupts: list[Interrupt]
    messages: list[Message] = field(repr=False)
    """The conversation as the model now sees it."""
    state: dict[str, Any] = field(repr=False)
    files: dict[str, bytes] = field(repr=False)
    """The files that are kept in the trace, as those of a StateBackend are."""
    notices: Notices = ()
    """What had to be left out of the requests to a model."""


@dataclass(frozen=True)
class Spec(ABC):
    """The arguments that an agent was made from. The harness names them, as fields."""

    @abstractmethod
    def build(self) -> "Agent[Any]": ...


class Agent(Generic[Output]):
    """Made by `create_deep_agent`. One agent can run on many branches at once."""

    def __init__(self, definition: Definition, spec: Spec) -> None:
        self._definition = definition
        self._spec = spec

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The arguments that `create_deep_agent` was given, by name."""
        return dict(vars(self._spec))

    def override(self, **arguments: Any) -> "Agent[Any]":
        """The agent that `create_deep_agent` makes when these replace its arguments."""
        if unknown := arguments.keys() - self.arguments.keys():
            known = ", ".join(self.arguments)
            raise UsageError(f"An agent has no {unknown.pop()!r} to override. Use: {known}.")
        return replace(self._spec, **arguments).build().with_middleware(*self._definition.added)

    def with_middleware(self, *middleware: Middleware) -> Self:
        """A copy with more middleware, innermost, which all of its subagents get as well."""
        return type(self)(self._definition.plus([*map(checked_middleware, middleware)]), self._spec)

    async def arun(
        self,
        prompt: Prompt = None,
        *,
        branch: Branch | None = None,
        context: object = None,
        max_steps: int = MAX_STEPS,
        history: Sequence[Message] | None = None,
        files: Mapping[str, str | bytes] | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Result[Output]:
        """Work until done, paused, or `max_steps` model turns. With no prompt, just go on.

        `history`, `files` and `state` are added to the branch before the prompt.
        """
        seed = Seed.checked(history, files, state)
        return await self._run(prompt, seed, branch, Options(context, max_steps))

    def astream(
        self,
        prompt: Prompt = None,
        *,
        branch: Branch | None = None,
        context: object = None,
        max_steps: int = MAX_STEPS,
        stream_mode: str | Collection[str] | None = None,
        subgraphs: bool = False,
        version: Literal["v2"] = "v2",
        history: Sequence[Message] | None = None,
        files: Mapping[str, str | bytes] | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Chunk, None]:
        """Run, and yield `{"type", "ns", "data"}` as things happen. The last holds the result."""
        if version != "v2":
            raise UsageError(f'Unknown stream version {version!r}. The only one is "v2".')
        stream = Stream(stream_mode, subgraphs)
        seed = Seed.checked(history, files, state)
        return stream.chunks(
            partial(self._run, prompt, seed, branch, Options(context, max_steps, stream))
        )

    run = blocking(arun)
    stream = blocking_generator(astream)

    async def _run(
        self, prompt: Prompt, seed: Seed, branch: Branch | None, options: Options
    ) -> Result[Output]:
        if not isinstance(steps := options.max_steps, int) or steps < 1:
            raise UsageError(f"max_steps must be a whole number from 1, not {steps!r}.")
        if not isinstance(branch, Branch | None):
            raise UsageError(f"branch= takes a Branch, such as repo.branch(), not {branch!r:.80}.")
        branch = branch or Repo(Core.in_memory()).branch()
        usage = Usage()
        notices: Notices = ()
        while True:
            async with open_loop(self._definition, branch, options) as loop:
                last_turn = loop.state.turn + options.max_steps
                status = await loop.go(_opening(prompt, seed, loop.conversation), seed)
            usage += loop.usage
            notices += loop.notices
            if not loop.revert:
                break
            await to_the_end(loop.revert)
            prompt, seed = None, Seed()
            options = replace(options, max_steps=last_turn - loop.state.turn)
        state = loop.state
        return Result(
            status,
            self._definition.read_output(state.answer or "") if status == "done" else None,
            branch,
            usage,
            state.interrupts,
            [*state.messages, *(each.result for each in state.calls.values() if each.result)],
            {key: deepcopy(value) for key, value in state.values.items() if key[:1] != "_"},
            dict(state.files),
            notices,
        )


def definition_of(agent: Agent[Any]) -> Definition:
    """The way in for Forkback's other packages. It is a function, so users are not promised it."""
    return agent._definition  # noqa: SLF001 (this is the one door to an agent's parts)


def _opening(prompt: Prompt, seed: Seed, conversation: Conversation) -> UserSaid | Decided | None:
    """The event with which a run begins. A bad one is refused before anything is written."""
    if isinstance(prompt, str):
        if not prompt.strip():
            raise UsageError("The prompt is empty. Say what the agent should do.")
        prompt = user_message(prompt)
    if isinstance(prompt, UserMessage):
        return UserSaid(message=prompt)
    if not isinstance(prompt, Command | None):
        raise UsageError(f"Pass the prompt as a string, or a Command. Got {prompt!r:.80}.")
    if prompt and prompt.resume is not None:
        if seed.history:
            raise UsageError("A decision cannot come with a history. Send that in the next run.")
        return Decided(decisions=match_decisions(prompt.resume, conversation.state.interrupts))
    if not (seed.history or conversation.state.messages or conversation.branch.inbox()):
        raise UsageError("This branch has no conversation to resume. Start one with a prompt.")
    return None
