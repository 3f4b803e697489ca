"""Carries out a request on a sandbox, and sends its result or its failure to the caller."""

import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from forkback.errors import ForkbackError
from forkback.sandbox.child import readable
from forkback.sandbox.daemon import messages
from forkback.sandbox.daemon.managed import ManagedJob, ManagedSandbox
from forkback.sandbox.daemon.messages import Failure, Reply, Request, Signal
from forkback.sandbox.daemon.trouble import explain_kernel_error
from forkback.sandbox.daemon.wire import Wire
from forkback.sandbox.process import Exit


class _CallerGoneError(Exception):
    pass


def perform(sandbox: ManagedSandbox[Any], request: Request[Any]) -> object:
    match request:
        case messages.Spawn(_, at, context, job):
            return sandbox.spawn(at, context, job)
        case messages.Capture(_, at):
            return sandbox.capture(at)
        case messages.Peek(_, at):
            return sandbox.peek(at)
        case messages.Update(_, at, context, target):
            return sandbox.update(at, context, target)
        case messages.Wake(_, at, context, strict):
            return sandbox.wake(at, context, strict)
        case messages.Connect(_, at, context, port):
            return sandbox.connect(at, context, port)
        case messages.ListProcesses(_, at, context):
            return sandbox.processes(at, context)
        case messages.ListFilesInUse(_, at, context):
            return sandbox.files_in_use(at, context)
        case messages.ReadProcess(_, at, context, pid):
            with sandbox.console(at, context, pid) as console:
                return console.read()
        case messages.WriteProcess(_, at, context, pid, text):
            with sandbox.console(at, context, pid) as console:
                return console.write(text)
        case messages.StopProcess(_, at, context, pid):
            with sandbox.console(at, context, pid) as console:
                console.stop()
        case messages.IsUp():
            return sandbox.is_up()
        case messages.HasJobs():
            return sandbox.has_jobs()
        case messages.ListPorts():
            return sandbox.ports()
        case messages.EndJobs():
            sandbox.end_jobs()
        case messages.Park():
            return sandbox.park()
        case messages.Drop():
            return sandbox.drop()
    return None


def answer(wire: Wire, work: Callable[[], object]) -> None:
    """Send a request's result or its failure. A job is relayed until it exits."""
    try:
        result = work()
        if isinstance(result, ManagedJob):
            with closing(result):
                result = _relay(result, wire)
    except _CallerGoneError:
        raise EOFError from None
    except Exception as error:
        result = failure(error)
    if isinstance(result, socket.socket):
        with result:
            wire.send(Reply(None))
            wire.send_descriptor(result.fileno())
    else:
        wire.send(result if isinstance(result, Exit | Failure) else Reply(result))


def _relay(job: ManagedJob, wire: Wire) -> Exit:
    """Pass a job's output to its caller, and the caller's signals to the job, until it exits."""
    keys, caller = job.child.input, wire.socket.fileno()
    with _talking():
        wire.send(Reply(keys.descriptor is not None))
        if keys.descriptor is not None:
            wire.send_descriptor(keys.descriptor)
            keys.close()  # The job must see the end of its input when the caller closes that.
    while not isinstance(event := job.read(wake=caller), Exit):
        if event:
            with _talking():
                wire.send(event)
        elif readable([caller], 0):
            with _talking():
                number = wire.receive(Signal).number
            if number is None:
                job.kill()
            else:
                job.signal(number)
    return event


@contextmanager
def _talking() -> Iterator[None]:
    """Tell a caller who has hung up from a failure of the sandbox."""
    try:
        yield
    except (EOFError, OSError):
        raise _CallerGoneError from None


def failure(error: Exception) -> Failure:
    if not isinstance(error, ForkbackError):
        with suppress(OSError):  # The log is on the store's disk, which may be what is full.
            traceback.print_exception(error)
        unknown = f"The sandbox failed: {error!r}. The store's daemon.log has the details."
        error = explain_kernel_error(error) if isinstance(error, OSError) else Exception(unknown)
    return Failure(type(error).__name__, str(error))
