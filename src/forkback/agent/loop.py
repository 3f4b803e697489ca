"""The loop: ask the model, run its calls, and commit each step."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from hashlib import sha256
from typing import Any, Literal

from msgspec.structs import replace

from forkback.agent.calls import Call, run_calls
from forkback.agent.conversation import Conversation, beside_loop
from forkback.agent.definition import Definition
from forkback.agent.exchanges import Recorder, as_json
from forkback.agent.middleware import ModelCallRequest, chain
from forkback.agent.recovery import close_open_calls
from forkback.agent.replies import MAX_FOLLOW_UPS, checked_reply, no_answer
from forkback.agent.run import Options, Run, current_run
from forkback.agent.runtime import Runtime
from forkback.agent.seed import Seed
from forkback.agent.toolbox import Toolbox
from forkback.agent.transcript import storable
from forkback.models.protocol import ModelError
from forkback.notices import Notices
from forkback.repo.repo import Branch
from forkback.threads import call, cancel, to_the_end
from forkback.trace.conversation import (
    Configured,
    Decided,
    HistoryGiven,
    RepliesDiscarded,
    UserSaid,
)
from forkback.trace.messages import AssistantMessage, Text, ToolCall, Usage

Status = Literal["done", "paused", "limit"]


@asynccontextmanager
async def open_loop(
    agent: Definition,
    branch: Branch,
    options: Options,
    parent: Conversation | None = None,
    isolated: bool = False,
) -> AsyncIterator["Loop"]:
    """A run that holds the branch until the block ends. Nothing happens until it is told to."""
    with ExitStack() as stack:
        opening = Conversation.open(branch, agent.reducers, parent, isolated)
        conversation = await beside_loop(branch, lambda: stack.enter_context(opening))
        try:
            yield Loop(agent, conversation, options)
        finally:
            if conversation.writer.sandbox:  # Closing waits for any job that a cancel left behind.
                await to_the_end(conversation.writer.close)


class Loop(Run):
    def __init__(self, agent: Definition, conversation: Conversation, options: Options) -> None:
        super().__init__(agent.name, agent.model, agent.backend, agent.added, conversation, options)
        self.runtime: Runtime[Any] = Runtime(self)
        self._agent = agent
        self._follow_ups = 0
        self._discarded = Usage()
        self._unrecorded: Notices = ()
        has = {"nothing": True, "shell": self.runtime.files.run_shell, "sandbox": self.sandbox}
        self._toolbox = Toolbox({n: tool for n, tool in agent.tools.items() if has[tool.needs]})
        self._recorder = Recorder(self._toolbox.schemas)
        self._ask = chain(agent.middleware, "wrap_model_call", self._respond, checked_reply)

    async def go(self, opening: UserSaid | Decided | None, seed: Seed | None = None) -> Status:
        work = self._go(opening, seed)
        prompt = opening.message if isinstance(opening, UserSaid) else None
        return await (self.spans.run(work, self.model.name, prompt) if self.spans else work)

    async def _go(self, opening: UserSaid | Decided | None, seed: Seed | None) -> Status:
        outer = current_run.set(self)
        try:
            history = seed.history if seed else ()
            new_prompt = isinstance(opening, UserSaid) or bool(history)
            if self.state.calls:  # After a crash, this captures the sandbox.
                await to_the_end(close_open_calls, self.conversation, new_prompt=new_prompt)
            if seed:  # Memory and skills may be among its files, so it comes first.
                await seed.write(self.runtime)
                await self.runtime.step.save()
            await self._follow_toolsets()
            await self._configure()
            if new_prompt:
                self._receive()  # What waits in the inbox was sent before the prompt.
            if history:
                self.conversation.record(HistoryGiven(messages=history))
            if opening:
                self.conversation.record(opening)
            await self._call_hooks("before_agent")
            last_turn = self.state.turn + self.options.max_steps
            while True:
                status = await self._loop(last_turn)
                await self._call_hooks("after_agent")
                if status != "done" or self.state.answer is not None:  # A hook may ask for more.
                    return status
        finally:
            current_run.reset(outer)
            await cancel(list(self.background.values()))
            if self._discarded != Usage():
                unused = RepliesDiscarded(usage=self._discarded, notices=self._unrecorded)
                self.announce("discarded", self.conversation.record(unused))

    async def _loop(self, last_turn: int) -> Status:
        stream = self.options.stream
        while True:
            # This lets a cancel in, and keeps the loop from running ahead of the stream's reader.
            await (stream.read() if stream else asyncio.sleep(0))
            if self.state.calls:
                await run_calls([self.prepare(each.call) for each in self.state.unfinished])
                if self.state.interrupts or self.revert:
                    return "paused"
                continue
            if self.state.answer is not None and not self._receive():
                return "done"
            if self.state.turn >= last_turn:
                return "limit"
            if self._toolbox.toolsets and await self._follow_toolsets():
                await self._configure()
            await self._call_hooks("before_model")
            self._receive()
            if self.state.answer is None:
                await self._model_turn()
                await self._call_hooks("after_model")

    def prepare(self, tool_call: ToolCall) -> Call:
        return Call(self, self._agent, self._toolbox.tools, tool_call)

    async def ask(self, **changes: Any) -> AssistantMessage:
        reply = await self._send(self._request().override(**changes), lambda _: None)
        self.usage += reply.usage
        return reply

    def _receive(self) -> bool:
        for commit in (received := self.conversation.receive()):
            self.announce("inbox", commit)
        return bool(received)

    async def _model_turn(self) -> None:
        reply = await self._ask(self._request())
        self.usage += reply.usage
        event = self._recorder.event(self.state, reply)
        event = replace(event, discarded=self._discarded, notices=self._unrecorded)
        self._discarded, self._unrecorded = Usage(), ()
        self.announce("model", self.conversation.record(event))
        self._follow_ups = self._follow_ups + 1 if event.follow_up else 0
        if self._follow_ups > MAX_FOLLOW_UPS:
            raise no_answer(self.model.name, reply)

    def _request(self) -> ModelCallRequest:
        state = self.state
        return ModelCallRequest(
            state.system,
            state.messages,
            self._toolbox.schemas,
            state.turn,
            cache_key=state.root[:32],
            model=self.model,
            runtime=self.runtime,
        )

    async def _respond(self, request: ModelCallRequest) -> AssistantMessage:
        def on_text(text: str) -> None:
            self.emit("messages", (Text(text), {"agent": self.agent_name}))

        return await self._send(request, on_text, is_turn=True)

    async def _send(
        self, request: ModelCallRequest, on_text: Callable[[str], None], *, is_turn: bool = False
    ) -> AssistantMessage:
        """Every request to a model goes through here."""

        async def respond(request: ModelCallRequest) -> AssistantMessage:
            work = request.model.respond(request, on_text)
            if self.spans:
                work = self.spans.chat(work, request.model.name, request, is_turn)
            try:
                answer = checked_reply(request, await work)
            except ModelError as error:
                self._count(error.usage)
                raise
            self._count(answer.discarded, answer.notices)
            if is_turn:
                self._recorder.hear(request, answer)
            return answer

        ask = chain(self._agent.middleware, "wrap_model_request", respond, checked_reply)
        reply: AssistantMessage = await ask(request)
        return reply

    def _count(self, discarded: Usage, notices: Notices = ()) -> None:
        """Add these to the run's totals, and keep them for the next turn to record."""
        self.usage += discarded
        self._discarded += discarded
        self.notices += notices
        self._unrecorded += notices

    async def _follow_toolsets(self) -> bool:
        """Take up any change in the tools of MCP servers, and say whether there was one."""
        if changed := await self._toolbox.refresh():
            self._recorder = Recorder(self._toolbox.schemas)
            self.unforeseen = self._toolbox.unforeseen
        return changed

    async def _configure(self) -> None:
        """Record which agent works here, if it differs from the last one."""
        guidance: dict[str, str] = {}
        for each in self._agent.guides:
            if text := await call(each.prompt, self.runtime):
                name = type(each).__name__
                guidance[f"{name} {len(guidance)}" if name in guidance else name] = storable(text)
        guidance |= {name: storable(text) for name, text in self._toolbox.guidance.items()}
        schemas = as_json(self._toolbox.schemas)
        configured = Configured(
            model=self.model.name,
            instructions=storable(self._agent.instructions),
            guidance=guidance,
            tools=sha256(schemas.encode()).digest()[:16],
            recipe=self._agent.recipe,
            schemas=schemas,
        )
        if configured != self.state.configured:
            self.conversation.record(configured)

    async def _call_hooks(self, name: str) -> None:
        for hook in self._agent.hooks[name]:
            await call(hook, self.runtime)
            await self.runtime.step.save()
        await self.runtime.step.save()
