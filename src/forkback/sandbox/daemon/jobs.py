"""A job's shell and its processes, as the two local drivers see them."""

import os
import sys
from contextlib import suppress

from forkback.sandbox.child import Child
from forkback.sandbox.daemon.tasks import BaseTable, Task, descendants
from forkback.sandbox.process import KILLED_STATUS, Stream

SHELL = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"

_SIGNALLED = 128
"""A shell reports a death by a signal as a status above this."""

_ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
TERMINAL = tuple(map(os.fsencode, (os.path.realpath(sys.executable), "-ISc", _ON_A_TERMINAL)))
"""The start of the arguments of a process that holds a terminal for its child."""
IMAGE_TERMINAL = (b"/dev/.forkback/launch", b"terminal")
"""The same in an image, which may have no Python."""


def on_a_terminal(
    line: bytes, terminal: tuple[bytes, ...] = TERMINAL, shell: bytes = SHELL
) -> list[bytes]:
    """The arguments that run a line on a terminal, whose output is read as text and not drawn."""
    plain = b"stty rows 50 cols 200 2>/dev/null; export TERM=dumb PYTHON_BASIC_REPL=1"
    return [*terminal, shell, b"-c", plain + b'; exec "$0" -c "$1"', shell, line]


class LocalChild(Child):
    """A job on this machine. Its status comes as a number in text."""

    def __init__(
        self, table: BaseTable, readers: dict[int, Stream], ended: int, keys: int | None = None
    ) -> None:
        """Make it before the job starts, so that it knows which processes are not the job's."""
        super().__init__(readers, ended, keys)
        self.session = 0
        """The id of its first process, where the driver knows that."""
        self.is_latest = True
        """No other shell line has started since, so every newer process is this job's."""
        self.has_job_control = False
        self.starts_servers = False
        self.spares_background = False
        """Killing it leaves the background processes that it started. A shell's always does."""
        self.was_evicted = False
        """It was killed because its sandbox ended."""
        self._table = table
        self._older = table.tasks()
        """The processes that are not the job's. For an agent's job, each capture renews them."""

    def signal(self, number: int) -> None:
        if self.status is None:
            tasks = self._table.tasks()
            self._table.send(self._in_session(tasks) if self.session else self._own(tasks), number)

    def kill(self) -> None:
        if self.status is None:
            self._table.kill(self._own)

    def foreground(self, tasks: dict[int, Task]) -> list[int]:
        """The processes that end with the job, parents first."""
        below = descendants(tasks, [self._first_process(tasks)])
        spared = self._background_jobs(tasks) if self.has_job_control else ()
        if self.starts_servers:
            spared = self._servers(tasks, below)
            if len(below) > 1:  # Its commands pass for background ones once the agent has died.
                self._older = {pid: tasks[pid] for pid in tasks.keys() - below}
        return [pid for pid in below if pid not in spared]

    def _servers(self, tasks: dict[int, Task], below: list[int]) -> set[int]:
        """An agent runs each command in a session of its own, as it does its hooks.

        Only one that listens is kept, since a fork would run any other a second time.
        """
        found: set[int] = set()
        for pid in below:
            parent = tasks.get(tasks[pid].parent)
            if parent and parent.session == self.session != tasks[pid].session:
                tree = descendants(tasks, [pid])
                if any(map(self._table.listens, tree)):
                    found.update(tree)
        return found

    def _abandoned(self, tasks: dict[int, Task]) -> list[int]:
        """The commands that an agent was running when it died, except those that listen."""
        background = self._table.background(tasks)
        orphans = [pid for pid in self._newer(tasks) if pid in background]
        serving = {tasks[pid].session for pid in orphans if self._table.listens(pid)}
        return [pid for pid in orphans if tasks[pid].session not in serving]

    def _background_jobs(self, tasks: dict[int, Task]) -> set[int]:
        """What the shell runs with `&`. A suspended job waits for `fg`, so it is not among them."""
        if (shell := self._shell_id(tasks)) not in tasks:
            return set()
        in_front, found = self._terminal_group(), set()
        for child in tasks.values():
            if child.parent == shell and child.group != tasks[shell].group:
                tree = descendants(tasks, [child.pid])
                is_in_front = any(tasks[pid].group == in_front for pid in tree)
                if not (is_in_front or self._table.is_suspended(child)):
                    found.update(tree)
        return found

    def _shell_id(self, tasks: dict[int, Task]) -> int:
        return self.session

    def _terminal_group(self) -> int:
        with suppress(OSError):
            return os.tcgetpgrp(next(iter(self._readers)))
        return 0

    def _first_process(self, tasks: dict[int, Task]) -> int:
        """Ids rise, so the job's first process has the lowest of those that it started."""
        return self.session or min(self._own(tasks), default=0)

    def _read_status(self) -> int:
        if (reported := os.read(self._ended, 64).strip()).isdigit():
            if self.starts_servers and int(reported) > _SIGNALLED:
                self._table.kill(self._abandoned)
            return int(reported)
        self._table.kill(self._own)  # The process that waited for the job has been killed.
        return KILLED_STATUS

    def _own(self, tasks: dict[int, Task]) -> list[int]:
        """Parents come first, since a shell that outlived its child would report the death."""
        if self.session and (self.spares_background or self.has_job_control or self.starts_servers):
            # The shell goes first, or it would go on with its line, or hang up on its jobs.
            shell = self._shell_id(tasks)
            return sorted(self.foreground(tasks), key=lambda pid: pid != shell)
        if not self.is_latest:
            return descendants(tasks, self._in_session(tasks))
        return self._newer(tasks)

    def _newer(self, tasks: dict[int, Task]) -> list[int]:
        sessions = {task.session for task in self._older.values()}
        older = (pid for pid in tasks if pid in self._older or tasks[pid].session in sessions)
        spared = set(descendants(tasks, older))
        return [pid for pid in tasks if pid not in spared]

    def _in_session(self, tasks: dict[int, Task]) -> list[int]:
        return [pid for pid, task in tasks.items() if task.session == self.session]
