"""What a run tells whoever is watching it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Coroutine, Iterator
from contextlib import aclosing
from typing import Any, TypedDict

from forkback.errors import UsageError
from forkback.threads import cancel
from forkback.trace.commit import Commit
from forkback.trace.conversation import ModelSaid, Paused, StateChange, ToolOutcome, UserSaid

KINDS = ("messages", "tool_calls", "updates", "custom", "result")


class Chunk(TypedDict):
    type: str
    ns: tuple[str, ...]
    data: Any


class Stream:
    def __init__(self, kinds: str | Collection[str] | None, subgraphs: bool) -> None:
        self._kinds = {kinds} if isinstance(kinds, str) else set(kinds or KINDS)
        if unknown := self._kinds.difference(KINDS):
            raise UsageError(f"Unknown stream_mode {unknown.pop()!r}. Use: {', '.join(KINDS)}.")
        self._subgraphs = subgraphs
        self._queue: asyncio.Queue[Chunk | None] = asyncio.Queue()

    def wants(self, kind: str) -> bool:
        return kind in self._kinds

    def put(self, kind: str, namespace: tuple[str, ...], data: object) -> None:
        if kind in self._kinds and (self._subgraphs or not namespace):
            self._queue.put_nowait({"type": kind, "ns": namespace, "data": data})

    async def read(self) -> None:
        """Wait until every chunk so far has been dealt with."""
        await asyncio.sleep(0)
        await self._queue.join()

    async def chunks(
        self, work: Callable[[], Coroutine[Any, Any, object]]
    ) -> AsyncGenerator[Chunk, None]:
        """The chunks of a run, then its result. Closing this cancels the run."""
        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while chunk := await self._queue.get():
                yield chunk
                self._queue.task_done()
            result = task.result()
            if "result" in self._kinds:
                yield {"type": "result", "ns": (), "data": result}
        finally:
            await cancel([task])


async def follow(
    chunks: AsyncGenerator[Chunk, None], show: Callable[[Chunk], Awaitable[None] | None]
) -> Any:
    """Pass each chunk of a run to `show`, and give the run's result."""
    async with aclosing(chunks):
        async for chunk in chunks:
            if chunk["type"] != "result" and (showing := show(chunk)):
                await showing
    return chunk["data"]


def chunks_of(agent: str, source: str, commit: Commit) -> Iterator[tuple[str, Any]]:
    """The type and the data of each chunk that tells of a commit."""
    event = commit.event
    update: dict[str, Any] = dict(event.updates) if isinstance(event, StateChange) else {}
    update |= {"agent": agent, "commit": commit, "messages": []}
    if isinstance(event, ModelSaid | ToolOutcome | UserSaid):
        update["messages"] = [event.message]
    if isinstance(event, Paused):
        update["interrupts"] = list(event.interrupts)
    yield "updates", {source: update}
    if isinstance(event, ModelSaid):
        for call in event.message.tool_calls:
            about = {"id": call.id, "name": call.name, "args": call.args}
            yield "tool_calls", {"agent": agent, **about}
