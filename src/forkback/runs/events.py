"""A run as server-sent events. They are read from its branch, and each id is that of a commit."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

import msgspec

from forkback.agent.folds import line_of
from forkback.agent.stream import Chunk
from forkback.notices import as_text, shortened
from forkback.repo.repo import Branch, core_of
from forkback.repo.steps import remarks
from forkback.runs.record import mark_in, status_of
from forkback.threads import in_thread
from forkback.trace.commit import Commit
from forkback.trace.conversation import ModelSaid, Paused, ToolOutcome, UserSaid

_BACKLOG = 1000
_QUIET = 5.0
"""The seconds between keep-alives. Each one also checks for what another process has written."""


class _Follower:
    def __init__(self) -> None:
        self.news: deque[Commit | bytes] = deque(maxlen=_BACKLOG)
        """A slow reader loses the oldest. The commits among them are still on the branch."""
        self.woken = asyncio.Event()


class Followers:
    """The clients that are reading the events of each run. A slow one never holds a run up."""

    def __init__(self) -> None:
        self._of: defaultdict[str, set[_Follower]] = defaultdict(set)
        self._dismissed = False

    def tell(self, name: str, chunk: Chunk) -> None:
        if name in self._of and (news := _news(chunk)):
            for follower in self._of[name]:
                follower.news.append(news)
                follower.woken.set()

    def wake(self, name: str) -> None:
        for follower in self._of.get(name, ()):
            follower.woken.set()

    def dismiss(self) -> None:
        self._dismissed = True
        for name in self._of:
            self.wake(name)

    async def follow(self, branch: Branch, after: Commit | None) -> AsyncIterator[bytes]:
        """Give every event after a commit, until the run is no longer running."""
        history = core_of(branch).history
        sent = history.position(after.id) if after else 0

        def up_to(head: Commit) -> list[Commit]:
            nonlocal sent
            line = line_of(branch.repo, head)
            unsent = [*takewhile(lambda commit: history.position(commit.id) > sent, line)]
            sent = max(sent, history.position(head.id))
            return unsent[::-1]

        with self._following(branch.name) as follower:
            is_over = status_of(branch) != "running"
            due: list[Commit | bytes] = [*await in_thread(up_to, branch.head)]
            while True:
                for each in due:
                    if frame := each if isinstance(each, bytes) else _recorded(branch, each):
                        yield frame
                if is_over or self._dismissed:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(_QUIET):
                        await follower.woken.wait()
                due = [] if follower.woken.is_set() else [b": still here\n\n"]
                follower.woken.clear()
                # With no news, the run may be in another process, so its status is read anew.
                is_over = _just_stopped(branch) if follower.news else status_of(branch) != "running"
                news = [*follower.news]
                if is_over or not news:
                    news.append(branch.head)
                follower.news.clear()
                for each in news:
                    due += [each] if isinstance(each, bytes) else up_to(each)

    @contextmanager
    def _following(self, name: str) -> Iterator[_Follower]:
        self._of[name].add(follower := _Follower())
        try:
            yield follower
        finally:
            self._of[name].remove(follower)
            if not self._of[name]:
                del self._of[name]


def _just_stopped(branch: Branch) -> bool:
    mark = mark_in(branch.head)
    return mark is not None and mark.status != "running"


def _news(chunk: Chunk) -> Commit | bytes | None:
    match chunk["type"]:
        case "updates":
            (update,) = chunk["data"].values()
            commit: Commit = update["commit"]
            return commit
        case "messages":
            return _frame("text", {"text": chunk["data"][0].text})
        case "custom":
            try:
                return _frame("custom", {"value": chunk["data"]})
            except (TypeError, ValueError, OverflowError, RecursionError):
                return _frame("custom", {"value": ascii(chunk["data"])})
    return None


def _recorded(branch: Branch, commit: Commit) -> bytes | None:
    event = commit.event
    if mark := mark_in(commit):
        status = {"status": mark.status, "error": mark.error}
        return _frame("status", status, commit) if mark.branch == branch.name else None
    if not event.is_step:
        return None
    data: dict[str, Any] = {"summary": shortened(event.summary(), 200), "time": commit.time}
    if isinstance(event, UserSaid | ModelSaid | ToolOutcome):
        data["text"] = event.message.text
    match event:
        case ModelSaid(message=message):
            calls = [{"id": c.id, "name": c.name, "args": c.args} for c in message.tool_calls]
            data |= {"tool_calls": calls, "usage": msgspec.structs.asdict(event.usage)}
        case ToolOutcome(message=result):
            data |= {"call_id": result.call_id, "name": result.name, "is_error": result.is_error}
        case Paused():
            data["interrupts"] = event.interrupts
    return _frame(event.type, data | {"notices": remarks(commit)}, commit)


def _frame(kind: str, data: object, commit: Commit | None = None) -> bytes:
    """The data is JSON, which has no raw line feed, so no text can pass for another event."""
    head = f"id: {commit.id}\n" if commit else ""
    body = msgspec.json.encode(data, enc_hook=as_text)
    return f"{head}event: {kind}\ndata: ".encode() + body + b"\n\n"
