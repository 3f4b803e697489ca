"""An agent: a model with its tools and middleware, ready to run on any branch."""

from collections.abc import AsyncGenerator, Callable, Collection, Generator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, Self, TypeVar

from forkback.agent.decisions import Command, match_decisions
from forkback.agent.journal import Journal
from forkback.agent.loop import Run, Status
from forkback.agent.middleware import Middleware, checked_middleware, overriding
from forkback.agent.runtime import Runtime
from forkback.agent.stream import Chunk, Stream
from forkback.agent.threads import in_thread, let_finish, private_loop
from forkback.agent.tools import Tool, as_tool
from forkback.agent.transcript import storable
from forkback.backends.protocol import Backend
from forkback.errors import UsageError
from forkback.models.protocol import Model
from forkback.repo.core import Core
from forkback.repo.repo import Branch, Repo, writer_of
from forkback.trace.conversation import Decided, Interrupt, Recipe, UserSaid
from forkback.trace.messages import Message, Text, Usage, UserMessage

MAX_STEPS = 2000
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
    """The files that are kept in the trace, as StateBackend does."""


class Definition:
    """What the loop needs to know of an agent or a subagent. It holds no state."""

    def __init__(
        self,
        name: str,
        model: Model,
        instructions: str,
        tools: Sequence[object],
        middleware: Sequence[Middleware],
        backend: Backend,
        recipe: Recipe | None = None,
        added: Sequence[Middleware] = (),
    ) -> None:
        self._given = (name, model, instructions, tools, middleware, backend)
        self.added = added
        """From `with_middleware`. Subagents get these too, and the recipe leaves them out."""
        middleware = [*middleware, *added]
        self.name = name
        self.model = model
        self.instructions = storable(instructions)
        self.middleware = middleware
        self.backend = backend
        self.recipe = recipe or Recipe()
        self.reducers = {key: merge for each in middleware for key, merge in each.reducers.items()}
        self.hooks = {
            hook: [getattr(each, hook) for each in overriding(stack, hook)]
            for stack, when in ((middleware, "before"), (middleware[::-1], "after"))
            for hook in (f"{when}_agent", f"{when}_model")
        }
        self.hooks["_before_effect"] = [
            each._before_effect for each in overriding(middleware, "_before_effect")
        ]
        self.tools: dict[str, Tool] = {}
        for tool in map(as_tool, [*(tool for each in middleware for tool in each.tools), *tools]):
            if tool.name in self.tools:
                raise UsageError(
                    f"There are two tools named {tool.name!r}, counting the built-in ones. "
                    "Rename one, or use tool(name=...)."
                )
            self.tools[tool.name] = tool

    def plus(self, more: Sequence[Middleware]) -> "Definition":
        return Definition(*self._given, self.recipe, [*self.added, *more]) if more else self

    def tools_for(self, runtime: Runtime[Any]) -> dict[str, Tool]:
        """The tools that can work on this branch."""
        has = {"nothing": True, "shell": runtime._files.run_shell, "sandbox": runtime._sandbox}
        return {name: tool for name, tool in self.tools.items() if has[tool.needs]}


