"""Watches a sandbox's memory, processes and disk, and ends the command that passes a limit.

Cgroups would be exact, but a plain user rarely has one, and they know nothing of disk space.
"""

import errno
import os
import re
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

from forkback.notices import Notice, Notices
from forkback.sandbox.daemon.tasks import Task
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.files.layers import WORKSPACE
from forkback.sandbox.linux.init import Init
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.tree import EMPTY, Trees, node_of
from forkback.trace.permissions import LIMITS, Permissions, how_to_allow

_PAUSE_IN_A_JOB, _PAUSE_BETWEEN_JOBS = 0.01, 0.1
_RESIDENT = re.compile(rb"Rss(?:Anon|Shmem):\s+(\d+) kB")
_OWN_SHARE = re.compile(rb"Pss_(?:Anon|Shmem):\s+(\d+) kB")
_THREADS = re.compile(rb"Threads:\s+(\d+)")
_WRITTEN = re.compile(rb"wchar: (\d+)")
_FILE_TOO_LARGE = (b"File size limit exceeded", b"File too large")
_FILE_TOO_LARGE_STATUSES = (128 + signal.SIGXFSZ, errno.EDQUOT)
"""The exit status of a command that passed the limit, and that of the file server."""

Tasks = dict[int, Task]


def has_limits(permissions: Permissions) -> bool:
    return any(map(permissions.limit, LIMITS))


