"""A run service in this process. Its runs have their own thread, to outlast a caller's loop."""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import NamedTuple, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary, WeakSet

from forkback.repo.repo import Branch, Repo, core_of
from forkback.repo.report import count
from forkback.runs import record
from forkback.runs.runner import Runner
from forkback.runs.service import RunService
from forkback.runs.shapes import refusing

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_runners = WeakKeyDictionary[Repo, WeakSet[Runner]]()
"""The runners of each open Repo, which must stop before it closes."""
_lock = threading.Lock()


class Local(NamedTuple):
    runner: Runner
    service: RunService

    async def call(
        self, operation: Callable[[RunService, *Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> T:
        """Run an operation of the service on its thread. A cancel leaves it to finish there."""

        async def work() -> T:
            with refusing():
                return await operation(self.service, *arguments)

        repo = self.runner.repo
        with _lock:
            if repo not in _runners:
                _runners[repo] = WeakSet()
                core_of(repo).closing.callback(_set_aside, repo)
            _runners[repo].add(self.runner)
            answer = asyncio.run_coroutine_threadsafe(work(), _loop())
        return await asyncio.shield(asyncio.wrap_future(answer))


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
