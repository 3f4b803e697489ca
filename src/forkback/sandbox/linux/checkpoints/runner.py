"""Starts CRIU with init's capabilities, and waits for it. This runs in init."""

import fcntl
import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from forkback.sandbox.linux import kernel, link
from forkback.sandbox.linux.checkpoints import ipc, pkeys, tracee
from forkback.sandbox.linux.checkpoints.broker import Broker
from forkback.sandbox.linux.children import Program, execute, until_exec
from forkback.snapshot import owners

_CRIU_SECONDS = 300


def dump(criu: Program, descriptors: Sequence[int]) -> int:
    """Run `criu dump`, and return its status."""
    with ExitStack() as cleanup:
        broker = Broker(cleanup)
        parent, child = link.pair()
        with parent:
            with child:
                if not (pid := os.fork()):
                    with until_exec():
                        if ipc.has_objects():
                            kernel.unshare(kernel.NEW_IPC)
                        filters = [broker.install_filter()] if broker.is_needed else []
                        link.send(child, link.Descriptors(filters))
                        _become(criu, descriptors)
            listeners: list[int] = []
            with suppress(EOFError):  # The child failed, as its status will show.
                [listeners] = link.receive(parent)
        for listener in listeners:
            cleanup.callback(os.close, listener)
        return wait(pid, dict.fromkeys(listeners, broker.answer))


def start_restore(criu: Program, descriptors: Sequence[int]) -> int:
    """Start `criu restore`, and return its process id."""
    if not (pid := os.fork()):
        with until_exec():
            if tracee.IS_SUPPORTED:
                tracee.stop_after_exec()
            _become(criu, descriptors)
    if tracee.IS_SUPPORTED:
        pkeys.allocate_all(pid)
    return pid


def wait(pid: int, handlers: dict[int, Callable[[int], None]]) -> int:
    """Return CRIU's status. Until it ends, call each handler when its descriptor is readable.

    CRIU can hang, so it has a deadline. Killing it costs the processes' memory, not the branch.
    """
    deadline = time.monotonic() + _CRIU_SECONDS
    with open(kernel.open_process(pid), "rb", buffering=0) as process:
        poller = select.poll()
        for descriptor in (process.fileno(), *handlers):
            poller.register(descriptor, select.POLLIN)
        while events := dict(poller.poll(1000 * max(0, deadline - time.monotonic()))):
            if process.fileno() in events:
                break
            for descriptor, event in events.items():
                if event & select.POLLIN:
                    handlers[descriptor](descriptor)
                else:
                    poller.unregister(descriptor)
        else:
            os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become(criu: Program, descriptors: Sequence[int]) -> NoReturn:
    """Execute CRIU, with the descriptors as numbers 3, 4 and so on."""
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 64) for descriptor in descriptors]
    for number, descriptor in enumerate(moved, 3):
        os.dup2(descriptor, number)
    if not kernel.IS_ROOT:
        # With SETUID, CRIU tries to become root, which works only in an image with real users.
        has_users = owners.are_real() and os.geteuid() == 0
        kernel.pass_on(set(kernel.ALL_CAPABILITIES) - (set() if has_users else {kernel.SET_USER}))
    execute(criu)
