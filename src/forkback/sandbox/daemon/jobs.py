"""A job's shell and its processes, as the two local drivers see them."""

import os
import sys

from forkback.sandbox.child import Child
from forkback.sandbox.daemon.tasks import BaseTable, Task, descendants
from forkback.sandbox.process import KILLED_STATUS, Stream

SHELL = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"

_ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
TERMINAL = tuple(map(os.fsencode, (os.path.realpath(sys.executable), "-ISc", _ON_A_TERMINAL)))
"""The start of the arguments of a process that holds a terminal for its child."""


def on_a_terminal(line: bytes) -> list[bytes]:
    """The arguments that run a line on a terminal, whose output is read as text and not drawn."""
    plain = b"stty rows 50 cols 200 2>/dev/null; export TERM=dumb PYTHON_BASIC_REPL=1"
    return [*TERMINAL, SHELL, b"-c", plain + b'; exec "$0" -c "$1"', SHELL, line]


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
        self._table = table
        self._older = table.tasks()

    def signal(self, number: int) -> None:
        if self.status is None:
            tasks = self._table.tasks()
            self._table.send(self._in_session(tasks) if self.session else self._own(tasks), number)

    def kill(self) -> None:
        if self.status is None:
            self._table.kill(self._own)

    def first_process(self, tasks: dict[int, Task]) -> int:
        """Find the job's first process, which leads the earliest of the new sessions."""
        leaders = (pid for pid in self._own(tasks) if tasks[pid].session == pid)
        return self.session or min(leaders, default=0)

    def _read_status(self) -> int:
        if (reported := os.read(self._ended, 64).strip()).isdigit():
            return int(reported)
        self._table.kill(self._own)  # The process that waited for the job has been killed.
        return KILLED_STATUS

    def _own(self, tasks: dict[int, Task]) -> list[int]:
        """Parents come first, since a shell that outlived its child would report the death."""
        if not self.is_latest:
            return descendants(tasks, self._in_session(tasks))
        sessions = {task.session for task in self._older.values()}
        older = (pid for pid in tasks if pid in self._older or tasks[pid].session in sessions)
        spared = set(descendants(tasks, older))
        return [pid for pid in tasks if pid not in spared]

    def _in_session(self, tasks: dict[int, Task]) -> list[int]:
        return [pid for pid, task in tasks.items() if task.session == self.session]
