"""Running the tool calls of one model turn."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from msgspec.structs import replace
from pydantic_core import to_json

from forkback import threads
from forkback.agent.definition import Definition
from forkback.agent.middleware import ToolCallRequest, chain
from forkback.agent.run import Run
from forkback.agent.runtime import Pause, ToolRuntime
from forkback.agent.tools import FaultyToolError, Order, Tool, ToolError
from forkback.agent.transcript import describe_error, storable, with_text
from forkback.errors import BusyError, ForkbackError
from forkback.trace.commit import Commit
from forkback.trace.conversation import Paused, ToolIntent, ToolOutcome, Updated, label
from forkback.trace.events import Effect, Event, Undo
from forkback.trace.messages import Attachment, Text, ToolCall, ToolMessage

_WAITS_FOR: dict[Order, set[Order]] = {
    "free": {"plans"},
    "plans": {"plans"},
    "reads": {"plans", "writes"},
    "delegates": {"plans", "writes"},
    "writes": {"plans", "reads", "writes"},
}
_INTERRUPTED = "Interrupted by the user. It may have done part of its work: check before going on."


async def run_calls(calls: Sequence["Call"]) -> None:
    """Take each unfinished call as far as it can go, in parallel where the order allows."""
    if len(calls) == 1:
        await calls[0].after({}, {})
        return
    tasks: list[asyncio.Task[bool]] = []
    updated_by: dict[str, Call] = {}
    try:
        for call in calls:
            earlier = zip(calls, tasks, strict=False)
            before = {
                other: task for other, task in earlier if other.order in _WAITS_FOR[call.order]
            }
            tasks.append(asyncio.create_task(call.after(before, updated_by)))
        # A failure in one call waits for the others, so that their outcomes are not lost.
        await asyncio.wait(tasks)
        for task in tasks:
            task.result()
    finally:
        await threads.cancel(tasks)


def as_result(call: ToolCall, value: object) -> ToolMessage:
    """What the model is shown of a value that a tool returned or raised."""
    if isinstance(value, ToolMessage):
        return replace(value, call_id=call.id, name=call.name)
    if isinstance(value, Attachment):
        return ToolMessage(call.id, call.name, (value,))
    if isinstance(value, BaseException):
        return ToolMessage(call.id, call.name, (Text(f"Error: {describe_error(value)}"),), True)
    if not isinstance(value, str):
        try:
            value = "" if value is None else to_json(value, fallback=str).decode()
        except ValueError:
            value = repr(value)
    return ToolMessage(call.id, call.name, (Text(storable(value) or "(no output)"),))


class Call:
    """One tool call on its way through the middleware to its outcome."""

    def __init__(
        self, run: Run, agent: Definition, tools: Mapping[str, Tool], call: ToolCall
    ) -> None:
        self.run = run
        self.agent = agent
        self.tools = tools
        self.call = call
        self.runtime: ToolRuntime[Any] = ToolRuntime(run, call)
        self.order = tools[call.name].order if call.name in tools else "free"
        self.intent: str | None = None
        self.effect: Effect = "reversible"
        self.undo: Undo | None = None
        self._fault: FaultyToolError | None = None
        self._follows: Collection[Call] = ()
        self._updated_by: dict[str, Call] = {}

    async def after(
        self, earlier: Mapping["Call", asyncio.Task[bool]], updated_by: dict[str, "Call"]
    ) -> bool:
        """Run once the earlier calls have finished, and say whether this one has.

        The calls of a turn share `updated_by`, which has the last of them to update each key.
        """
        self._follows, self._updated_by = earlier, updated_by
        for task in earlier.values():
            if not await task:
                return False
        if self.run.state.calls[self.call.id].waiting:
            return False
        work, spans = self.perform(), self.run.spans
        finished = await (spans.tool(work, self.call) if spans else work)
        if self._fault:
            raise self._fault
        return finished

    async def perform(self) -> bool:
        step, has_lock = self.runtime.step, self.order == "writes"
        async with self.run.conversation.owner.changing if has_lock else nullcontext():
            try:
                result = await self._through_middleware()
            except Pause as pause:
                self._claim_keys()
                await step.save(has_lock=has_lock)
                paused = Paused(call_id=self.call.id, interrupts=pause.interrupts)
                self.run.announce("interrupt", await self._record(paused))
                return False
            except asyncio.CancelledError:
                if has_lock and self.intent:  # What it has done to the files so far must be kept.
                    outcome = self._outcome(as_result(self.call, ToolError(_INTERRUPTED)))
                    await step.commit(outcome, has_lock=True)
                raise
            if refusal := self._claim_keys():
                result = with_text(result, f"{result.text}\n[{refusal}]")
            commit = await step.commit(self._outcome(result), has_lock=has_lock)
        self.run.announce("tools", commit)
        return True

    def _claim_keys(self) -> str | None:
        """Drop the updates that would overwrite those of a parallel call, and say so."""
        step = self.runtime.step
        for key in sorted({key for key, _ in step.updates} - self.agent.reducers.keys()):
            rival = self._updated_by.get(key)
            if rival is None or rival in self._follows:
                continue
            step.updates.clear()
            self._fault = FaultyToolError(
                f"Parallel calls of {rival.call.name} and {self.call.name} both updated {key!r}, "
                "so the updates of the second were left out. Give that key a reducer, in "
                "`Middleware.reducers` or in `state_schema`."
            )
            return f"Its changes to the state were not kept, as a parallel call also set {key!r}."
        self._updated_by.update((key, self) for key, _ in step.updates)
        return None

    async def _record(self, event: Event) -> Commit:
        conversation = self.run.conversation
        return await conversation.write(partial(conversation.record, event))

    def _outcome(self, result: ToolMessage) -> ToolOutcome:
        return ToolOutcome(
            intent=self.intent,
            message=result,
            label=label(self.call),
            effect=self.effect,
            undo=self.undo,
            abridged_args=self.runtime.step.abridged_args,
        )

    async def _through_middleware(self) -> ToolMessage:
        call = self.call
        if isinstance(call.args, str):
            if len(call.args) > 2000:
                self.runtime.step.abridged_args = call.args[:2000]
            cause = "The arguments are not a JSON object. If they were cut off, send less at once."
            return as_result(call, ToolError(cause))
        handler = chain(
            self.agent.middleware,
            "wrap_tool_call",
            self._invoke,
            lambda _, value: as_result(call, value),
        )
        result: ToolMessage = await handler(ToolCallRequest(call.name, call.args, self.runtime))
        return result

    async def _invoke(self, request: ToolCallRequest) -> ToolMessage:
        tool = self.tools.get(request.name)
        try:
            if tool is None:
                names = ", ".join(self.tools)
                raise ToolError(f"There is no tool {request.name!r}. The tools are: {names}.")
            arguments = tool.parse(request.args)
        except Exception as error:
            return as_result(self.call, error)
        if self.effect != "reversible":  # Middleware is retrying, and the first try counts too.
            await self._record(Updated(effect=self.effect, undo=self.undo))
            self.undo = None
        intent = ToolIntent(
            call_id=self.call.id,
            name=tool.name,
            args=None if request.args is self.call.args else request.args,
            repeatable=tool.effect == "reversible" and tool.order != "writes",
        )
        self.intent = (await self._record(intent)).id
        for guard in () if intent.repeatable else self.agent.effect_guards:
            await guard.before_effect()
        if tool.effect != "reversible":
            self.effect = "irreversible"  # This stands unless the call returns and has an undo.
        try:
            value = await self._call_function(tool, arguments)
        except (Exception, SystemExit) as error:
            if tool.order in ("reads", "writes") and type(error) in (ForkbackError, BusyError):
                raise  # The sandbox or the store has failed, which no model can work around.
            if isinstance(error, FaultyToolError):
                self._fault = error
            return as_result(self.call, error)
        if tool.undo and (undo := tool.undo_record(arguments, value)):
            self.effect, self.undo = "compensable", undo
        return as_result(self.call, value)

    async def _call_function(self, tool: Tool, arguments: dict[str, Any]) -> object:
        hidden = {tool.runtime_parameter: self.runtime} if tool.runtime_parameter else {}
        bound = partial(tool.function, **{**arguments, **hidden})
        # A cancel abandons the thread, unless it changes files, which must not be left half done.
        wait = (lambda: None) if tool.order == "writes" else None
        return await threads.call(bound, on_cancel=wait)
