"""The API in this process. Its runs have a thread of their own, to outlast any caller's loop."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import httpx2
from starlette.types import Message, Receive, Scope, Send

from forkback.repo.repo import Branch, Repo, core_of
from forkback.repo.report import count
from forkback.runs import api, record
from forkback.runs.desk import Desk
from forkback.runs.runner import Runner

_runners = WeakKeyDictionary[Repo, WeakSet[Runner]]()
"""Of each open Repo that has had runs here."""
_lock = threading.Lock()


class Local(NamedTuple):
    desk: Desk

    def connect(self) -> httpx2.AsyncClient:
        transport = httpx2.ASGITransport(self._answer)
        return httpx2.AsyncClient(transport=transport, base_url="http://local", trust_env=False)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request to the other thread, and the response back, each as a whole."""
        received, sent = [await receive()], list[Message]()
        while received[-1].get("more_body"):
            received.append(await receive())

        async def replay() -> Message:
            return received.pop(0)

        async def keep(message: Message) -> None:
            sent.append(message)

        answered = _submit(api.answer(self.desk, scope, replay, keep), self.desk._runner)
        await asyncio.shield(asyncio.wrap_future(answered))
        for message in sent:
            await send(message)


def cancel(workspace: str, name: str) -> None:
    """End a run, from any process."""
    with _lock:
        known = [repo for repo in _runners if repo.workspace == workspace]
    for repo in known:
        if core_of(repo).exists(name):
            return record.cancel(Branch(repo, name))
    if workspace:
        with Repo.open(workspace) as repo:
            record.cancel(Branch(repo, name))
    return None


def _submit(work: Coroutine[Any, Any, None], runner: Runner) -> Future[None]:
    repo = runner.repo
    with _lock:
        if repo not in _runners:
            _runners[repo] = WeakSet()
            core_of(repo).closing.callback(_set_aside, repo)
        _runners[repo].add(runner)
        return asyncio.run_coroutine_threadsafe(work, _loop())


def _set_aside(repo: Repo) -> None:
    with _lock:
        runners = list(_runners.pop(repo, ()))
    unfinished = sum(len(runner.tasks) for runner in runners)
    for closed in [asyncio.run_coroutine_threadsafe(each.close(), _loop()) for each in runners]:
        closed.result()
    if unfinished:
        tasks = count(unfinished, "background task")
        logging.getLogger("forkback").warning("%s will go on when the conversation does.", tasks)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="forkback-runs", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_loop.cache_clear)
os.register_at_fork(after_in_child=_runners.clear)
