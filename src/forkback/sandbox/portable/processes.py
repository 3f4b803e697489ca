"""Finds and signals a sandbox's processes among the host's."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

import psutil

from forkback.sandbox.daemon.sighting import Sighting, has_title, likely_directory, sight
from forkback.sandbox.daemon.tasks import BaseTable, Task, descendants
from forkback.snapshot.snapshot import User

MARK = "FORKBACK_JOB"
"""A variable that names a process's sandbox and, after a dot, the job that it came from."""

_FORKED_WITHOUT_EXEC = 0x40
_GONE = (psutil.Error, OSError, SystemError)
"""On macOS, psutil can raise SystemError when it reads the variables of a process that ends."""


class ProcessTable(BaseTable):
    """If the subreaper `adopts` orphans, they are all below it. If not, as on macOS, a process is
    known by its session, its `MARK` or its parent, and one that sheds all three is lost."""

    def __init__(self, subreaper: int, mark: str, *, adopts: bool) -> None:
        super().__init__()
        self._subreaper = psutil.Process(subreaper)
        self._mark = mark
        self._adopts = adopts
        self._strangers: set[tuple[int, int]] = set()
        self.spawner = 0
        self.sessions: set[int] = set()
        """Those that may still have members. An empty one's id could go to a stranger."""
        self.shell_lines: set[tuple[str, ...]] = set()
        """The arguments of the jobs' shells."""

    def tasks(self) -> dict[int, Task]:
        before, found = set(self.sessions), {}
        for process in self._below_subreaper() if self._adopts else self._recognised():
            with suppress(*_GONE):
                if process.pid != self.spawner and (task := self._task(process)).state != "zombie":
                    found[process.pid] = task
        self.sessions -= before - {task.session for task in found.values()}
        if not self._adopts:
            self.sessions |= {task.session for task in found.values()} - {self._subreaper.pid}
        tops = [pid for pid in sorted(found) if found[pid].parent not in found]
        return {pid: found[pid] for pid in descendants(found, tops)}

    def sight(self, pid: int) -> Sighting:
        return sight(f"/proc/{pid}") if self._adopts else _sight_without_proc(pid)

    def is_suspended(self, task: Task) -> bool:
        return task.state == "stopped"

    def path(self, pid: int, name: str) -> str:
        return f"/proc/{pid}/{name}"

    def mark_of(self, pid: int) -> str:
        with suppress(*_GONE):
            return psutil.Process(pid).environ().get(MARK, "")
        return ""

    def activity(self, pids: Iterable[int]) -> object:
        counters = []
        for pid in pids:
            with suppress(*_GONE):
                task = self._task(process := psutil.Process(pid))
                if sys.platform == "linux" and task.state in ("running", "disk-sleep"):
                    return None
                counters.append((pid, task.ticks, process.num_ctx_switches()))
        return counters

    def ports(self) -> set[int]:
        return {port for _, port in self.listeners()}

    def listeners(self) -> list[tuple[str, int]]:
        """Each address and port at which one of them listens."""
        found = []
        for pid in self.tasks():
            with suppress(*_GONE):
                for each in psutil.Process(pid).net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and each.laddr:
                        found.append((each.laddr[0], each.laddr[1]))
        return found

    def send(self, pids: Iterable[int], number: int) -> None:
        for pid in pids:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def _below_subreaper(self) -> list[psutil.Process]:
        with suppress(OSError):  # Most steps leave nothing, and need not look at the whole host.
            if _children(self._subreaper.pid) == [self.spawner] and not _children(self.spawner):
                return []
        with suppress(*_GONE):
            return self._subreaper.children(recursive=True)
        return self._recognised()

    def _recognised(self) -> list[psutil.Process]:
        found, strangers = {}, set()
        for pid in psutil.pids():
            with suppress(*_GONE):
                who = pid, os.getsid(pid)
                if who[1] in self.sessions or (
                    who not in self._strangers and self.mark_of(pid).startswith(self._mark)
                ):
                    found[pid] = psutil.Process(pid)
                else:
                    strangers.add(who)
        self._strangers = strangers
        for process in list(found.values()):
            with suppress(*_GONE):
                if process.ppid() not in found:
                    found |= {each.pid: each for each in process.children(recursive=True)}
        return list(found.values())

    def _task(self, process: psutil.Process) -> Task:
        with process.oneshot():
            pid, ticks = process.pid, int(sum(process.cpu_times()[:4]) * 100)
            session, group = os.getsid(pid), os.getpgid(pid)
            is_copy = pid != session and self._is_copy(process)
            return Task(pid, process.status(), process.ppid(), session, group, ticks, is_copy)

    def _is_copy(self, process: psutil.Process) -> bool:
        if self._adopts:
            with open(f"/proc/{process.pid}/stat", "rb") as status:
                flags = status.read().rpartition(b")")[2].split()[6]
            return bool(int(flags) & _FORKED_WITHOUT_EXEC)
        return tuple(process.cmdline()) in self.shell_lines


def mark_of_store(store_path: str) -> str:
    """How the marks of all of a store's sandboxes begin."""
    return sha256(os.fsencode(store_path)).hexdigest()[:16]


def end_strays(store_path: str) -> None:
    """For a new daemon: end what outlived the last one, if its subreapers were killed with it."""
    ProcessTable(os.getpid(), mark_of_store(store_path), adopts=False).kill(list)


def _children(pid: int) -> list[int]:
    with open(f"/proc/{pid}/task/{pid}/children", "rb") as listing:
        return list(map(int, listing.read().split()))


def _sight_without_proc(pid: int) -> Sighting:
    facts, user = {}, None
    with suppress(*_GONE):
        process = psutil.Process(pid)
        facts = process.as_dict(["exe", "cmdline", "environ", "cwd", "open_files"])
        if (uid := process.uids().effective) != os.geteuid():
            user = User(uid, process.gids().effective)
    variables = (f"{name}={value}\0" for name, value in (facts.get("environ") or {}).items())
    logs = (file.path for file in facts.get("open_files") or () if file.fd == 1)
    seen = Sighting(
        executable=os.fsencode(facts.get("exe") or ""),
        argv=tuple(map(os.fsencode, facts.get("cmdline") or [""])),
        environment=os.fsencode("".join(variables)) or None,  # macOS hides those of its programs.
        cwd=os.fsencode(facts.get("cwd") or ""),
        log=os.fsencode(next(logs, "")),
        user=user,
    )
    return seen._replace(cwd=likely_directory(seen), is_titled=has_title(seen))
