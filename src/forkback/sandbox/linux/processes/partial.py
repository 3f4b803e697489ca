"""Leaves the processes that CRIU cannot dump out of a checkpoint, so the rest keep their memory."""

import re
import socket
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from forkback.sandbox.daemon.restart import names_of
from forkback.sandbox.daemon.sighting import Sighting
from forkback.sandbox.daemon.tasks import Task
from forkback.sandbox.environment import without_withheld
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.processes.table import ProcessTable
from forkback.snapshot.checkpoints import NoCheckpointError
from forkback.snapshot.snapshot import ProcessRecord

_FILE = "left-out.msgpack"
_BLAME = re.compile(rb"Error .*\(pid: (\d+)\)|(\d+): Error ")
_TRACER = re.compile(rb"TracerPid:\s+([1-9]\d*)")
_TERMINAL = re.compile(rb"/dev/pts/\d+")
_TERMINAL_NUMBER = re.compile(rb"tty-index:\s+(\d+)")
_SHARED_MEMORY = re.compile(rb"^\S+ \S{3}s \S+ (\S+ \d+) +/(?:dev/zero|memfd:|SYSV)", re.MULTILINE)
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_ALL, _SHOW_PEER, _PEER = 4, 20, 0x301, 4, 2


class LeftOut(msgspec.Struct):
    """The processes that a checkpoint lacks. A fork restarts them."""

    pids: set[int] = set()
    reasons: list[str] = []

    @property
    def reason(self) -> str:
        return "; ".join(self.reasons)

    def add(
        self,
        container: Container,
        processes: Sequence[ProcessRecord],
        culprit: ProcessRecord,
        why: str,
    ) -> None:
        """Leave out a process and all that are tied to it. It is an error if none remains."""
        if culprit.pid not in self.pids:
            self.reasons.append(f"{names_of([culprit], processes)} {why}")
            self.pids |= tied_to(culprit.pid, container, processes)
        if len(self.pids) == len(processes):
            raise NoCheckpointError(self.reason)

    def save(self, directory: str) -> None:
        if self.pids:
            Path(directory, _FILE).write_bytes(msgspec.msgpack.encode(self))

    @classmethod
    def load(cls, directory: str) -> "LeftOut":
        path = Path(directory, _FILE)
        return msgspec.msgpack.decode(path.read_bytes(), type=cls) if path.exists() else cls()


def obstacle(table: ProcessTable, pid: int, seen: Sighting) -> str:
    """Why a process is sure not to come back from a dump, in words that follow its name."""
    if b"anon_inode:[io_uring]" in table.open_files(pid):
        return "uses io_uring, which CRIU cannot capture"
    if not IS_ROOT and b" /[aio] (deleted)" in table.read(pid, "maps"):
        return "uses Linux's native AIO, which CRIU cannot capture without root"
    if _TRACER.search(table.read(pid, "status")):
        return "is being traced, so CRIU cannot capture it"
    environment = seen.environment or b""
    if without_withheld(environment) != environment:
        return "holds the agent's key, which must not be stored"
    return ""


def tied_to_the_user(table: ProcessTable, tasks: dict[int, Task]) -> set[int]:
    """The background processes that are an open shell's jobs, or that hold a job's terminal.

    CRIU needs a process's parent in the dump, and the other end of its terminal too.
    """
    background = table.background(tasks)
    files = {pid: table.descriptors(pid) for pid in background}
    inner = {
        b"/dev/pts/" + terminal
        for pid, descriptors in files.items()
        for number, target in descriptors.items()
        if target.endswith(b"ptmx")
        for terminal in _TERMINAL_NUMBER.findall(table.read(pid, f"fdinfo/{number}"))
    }
    return {
        pid
        for pid, task in background.items()
        if (task.parent in tasks and task.parent not in background)
        or set(filter(_TERMINAL.fullmatch, files[pid].values())) - inner
    }


def blamed_by_criu(
    container: Container, processes: Sequence[ProcessRecord]
) -> ProcessRecord | None:
    """The process that the log of a failed dump or restore names, if it names one."""
    log = Path(container.directory, "log")
    named = _BLAME.findall(log.read_bytes()) if log.exists() else []
    by_pid = {b"%d" % process.pid: process for process in processes}
    return next((by_pid[pid] for pid in map(b"".join, named) if pid in by_pid), None)


def tied_to(pid: int, container: Container, processes: Sequence[ProcessRecord]) -> set[int]:
    """A process and all that share something with it which a restart would not give back."""
    peers = _unix_peers(container)
    shares = {process.pid: set(_shares(container.table, process, peers)) for process in processes}
    tied = [pid]
    for member in tied:
        tied += [other for other in shares if other not in tied and shares[other] & shares[member]]
    return set(tied)


def _shares(
    table: ProcessTable, process: ProcessRecord, peers: dict[bytes, bytes]
) -> Iterator[object]:
    """Its relatives, tracer, pipes, Unix connections, terminals and shared memory.

    A TCP connection is no tie: it is reset, and programs are written to expect that.
    """
    pid = process.pid
    yield from filter(None, (pid, process.parent, process.forked_from))
    yield from map(int, _TRACER.findall(table.read(pid, "status")))
    yield from _SHARED_MEMORY.findall(table.read(pid, "maps"))
    for number in table.names(pid, "fd"):
        target = table.link(pid, f"fd/{number}")
        if target.startswith((b"pipe:", b"socket:", b"/dev/pts/")) and b"ptmx" not in target:
            yield from (target, peers.get(target, target))
        for terminal in _TERMINAL_NUMBER.findall(table.read(pid, f"fdinfo/{number}")):
            yield b"/dev/pts/" + terminal


def _unix_peers(container: Container) -> dict[bytes, bytes]:
    """The other end of each connected Unix socket, which only the kernel's sock_diag tells."""
    request = struct.pack("BBxxiII8x", socket.AF_UNIX, 0, -1, 0, _SHOW_PEER)
    header = struct.pack("IHH8x", 16 + len(request), _BY_FAMILY, _DUMP_ALL)
    peers: dict[bytes, bytes] = {}
    with container.open_socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(header + request)
        replies = b""
        while True:
            replies = replies or netlink.recv(1 << 16)
            size, kind = struct.unpack_from("IH", replies)
            if kind != _BY_FAMILY:
                return peers
            inode, attribute, peer = struct.unpack_from("20xI10xHI", replies)
            if attribute == _PEER and peer:
                peers[b"socket:[%d]" % inode] = b"socket:[%d]" % peer
            replies = replies[size:]
