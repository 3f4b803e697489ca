"""Crossing between blocking code and the event loop, in both directions."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from concurrent import futures
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

T = TypeVar("T")
P = ParamSpec("P")
Arguments = TypeVarTuple("Arguments")
OnCancel = Callable[[], object]
Drive = Callable[[Coroutine[Any, Any, Any]], Any]
_TICK = 0.1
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


async def in_thread(
    function: Callable[[*Arguments], T], *args: *Arguments, on_cancel: OnCancel | None = None
) -> T:
    """Run blocking code. A cancel abandons it, or with `on_cancel` calls that until it returns."""
    future = _start(lambda: function(*args))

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
    return await in_thread(partial(function, *args, **kwargs), on_cancel=lambda: None)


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


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or (
        not inspect.isroutine(function) and inspect.iscoroutinefunction(type(function).__call__)
    )


async def call(function: Callable[..., Any], *args: Any, on_cancel: OnCancel | None = None) -> Any:
    """Call a user's function, whether it is blocking or async."""
    if is_async(function):
        return await function(*args)
    result = await in_thread(function, *args, on_cancel=on_cancel)
    return await result if inspect.isawaitable(result) else result


async def call_with_handler(
    function: Callable[..., Any],
    request: object,
    handler: Callable[[Any], Coroutine[Any, Any, Any]],
) -> Any:
    """Call `function(request, handler)`. A blocking function gets a blocking handler."""
    if is_async(function):
        result = await function(request, handler)
        return await result if inspect.iscoroutine(result) else result  # `return handler(request)`
    loop = asyncio.get_running_loop()
    tasks: list[asyncio.Task[Any]] = []
    over = False

    async def tracked(inner: object) -> Any:
        if over:
            raise asyncio.CancelledError
        tasks.append(asyncio.create_task(handler(inner)))
        return await tasks[-1]

    def blocking(inner: object) -> Any:
        try:
            return asyncio.run_coroutine_threadsafe(tracked(inner), loop).result()
        except futures.CancelledError:
            raise asyncio.CancelledError from None  # A wrapper's retry must not catch this.

    try:
        return await in_thread(function, request, blocking)
    finally:
        over = True
        await cancel(tasks)


async def cancel(tasks: list[asyncio.Task[Any]]) -> None:
    """Cancel those that still run, and wait until they have cleaned up."""
    await wait_out([task for task in tasks if task.cancel()])
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Reading a failure keeps asyncio from logging it.


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """As `asyncio.gather`, but whatever ends it early waits until every job has cleaned up."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return [await asyncio.shield(task) for task in tasks]
    finally:
        await cancel(tasks)


@asynccontextmanager
async def alongside(job: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run a job as a task, which is cancelled when the block ends."""
    task = asyncio.create_task(job)
    try:
        yield task
    finally:
        await cancel([task])


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The blocking form of an async function. Ctrl-C cancels it, and waits for it to clean up."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with _private_loop() as drive:
            value: T = drive(function(*args, **kwargs))
        return value

    return run


def blocking_generator(
    function: Callable[P, AsyncGenerator[T, None]],
) -> Callable[P, Generator[T, None, None]]:
    """The same for a function that gives an async generator. The loop runs only during `next`."""

    async def as_coroutine(awaitable: Awaitable[object]) -> object:
        return await awaitable

    def pull(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        with _private_loop() as drive:
            try:
                while (item := drive(as_coroutine(anext(items, None)))) is not None:
                    yield item
            finally:
                drive(as_coroutine(items.aclose()))

    return wraps(function)(lambda *args, **kwargs: pull(function(*args, **kwargs)))


def _tick(loop: asyncio.AbstractEventLoop) -> None:
    """Wake the loop often: a signal that lands just as it goes to sleep waits until then."""
    loop.call_later(_TICK, _tick, loop)


@contextmanager
def _private_loop() -> Iterator[Drive]:
    """A function that runs coroutines to their end, all on one new loop. Ctrl-C cancels them."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    if running_loop() is None:
        with runner:
            _tick(runner.get_loop())
            yield runner.run
        return
    # This thread already runs a loop, as in a notebook.
    loop, context = runner.get_loop(), contextvars.copy_context()
    with futures.ThreadPoolExecutor(1) as thread:

        def drive(coroutine: Coroutine[Any, Any, Any]) -> Any:
            task = loop.create_task(coroutine, context=context)
            try:
                return thread.submit(loop.run_until_complete, task).result()
            except KeyboardInterrupt:
                loop.call_soon_threadsafe(task.cancel)
                raise

        try:
            yield drive
        finally:
            thread.submit(runner.close).result()