class Watchdog:
    def __init__(self, container: Container, trees: Trees, snapshot: Snapshot) -> None:
        self._container = container
        self._trees = trees
        self._memory, self._processes, self._disk = map(snapshot.permissions.limit, LIMITS)
        self._notices: dict[str, Notice] = {}
        self._lock = threading.Lock()
        self._woken = threading.Event()
        self._is_stopped = self._is_in_a_job = False
        self._written: Counter[int] = Counter()
        self.record_capture(snapshot)
        if self._processes:
            container.ask(Init.bound_processes, self._processes)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def begin_job(self) -> int | None:
        """Watch more often, and return the largest file that the job should be able to write."""
        self._is_in_a_job = True
        self._woken.set()
        return self._disk and (self._disk if self._stored < self._disk else 0)

    def end_job(self, status: int, output: bytes) -> None:
        self._is_in_a_job = False
        self._check()
        was_refused = status in _FILE_TOO_LARGE_STATUSES or any(
            m in output for m in _FILE_TOO_LARGE
        )
        if self._disk and was_refused:
            self._report("disk", self._disk, "a write was refused")

    def take_notices(self) -> Notices:
        with self._lock:
            notices, self._notices = self._notices, {}
        return tuple(notices.values())

    def record_capture(self, snapshot: Snapshot) -> None:
        """Count the disk from here. Only a snapshot shows what deleting old files gave back."""
        if self._disk:
            with self._lock:
                since_start = (snapshot.origin.tree.content, snapshot.workspace.content)
                self._stored = _growth(self._trees, *since_start)
                self._stored += _growth(self._trees, EMPTY, node_of(snapshot.system))
                self._origin = snapshot.origin.tree
                self._upper_at_capture = self._upper_files()
                self._free_at_last_look, self._room = _free_space(), self._disk - self._stored

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_stopped:
            with suppress(OSError):
                self._check(in_passing=True)
            self._woken.wait(_PAUSE_IN_A_JOB if self._is_in_a_job else _PAUSE_BETWEEN_JOBS)
            self._woken.clear()

    def _check(self, *, in_passing: bool = False) -> None:
        with self._lock:
            tasks = self._container.table.tasks()
            if self._processes:
                self._hold("processes", self._processes, self._sum(tasks, "status", _THREADS))
            # Resident memory is quick to read, but counts a shared page once for each process. So
            # before anything is ended, the slower proportional figure must be over the limit too.
            if self._memory and self._sum(tasks, "status", _RESIDENT, 1024).total() > self._memory:
                shares = self._sum(tasks, "smaps_rollup", _OWN_SHARE, 1024)
                self._hold("memory", self._memory, shares)
            if self._disk:
                self._check_disk(tasks, self._disk, in_passing)

    def _check_disk(self, tasks: Tasks, limit: int, in_passing: bool) -> None:
        before, self._written = self._written, self._sum(tasks, "io", _WRITTEN)
        free = _free_space()
        self._free_at_last_look = max(self._free_at_last_look, free)
        if in_passing and self._free_at_last_look - free <= max(self._room, 0):
            return  # The disk has lost less space than the branch has left, so no walk is needed.
        upper = self._upper_files()
        grown = sum(upper.values()) - sum(self._upper_at_capture.values())
        room, had = limit - self._stored - grown, self._room
        if room < 0:  # A rewritten file has been counted twice, and finding those is slower.
            room += sum(self._stored_size(*key) for key in upper.keys() - self._upper_at_capture)
        self._free_at_last_look, self._room = free, room
        if room < min(had, 0):
            writers = (self._written - before).most_common(1)
            self._end(lambda task: bool(writers) and task.session == writers[0][0])
            self._report("disk", limit, "nothing more can be written until files are deleted")

    def _hold(self, name: str, limit: int, by_session: Counter[int]) -> None:
        if by_session.total() > limit:
            [(heaviest, _)] = by_session.most_common(1)
            self._end(lambda task: task.session == heaviest)
            self._report(name, limit, "the command that used most was ended")

    def _end(self, is_chosen: Callable[[Task], bool]) -> None:
        self._container.table.kill(lambda tasks: [pid for pid in tasks if is_chosen(tasks[pid])])

    def _report(self, name: str, limit: int, consequence: str) -> None:
        amount = f"{limit:,}" if name == "processes" else f"{limit / 2**20:,.4g} MiB"
        self._notices[name] = Notice(
            "limit-reached",
            f"The branch reached its {name} limit of {amount}, so {consequence}. "
            + how_to_allow(f"--{name}", str(2 * limit)),
        )

    def _sum(
        self, tasks: Tasks, file: str, figure: re.Pattern[bytes], unit: int = 1
    ) -> Counter[int]:
        """A figure from /proc, added up for each session, which is one command and its children."""
        totals: Counter[int] = Counter()
        for pid, task in tasks.items():
            found = figure.findall(self._container.table.read(pid, file))
            totals[task.session] += unit * sum(map(int, found))
        return totals

    def _upper_files(self) -> dict[tuple[str, bytes], int]:
        """The size of each, by its overlay's mount point and its path there."""
        return {
            (mount_point, path): size
            for mount_point, overlay in self._container.overlays.by_mount_point.items()
            for path, size in _sizes_in(os.fsencode(overlay.upper.path))
        }

    def _stored_size(self, mount_point: str, path: bytes) -> int:
        """How much a file in the lower layers has added to what is stored."""
        entry = self._trees.find(self._container.overlays.by_mount_point[mount_point].mounted, path)
        original = self._trees.find(self._origin, path) if mount_point == WORKSPACE else None
        if not (entry and entry.is_file) or (original and original.content == entry.content):
            return 0
        return entry.size


@lru_cache(maxsize=4096)
def _growth(trees: Trees, old: bytes, new: bytes) -> int:
    """The bytes in the files of a directory that are new or changed."""
    total = 0
    for _, before, after in trees.differing(old, new):
        if after and after.is_dir:
            total += _growth(trees, node_of(before), after.content)
        elif after and not (before and before.content == after.content):
            total += after.size
    return total


def _sizes_in(directory: bytes) -> Iterator[tuple[bytes, int]]:
    pending = [directory]
    for path in pending:
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    yield (
                        entry.path[len(directory) + 1 :],
                        entry.stat(follow_symlinks=False).st_size,
                    )


def _free_space() -> int:
    status = os.statvfs(".")
    return status.f_bfree * status.f_frsize
