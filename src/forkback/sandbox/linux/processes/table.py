"""Sees, signals and freezes a sandbox's processes, through its own /proc."""

import os
import re
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from forkback.sandbox.daemon.sighting import Sighting, sight
from forkback.sandbox.daemon.tasks import BaseTable, Task, descendants, wait_until
from forkback.sandbox.daemon.writers import Writers
from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.checkpoints.relock import Lock

_LOCK = re.compile(rb"lock:.*POSIX +\w+ +(READ|WRITE) \S+ \S+ (\d+) (\w+)")
_LISTENING = re.compile(rb"\d+: \w+:(\w+) \S+ 0A(?: +\S+){5} +(\d+)")
"""The port and the inode in a row of /proc/net/tcp whose state is LISTEN."""
_CPUS = re.compile(rb"Cpus_allowed:.*")
_PENDING_SIGNALS = re.compile(rb"(?:Sig|Shd)Pnd:\s+(\w+)")
_FORKED_WITHOUT_EXEC = 0x40
_READ_SIZE = 1 << 14
_AT_REST = frozenset("TtZX")


class ProcessTable(BaseTable):
    """It uses the ids that commands see, and leaves out init and the shells that have no job."""

    def __init__(self, proc: int) -> None:
        super().__init__()
        self._proc = proc
        self._frozen: Collection[int] = ()
        self.shell = 0
        self.is_standing_by = False
        """Whether the only process is a shell that was started early and waits for its job."""
        self.early_shell = 0
        """The id of such a shell that waits beside other processes."""

    def tasks(self) -> dict[int, Task]:
        if self.is_standing_by:
            return {}
        pids = self._ids() - {1, self.shell, self.early_shell}
        found = {pid: task for pid in sorted(pids) if (task := self._task(pid))}
        tops = [pid for pid, task in found.items() if task.parent not in found]
        return {pid: found[pid] for pid in descendants(found, tops)}

    def read(self, pid: int, name: str) -> bytes:
        """Read one of a process's files in /proc. It is empty if the process has ended."""
        try:
            descriptor = os.open(f"{pid}/{name}", os.O_RDONLY, dir_fd=self._proc)
            try:  # A file object would make twice as many system calls.
                return b"".join(iter(partial(os.read, descriptor, _READ_SIZE), b""))
            finally:
                os.close(descriptor)
        except OSError:
            return b""

    def link(self, pid: int, name: str) -> bytes:
        try:
            return os.readlink(os.fsencode(f"{pid}/{name}"), dir_fd=self._proc)
        except OSError:
            return b""

    def names(self, pid: int, directory: str) -> list[str]:
        try:
            return os.listdir(self.path(pid, directory))
        except OSError:
            return []

    def path(self, pid: int, name: str) -> str:
        return f"/proc/self/fd/{self._proc}/{pid}/{name}"

    def heritage(self, pid: int) -> tuple[object, ...]:
        """A process's limits, priorities and CPUs. A command can change them for all later ones."""
        fields = self.read(pid, "stat").rpartition(b")")[2].split()
        nice_and_policy = (fields[16:17], fields[38:39])
        cpus = _CPUS.findall(self.read(pid, "status"))
        return nice_and_policy, cpus, self.read(pid, "limits"), self.read(pid, "oom_score_adj")

    def sight(self, pid: int) -> Sighting:
        return sight(self.path(pid, ""))

    def open_files(self, pid: int) -> set[bytes]:
        return set(self.descriptors(pid).values())

    def descriptors(self, pid: int) -> dict[int, bytes]:
        return {int(name): self.link(pid, f"fd/{name}") for name in self.names(pid, "fd")}

    def ports(self) -> set[int]:
        # The proxy listens in the same network, so only the sockets that commands hold count.
        held = {file for pid in self.tasks() for file in self.open_files(pid)}
        tables = self.read(1, "net/tcp") + self.read(1, "net/tcp6")
        listening = _LISTENING.findall(tables)
        return {int(port, 16) for port, inode in listening if b"socket:[%s]" % inode in held}

    def writers(self, pids: Iterable[int]) -> Writers:
        return Writers(pids, f"/proc/self/fd/{self._proc}")

    def activity(self, pids: Iterable[int]) -> list[bytes] | None:
        counters = []
        for pid in pids:
            for thread in self.names(pid, "task"):
                status = self.read(pid, f"task/{thread}/status")
                if b"State:\tR" in status or b"State:\tD" in status:
                    return None
                counters.append(thread.encode() + status[status.find(b"voluntary_ctxt") :])
        return counters

    def holdings(self, pids: Iterable[int]) -> list[object]:
        """A value that differs once a file that one of them holds is moved, resized or deleted."""
        held: list[object] = []
        for pid in pids:
            held += self.read(pid, "maps"), self.link(pid, "cwd")
            for name in self.names(pid, "fd"):
                with suppress(OSError):
                    status = os.stat(self.path(pid, f"fd/{name}"))
                    held.append((self.link(pid, f"fd/{name}"), status.st_mode, status.st_size))
        return held

    def locks(self, pid: int) -> list[Lock]:
        """The POSIX locks that a process holds."""
        return [
            (
                int(name),
                kind == b"WRITE",
                int(start),
                0 if end == b"EOF" else int(end) - int(start) + 1,
            )
            for name in sorted(self.names(pid, "fd"))
            for kind, start, end in sorted(_LOCK.findall(self.read(pid, f"fdinfo/{name}")))
        ]

    def shell_has_dead_children(self) -> bool:
        stats = (self.read(pid, "stat").rpartition(b")")[2].split() for pid in self._ids())
        return any(stat[:2] == [b"Z", b"%d" % self.shell] and int(stat[17]) <= 1 for stat in stats)

    def last_pid(self) -> int:
        ids = self._ids()
        return max(*ids, 1, *(int(thread) for pid in ids for thread in self.names(pid, "task")))

    def send(self, pids: Iterable[int], number: int) -> None:
        for pid in pids:
            with suppress(FileNotFoundError, ProcessLookupError):
                handle = os.open(str(pid), os.O_RDONLY, dir_fd=self._proc)
                try:
                    kernel.send_signal(handle, number)
                finally:
                    os.close(handle)

    def freeze(self, earlier: Iterable[int] = ()) -> list[int]:
        """Stop every process, and give the ones to `thaw`, with those of an `earlier` freeze.

        Parents stop first and go on last, so that no shell sees its job stopped.
        """
        stopped = dict.fromkeys(earlier)
        self._frozen = stopped
        resting: set[int] = set()

        def rests(task: Task) -> bool:
            """It may have hundreds of threads, so they are read only once it has stopped."""
            if task.pid in resting and task.state == "T":
                return True
            return task.state in _AT_REST and self.is_at_rest(task.pid)

        def stop(pids: Iterable[int]) -> None:
            ours = [pid for pid in pids if not self._was_told_to_stop(pid)]
            self.send(ours, signal.SIGSTOP)
            stopped.update(dict.fromkeys(ours))

        def all_at_rest() -> bool:
            tasks = self.tasks()
            moving = [pid for pid, task in tasks.items() if not rests(task)]
            resting.clear()
            resting.update(tasks.keys() - moving)
            stop(pid for pid in moving if tasks[pid].parent not in moving)
            return not moving

        # If a parent is stuck in the kernel, its children are stopped without waiting for it.
        if not wait_until(all_at_rest, 1.0):
            stop(pid for pid, task in self.tasks().items() if task.state not in _AT_REST)
        return list(stopped)

    def thaw(self, frozen: list[int]) -> None:
        # When CRIU lets go of a process that a command had stopped, it takes a moment to stop
        # again. If the next freeze met it in that moment, the thaw after that would resume it.
        others = self.tasks().keys() - set(frozen)
        wait_until(lambda: all(map(self.is_at_rest, others)), 1.0)
        self.send(reversed(frozen), signal.SIGCONT)
        self._frozen = ()

    def is_suspended(self, task: Task) -> bool:
        return task.state == "T" and task.pid not in self._frozen

    def terminal_group(self, pid: int) -> int:
        """The process group that is in the foreground of a process's terminal."""
        fields = self.read(pid, "stat").rpartition(b")")[2].split()
        return int(fields[5]) if fields else 0

    def is_at_rest(self, pid: int) -> bool:
        return _AT_REST.issuperset(self._thread_states(pid))

    def has_stop_pending(self, pid: int) -> bool:
        pending = _PENDING_SIGNALS.findall(self.read(pid, "status"))
        return any(int(mask, 16) >> signal.SIGSTOP - 1 & 1 for mask in pending)

    def _was_told_to_stop(self, pid: int) -> bool:
        """Whether it has been sent SIGSTOP, which takes effect only when it next runs.

        The signal leaves the pending set as the first thread stops, so they are read in that order.
        """
        return self.has_stop_pending(pid) or "T" in self._thread_states(pid)

    def _thread_states(self, pid: int) -> list[str]:
        stats = (self.read(pid, f"task/{thread}/stat") for thread in self.names(pid, "task"))
        return [chr(stat[stat.rfind(b")") + 2]) for stat in stats if stat]

    def _ids(self) -> set[int]:
        # It is opened anew by path, as threads that listed one descriptor would share its offset.
        return {int(name) for name in os.listdir(f"/proc/self/fd/{self._proc}") if name[0] <= "9"}

    def _task(self, pid: int) -> Task | None:
        fields = self.read(pid, "stat").rpartition(b")")[2].split()
        # CRIU is in init's session, which lies outside the namespace and so shows as 0.
        if not fields or fields[3] == b"0" or (fields[0] in b"ZX" and int(fields[17]) <= 1):
            return None
        is_copy = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        ticks = sum(map(int, fields[11:15]))
        parent, group, session = map(int, fields[1:4])
        return Task(pid, fields[0].decode(), parent, session, group, ticks, is_copy)
