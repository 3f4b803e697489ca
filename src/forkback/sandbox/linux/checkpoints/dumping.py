"""Dumps a sandbox's frozen processes to a checkpoint, and restores them in another sandbox."""

import math
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from forkback.errors import ForkbackError
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.tasks import Task, wait_until
from forkback.sandbox.linux.checkpoints import databases, ipc, pkeys, watches
from forkback.sandbox.linux.checkpoints.criu import Criu
from forkback.sandbox.linux.checkpoints.databases import Records
from forkback.sandbox.linux.checkpoints.relock import Lock
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.images.cache import ImageCache
from forkback.sandbox.linux.init import Init
from forkback.snapshot.checkpoints import NoCheckpointError
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store

_SURROUNDINGS = "forkback.msgpack"
_PRIVATE_MEMORY = re.compile(rb"Rss(?:Anon|Shmem):\s+(\d+) kB")


class _Surroundings(Struct):
    """What a checkpoint needs that CRIU does not hold."""

    kernel: str
    shell: int
    frozen: list[int]
    last_pid: int
    pipes: dict[str, bytes | None]
    """The latest output on each, or None for one that carries input."""
    clocks: tuple[float, float]
    locks: dict[int, list[Lock]]
    keyed_memory: dict[int, list[pkeys.KeyedRange]] = {}
    databases: dict[int, Records] = {}
    watched_paths: list[bytes] = []


def choose_criu(context: Context, store: Store, snapshot: Snapshot) -> Criu:
    from_setup = f"{os.path.dirname(store.stores)}/criu/bin"
    criu = Criu(context.criu, f"{from_setup}:{context.variables.get('PATH', os.defpath)}")
    base = snapshot.base_image
    is_in_image = base and ImageCache(store).require(base).find("/etc/ld.so.preload")
    if is_in_image or store.trees.find(snapshot.system, b"etc/ld.so.preload"):
        raise NoCheckpointError(
            "the branch's /etc/ld.so.preload would run with CRIU's capabilities"
        )
    return criu


def check_dumpable(container: Container, tasks: dict[int, Task], budget: float) -> None:
    """Refuse at once what is sure to fail, so that the commit itself can say so."""
    table = container.table
    if budget == 0:
        raise NoCheckpointError("FORKBACK_IMAGE_BUDGET is 0")
    if any(task.parent == 1 for task in tasks.values()):
        raise NoCheckpointError("a command killed the shell that was their parent")
    sizes = (size for pid in tasks for size in _PRIVATE_MEMORY.findall(table.read(pid, "status")))
    if (memory := 1024 * sum(map(int, sizes))) > budget:
        raise NoCheckpointError(f"their {memory >> 20} MB of memory is over FORKBACK_IMAGE_BUDGET")


def dump(
    criu: Criu, container: Container, frozen: list[int], directory: str, left_out: Collection[int]
) -> None:
    # CRIU would dump a dead orphan, and then wait for ever to restore it.
    if not wait_until(lambda: not container.table.shell_has_dead_children(), 1.0):
        raise NoCheckpointError("a command stopped the shell that is their parent")
    table = container.table
    descriptors = {pid: table.descriptors(pid) for pid in table.tasks() if pid not in left_out}
    _prepare(container, descriptors)
    watches.locate(container, _descriptors_for(b"anon_inode:inotify", descriptors))
    output = container.pipes.drain()
    surroundings = _Surroundings(
        kernel=os.uname().release,
        shell=container.table.shell,
        frozen=[pid for pid in frozen if pid not in left_out],
        last_pid=container.table.last_pid(),
        pipes={
            name: None if name.endswith(".keys") else output.get(name, b"")
            for name in container.pipes.names()
            if "." in name
        },
        clocks=container.clocks(),
        locks={pid: locks for pid in descriptors if (locks := table.locks(pid))},
        keyed_memory={
            pid: ranges
            for pid in descriptors
            if pkeys.are_available() and (ranges := [*pkeys.keyed_ranges(table.read(pid, "smaps"))])
        },
        databases={
            pid: records
            for pid, numbers in descriptors.items()
            if (records := databases.find_records(table, pid, numbers))
        },
        watched_paths=list(map(os.fsencode, container.watched_paths)),
    )
    Path(directory, _SURROUNDINGS).write_bytes(msgspec.msgpack.encode(surroundings))
    with container.hiding(left_out):
        criu.dump(container, directory)


