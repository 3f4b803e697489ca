"""Running blocking code from the event loop."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")
OnCancel = Callable[[], object]
_IDLE_KEPT = 8
_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def _start(function: Callable[[], T]) -> futures.Future[T]:
    """Use a free daemon thread. An executor would cap parallel calls, and hold up Ctrl-C."""
    future: futures.Future[T] = futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # An asyncio future refuses it, and would never finish.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), daemon=True).start()
    jobs.put(partial(contextvars.copy_context().run, work))
    return future


def _serve(jobs: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()
        if len(_idle) >= _IDLE_KEPT:
            return
        _idle.append(jobs)


async def in_thread(function: Callable[[], T], on_cancel: OnCancel | None = None) -> T:
    """Run blocking code. A cancel abandons it, or with `on_cancel` calls that until it returns."""
    future = _start(function)

    def insist(stop: OnCancel) -> None:
        while not future.done():  # A stop may come too early, before there is anything to end.
            stop()
            futures.wait([future], timeout=0.05)

    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if on_cancel:
            stopping = asyncio.wrap_future(_start(partial(insist, on_cancel)))
            await wait_out([stopping])
            stopping.result()
        raise


async def to_the_end(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run blocking code that is harmful to leave half done, such as a fork. A cancel waits."""
    return await in_thread(partial(function, *args, **kwargs), lambda: None)


async def wait_out(pending: Sequence[asyncio.Future[Any]]) -> None:
    """Wait for clean-up to end. Another cancel cannot cut that short, and is raised afterwards."""
    cancelled = None
    while not all(each.done() for each in pending):
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