class Agent(Generic[Output]):
    """Made by `create_deep_agent`. One agent can run on many branches at once."""

    def __init__(
        self,
        definition: Definition,
        read_output: Callable[[str], Output],
        remake: "partial[Agent[Any]]",
    ) -> None:
        self._definition = definition
        self._read_output = read_output
        self._remake = remake

    @property
    def arguments(self) -> Mapping[str, Any]:
        """Those that `create_deep_agent` was given, by name."""
        return dict(self._remake.keywords)

    def override(self, **arguments: Any) -> "Agent[Any]":
        """The agent that `create_deep_agent` makes when these replace its arguments."""
        if unknown := arguments.keys() - self.arguments.keys():
            known = ", ".join(self.arguments)
            raise UsageError(f"An agent has no {unknown.pop()!r} to override. Use: {known}.")
        return self._remake(**arguments).with_middleware(*self._definition.added)

    def with_middleware(self, *middleware: Middleware) -> Self:
        """A copy with more middleware, innermost, which all of its subagents get as well."""
        made = copy(self)
        made._definition = self._definition.plus([*map(checked_middleware, middleware)])
        return made

    def run(
        self,
        prompt: Prompt = None,
        *,
        branch: Branch | None = None,
        context: object = None,
        max_steps: int = MAX_STEPS,
    ) -> Result[Output]:
        """Work until done, paused, or `max_steps` model turns. With no prompt, just go on."""
        with private_loop() as drive:
            result: Result[Output] = drive(self._run(prompt, branch, context, max_steps))
        return result

    async def arun(
        self,
        prompt: Prompt = None,
        *,
        branch: Branch | None = None,
        context: object = None,
        max_steps: int = MAX_STEPS,
    ) -> Result[Output]:
        return await self._run(prompt, branch, context, max_steps)

    def stream(
        self,
        prompt: Prompt = None,
        *,
        branch: Branch | None = None,
        context: object = None,
        max_steps: int = MAX_STEPS,
        stream_mode: str | Collection[str] | None = None,
        subgraphs: bool = False,
        version: Literal["v2"] = "v2",
    ) -> Generator[Chunk, None, None]:
        """The blocking form of `astream`."""
        chunks = self.astream(
            prompt,
            branch=branch,
            context=context,
            max_steps=max_steps,
            stream_mode=stream_mode,
            subgraphs=subgraphs,
            version=version,
        )

        async def pull() -> Chunk | None:
            return await anext(chunks, None)

        def follow() -> Generator[Chunk, None, None]:
            with private_loop() as drive:
                try:
                    while chunk := drive(pull()):
                        yield chunk
                finally:
                    drive(close())

        async def close() -> None:
            await chunks.aclose()

        return follow()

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
    ) -> AsyncGenerator[Chunk, None]:
        """Run, and yield `{"type", "ns", "data"}` as things happen. The last holds the result."""
        if version != "v2":
            raise UsageError(f'Unknown stream version {version!r}. The only one is "v2".')
        stream = Stream(stream_mode, subgraphs)
        return stream.follow(partial(self._run, prompt, branch, context, max_steps, stream))

    async def _run(
        self,
        prompt: Prompt,
        branch: Branch | None,
        context: object,
        max_steps: int,
        stream: Stream | None = None,
    ) -> Result[Output]:
        if not isinstance(max_steps, int) or max_steps < 1:
            raise UsageError(f"max_steps must be a whole number from 1, not {max_steps!r}.")
        if not isinstance(branch, Branch | None):
            raise UsageError(f"branch= takes a Branch, such as repo.branch(), not {branch!r:.80}.")
        branch = branch or Repo(Core.in_memory()).branch()
        usage = Usage()
        while True:
            with writer_of(branch) as writer:
                journal = Journal(branch, writer, self._definition.reducers)
                last_turn = journal.state.turn + max_steps
                run = Run(self._definition, journal, context, max_steps, stream)
                status = await run.go(_opening(prompt, journal))
            usage += run.usage
            if not run.revert:
                break
            await in_thread(run.revert, let_finish)
            prompt, max_steps = None, last_turn - run.state.turn
        state = run.state
        return Result(
            status,
            self._read_output(state.answer or "") if status == "done" else None,
            branch,
            usage,
            state.interrupts,
            [*state.messages, *(each.result for each in state.calls.values() if each.result)],
            {key: deepcopy(value) for key, value in state.values.items() if key[:1] != "_"},
            dict(state.files),
        )


def _opening(prompt: Prompt, journal: Journal) -> UserSaid | Decided | None:
    """The event with which a run begins. A bad one is refused before anything is written."""
    if isinstance(prompt, str):
        if not prompt.strip():
            raise UsageError("The prompt is empty. Say what the agent should do.")
        prompt = UserMessage((Text(storable(prompt)),))
    if isinstance(prompt, UserMessage):
        return UserSaid(message=prompt)
    if not isinstance(prompt, Command | None):
        raise UsageError(f"Pass the prompt as a string, or a Command. Got {prompt!r:.80}.")
    if prompt and prompt.resume is not None:
        return Decided(decisions=match_decisions(prompt.resume, journal.state.interrupts))
    if not (journal.state.messages or journal.inbox.waiting()):
        raise UsageError("This branch has no conversation to resume. Start one with a prompt.")
    return None
