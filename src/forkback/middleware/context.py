"""Compaction: older messages give way to a summary as the model's window fills."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from forkback.agent.middleware import Middleware, ModelCallRequest, ModelHandler
from forkback.agent.run import Run
from forkback.agent.runtime import Runtime
from forkback.agent.transcript import aside, message_tokens, with_text
from forkback.backends.protocol import FileError
from forkback.errors import UsageError
from forkback.middleware.offload import HISTORY, save
from forkback.middleware.skills import is_skill_read
from forkback.models.protocol import ContextOverflowError, ModelError
from forkback.models.provider import ProviderModel
from forkback.threads import cancel, in_thread
from forkback.trace.conversation import Carried, Compacted, spelled_out
from forkback.trace.messages import AssistantMessage, Message, ToolMessage, Usage, UserMessage

_ASK = """\
Call no tool now. The conversation above is about to be replaced by your summary of it. Write \
what you need to carry on: the user's requests and constraints in their own words, what is done, \
what you learned, the paths that matter, and what remains."""
_SKILL_GONE = "[The skill's text was removed to save room. Read it again if you need it.]"
_NO_SUMMARY = "[No summary could be made, so these are excerpts of what you were told.]"
_EXCERPT = 2000
_TASK = "summary"
_MAX_CARRIED_BYTES = 256 << 10


@dataclass(frozen=True, kw_only=True)
class ContextLimits:
    """When text leaves the model's context."""

    offload_tokens: int = 20_000
    """A tool input or result above this goes to a file."""
    summarize_at: float = 0.85
    """The share of the window at which older messages are summarised."""
    keep: float = 0.10
    """The share of the window that the latest messages keep."""
    window: int | None = None
    """The window in tokens, in place of the model's own."""

    def __post_init__(self) -> None:
        if not 0 <= self.keep < self.summarize_at <= 1:
            raise UsageError("ContextLimits needs 0 <= keep < summarize_at <= 1: they are shares.")
        if self.offload_tokens < 1 or (self.window is not None and self.window < 1):
            raise UsageError("ContextLimits needs offload_tokens and window above 0.")


@dataclass(frozen=True)
class _Summary:
    covers: int
    """How many messages it stands for."""
    text: str
    usage: Usage


class Compaction(Middleware):
    def __init__(self, limits: ContextLimits) -> None:
        self._limits = limits

    async def before_agent(self, runtime: Runtime[Any]) -> None:
        """A provider's library takes seconds to load, which must not happen on the event loop."""
        model = runtime.run.model
        if isinstance(model, ProviderModel):
            await in_thread(lambda: self._limits.window or model.context_window)

    async def before_model(self, runtime: Runtime[Any]) -> None:
        run, limits = runtime.run, self._limits
        window = limits.window or run.model.context_window
        if not window:
            return
        if _TASK not in run.background and run.state.tokens >= window * limits.summarize_at:
            cut = _cut(run.state.messages, window * limits.keep)
            if cut > 1:  # One message is not worth it, as that may be the last summary.
                run.background[_TASK] = asyncio.create_task(_summarise(run, cut))
        if task := run.background.get(_TASK):
            # The agent works on beside the summary, until half of the remaining room is gone.
            nearly_full = run.state.tokens >= window * (1 + limits.summarize_at) / 2
            if task.done() or nearly_full:
                await _apply(runtime, await run.background.pop(_TASK))

    async def after_agent(self, runtime: Runtime[Any]) -> None:
        run = runtime.run
        if _TASK in run.background and not run.state.calls:
            await _apply(runtime, await run.background.pop(_TASK))

    async def wrap_model_call(
        self, request: ModelCallRequest, handler: ModelHandler
    ) -> AssistantMessage:
        """If the request is too large, compact and retry. The second time, keep no message."""
        run = request.runtime.run
        for keep_latest in (True, False):
            try:
                return await handler(request)
            except ContextOverflowError:
                messages = run.state.messages
                if len(messages) < 2:
                    raise
            if task := run.background.pop(_TASK, None):
                await cancel([task])
            cut = _cut(messages, run.state.tokens * self._limits.keep) if keep_latest else 0
            await _apply(request.runtime, await _summarise(run, cut or len(messages)))
            request = request.override(system=run.state.system, messages=run.state.messages)
        return await handler(request)