def restore(criu: Criu, container: Container, directory: str) -> list[int]:
    """The processes come back stopped. This gives the ones to thaw."""
    data = Path(directory, _SURROUNDINGS).read_bytes()
    surroundings = msgspec.msgpack.decode(data, type=_Surroundings)
    if surroundings.kernel != os.uname().release:
        raise NoCheckpointError(f"they were captured on another kernel, {surroundings.kernel}")
    table = container.table
    # After a reboot the clocks read less than they did, and timers would wait for them to catch up.
    now = time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)
    behind = [
        max(0, math.ceil(then - here)) for then, here in zip(surroundings.clocks, now, strict=True)
    ]
    if any(behind):
        container.advance_clocks(*behind)
    for name, output in surroundings.pipes.items():
        container.pipes.make(name, os.O_RDWR if output is None else os.O_RDONLY)
    if has_ipc := ipc.is_in_checkpoint(directory):
        container.ask(Init.expect_ipc_namespace)
    table.shell = criu.restore(container, directory, surroundings.shell, surroundings.last_pid + 1)
    if has_ipc:
        container.join_ipc_namespace()
    for name, output in surroundings.pipes.items():
        if output is not None:
            container.pipes.keep_reading(name, output)
    for pid, locks in surroundings.locks.items():
        _take_back_locks(container, pid, locks)
    for pid, ranges in surroundings.keyed_memory.items():
        _assign_keys(container, pid, ranges)
    for pid, records in surroundings.databases.items():
        databases.update_records(table, pid, records)
    container.watched_paths = list(map(os.fsdecode, surroundings.watched_paths))
    return surroundings.frozen


def _prepare(container: Container, descriptors: dict[int, dict[int, bytes]]) -> None:
    """Rid the stopped processes of what would make CRIU fail, with no change that they can tell."""
    table = container.table
    wait_until(lambda: all(map(table.is_at_rest, descriptors)), 1.0)  # A failed dump wakes them.
    # CRIU leaves a SIGSTOP pending. To skip it the next time, it discards the lowest pending
    # signal, which in a shell is often SIGCHLD.
    for pid in descriptors:
        if table.has_stop_pending(pid) and table.is_at_rest(pid):
            container.ask(Init.discard_pending_stop, pid)
    for pid, numbers in _descriptors_for(b"/dev/tty", descriptors).items():
        if table.is_at_rest(pid):
            container.ask(Init.reopen_terminal, pid, numbers)


def _descriptors_for(
    target: bytes, descriptors: dict[int, dict[int, bytes]]
) -> dict[int, list[int]]:
    """Of each process that has `target` open, the descriptors that lead to it."""
    return {
        pid: [number for number, link in links.items() if link == target]
        for pid, links in descriptors.items()
        if target in links.values()
    }


def _assign_keys(container: Container, pid: int, ranges: list[pkeys.KeyedRange]) -> None:
    with suppress(ForkbackError):
        is_stopped = wait_until(lambda: container.table.is_at_rest(pid), 5.0)
        if is_stopped and container.ask(Init.assign_keys, pid, ranges):
            return
    raise NoCheckpointError("their memory protection keys could not be restored")


def _take_back_locks(container: Container, pid: int, locks: list[Lock]) -> None:
    table = container.table
    if table.locks(pid) != locks and wait_until(lambda: table.is_at_rest(pid), 5.0):
        with suppress(ForkbackError):
            container.ask(Init.take_locks, pid, locks)
    if table.locks(pid) != locks:
        raise NoCheckpointError("their file locks could not be taken again")