async def compact_now(runtime: Runtime[Any]) -> None:
    """Replace the whole conversation with a summary, for a run whose loop is not going."""
    run = runtime.run
    if len(run.state.messages) < 2:
        raise UsageError("There is nothing to summarise yet.")
    if run.state.calls:
        raise UsageError("Some calls are unfinished. Let the agent go on, or send it a message.")
    summary = await _summarise(run, len(run.state.messages))
    if summary.text.endswith(_NO_SUMMARY):  # With room left, excerpts are a needless loss.
        raise ModelError("The model gave no summary, so the conversation stays as it was.")
    await _apply(runtime, summary)


def _cut(messages: Sequence[Message], keep: float) -> int:
    """Where the kept messages begin. It is never between a call and its results."""
    cut, kept = len(messages), 0
    for index in reversed(range(len(messages))):
        kept += message_tokens(messages[index])
        if kept > keep and cut < len(messages):
            break
        if not isinstance(messages[index], ToolMessage):
            cut = index
    return cut


async def _summarise(run: Run, cut: int) -> _Summary:
    older, usage = run.state.messages[:cut], Usage()
    for attempt, changes in enumerate(_ways_to_ask(older)):
        try:
            reply = await run.ask(**changes)
        except ContextOverflowError:
            continue
        except ModelError:
            break
        usage += reply.usage
        # A summary that is cut off lacks what remains to do, but it is better than excerpts.
        if reply.text.strip() and not reply.tool_calls and (attempt or not reply.truncated):
            return _Summary(cut, reply.text.strip(), usage)
        if attempt:
            break
    return _Summary(cut, _excerpts(older), usage)


def _ways_to_ask(older: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """The first request extends the cached one. The later ones send ever less, as plain text."""
    yield {"messages": [*older, aside(_ASK)]}
    text = _render(older)
    while True:
        yield {"system": "", "tools": (), "messages": [aside(f"{text}\n\n{_ASK}")]}
        if len(text) < _EXCERPT:
            return
        text = f"{text[: len(text) // 8]}\n[...]\n{text[-len(text) * 3 // 8 :]}"


def _excerpts(older: Sequence[Message]) -> str:
    """Stand in for a summary with the first message, which holds the task, and the last two."""
    first, *later = (each.text for each in older if isinstance(each, UserMessage))
    first = first.removeprefix("<note>\n").partition(_NO_SUMMARY)[0].strip()
    return "\n\n".join([*(text[:_EXCERPT] for text in (first, *later[-2:])), _NO_SUMMARY])


async def _apply(runtime: Runtime[Any], summary: _Summary) -> None:
    run, messages = runtime.run, runtime.messages
    try:
        path = await save(runtime, HISTORY, _render(messages[: summary.covers]))
        where = f"They are in {path} for read_file or grep."
    except FileError as error:
        where = f"They could not be saved to a file: {error}"
    await runtime.step.save()
    state = run.state
    parts = [summary.text, f"The above stands in for the earlier messages. {where}"]
    if todos := state.values.get("todos"):
        parts.append(f"Your todo list: {json.dumps(todos, ensure_ascii=False)}")
    carried = Carried(
        state.root, state.configured, state.turn, {**state.values}, {**state.files}, state.begun
    )
    small = sum(map(len, state.files.values())) < _MAX_CARRIED_BYTES
    compacted = Compacted(
        messages=(aside("\n\n".join(parts)), *_without_skills(state.messages[summary.covers :])),
        usage=summary.usage,
        carried=carried if small else None,
    )
    run.announce("compaction", run.conversation.record(compacted))


def _without_skills(kept: Sequence[Message]) -> Iterator[Message]:
    """The messages without the skills that were read, unless the model has yet to see them."""
    turns = [each for each in kept if isinstance(each, AssistantMessage)]
    reads: set[str] = set()
    for message in kept:
        if isinstance(message, AssistantMessage):
            seen = message is not turns[-1]
            reads = {call.id for call in message.tool_calls if seen and is_skill_read(call)}
        elif isinstance(message, ToolMessage) and message.call_id in reads:
            message = with_text(message, _SKILL_GONE)
        yield message


def _render(messages: Sequence[Message]) -> str:
    lines = (line for each in messages for line in (f"## {each.role}", spelled_out(each)))
    return "\n".join(filter(None, lines))
