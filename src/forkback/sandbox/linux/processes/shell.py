"""Runs jobs through the parent shell of a sandbox.

Every command descends from one small `sh`, which adopts whatever they leave behind. So all of a
sandbox's processes form one tree with no connection to the outside, which is what CRIU can capture.

Starting a shell is most of what a short command costs, so the next one is started ahead of its job.

The parent shell waits for one job at a time. A job that must let others start gets a small shell of
its own to wait for it.
"""

import os
import re
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial

from forkback.errors import ForkbackError, UsageError
from forkback.sandbox.child import READ_SIZE, readable
from forkback.sandbox.daemon.jobs import LocalChild, on_a_terminal
from forkback.sandbox.daemon.tasks import Task, wait_until
from forkback.sandbox.linux.children import Program
from forkback.sandbox.linux.mounts.rootfs import CONTROL
from forkback.sandbox.linux.processes.pipes import Pipes
from forkback.sandbox.linux.processes.programs import Programs
from forkback.sandbox.linux.processes.streams import NamedStreams
from forkback.sandbox.linux.processes.table import ProcessTable
from forkback.sandbox.output import Output
from forkback.sandbox.process import KILLED_STATUS, Completed, Supervisor
from forkback.sandbox.protocol import Job
from forkback.snapshot.snapshot import User

_LINE = "BASH_EXECUTION_STRING"
"""The job's line goes in the variable where `bash -c` keeps it, so commands see no new one."""

_LOCALE = {"LANG", "LC_ALL"}
_SIMPLE_COMMAND = re.compile(rb"""(?!time\b)(\w[\w.+-]*)(?: (?:[^;&|\n()`'"\\]|'[^']*')*+)?""")


def quote(text: str | bytes) -> bytes:
    return b"'" + os.fsencode(text).replace(b"'", b"'\\''") + b"'"


# The trap on CHLD interrupts `read`, which makes the shell reap an orphan that has ended.
_PARENT_LOOP = b"""trap : HUP INT QUIT TERM CHLD
while :; do read -r _ || continue; "$@" </dev/null >&2; echo $?; done"""
# Loading a locale takes as long as a short job, so a shell does it while it waits.
_LOAD_LOCALE = b"".join(
    b"export %s; " % quote(f"{name}={os.environ[name]}") for name in _LOCALE & os.environ.keys()
)
_AWAIT_JOB = f'read -r _ <{CONTROL}/go && . {CONTROL}/job && eval "${_LINE}"'.encode()
_BASH = b"/bin/bash"
_LONGEST_ARGUMENT = 100_000
_JOIN_PIECES = b'''eval "set --; $(printf %s "$@")"'''

# A waiter reports its session and its id, in eight characters each, and then its job's status.
# Opening a terminal makes that the one that Ctrl-C comes from, and the trap outlives such signals.
_WAITER = "trap : HUP INT QUIT TERM USR1 USR2; exec <{}; printf %8d $$ {} >&3; {} 3>&-; echo $? >&3"
_PATIENCE = 30.0


def parent_shell(programs: Programs, *, on_host: bool) -> Program:
    """For each newline that this shell reads, it runs a job's shell and prints its status."""
    job = [programs.shell, b"-c", (_LOAD_LOCALE if on_host else b"") + _AWAIT_JOB]
    # Without SHELL, bash would spend time looking the user up.
    variables = {"SHELL": programs.shell.decode()}
    return [b"/bin/sh", b"-c", _PARENT_LOOP, b"sh", *programs.session, *job], variables


class Shell:
    def __init__(
        self,
        pipes: Pipes,
        root: int,
        table: ProcessTable,
        start: Callable[[], int],
        programs: Programs,
    ) -> None:
        self.programs = programs
        self._pipes = pipes
        self._root = root
        self._table = table
        self._start = start
        self._jobs = pipes.make("jobs", os.O_RDWR)
        self._go = pipes.make("go", os.O_RDWR)
        self._results = pipes.make("results")

    def stand_by(self) -> None:
        """Start the next job's shell early, unless there are processes. No dump may hold it."""
        if not (self._table.is_standing_by or self._table.early_shell or self._table.tasks()):
            self._ensure_parent()
            os.write(self._jobs, b"\n")
            self._table.is_standing_by = True

    def stand_by_beside(self) -> bool:
        """Do so beside processes, and return whether that worked.

        They must be frozen, so that the shell is the only new process.
        """
        table, older = self._table, self._table.tasks().keys()

        def has_begun_or_failed() -> bool:
            table.early_shell = max(table.tasks().keys() - older, default=0)
            return bool(table.early_shell or readable([self._results], 0))

        os.write(self._jobs, b"\n")
        return wait_until(has_begun_or_failed, _PATIENCE) and bool(table.early_shell)

    def forget_all(self) -> None:
        """Call this after init has ended the parent shell and its children."""
        self._table.shell, self._table.early_shell, self._table.is_standing_by = 0, 0, False
        self._drain_requests()

    def was_killed_idle(self) -> bool:
        """Whether the waiting shell or its parent was killed from outside since the last job."""
        if not (self._table.shell and readable([self._results], 0)):
            return False
        if not self._table.is_standing_by:
            # The next job then starts what is missing, and the other processes live on.
            if self.take_status() is None and self._table.early_shell:
                self._table.send([self._table.early_shell], signal.SIGKILL)
            self._table.early_shell = 0
        return self._table.is_standing_by

    def start(
        self,
        job: Job,
        cwd: str,
        env: dict[str, str],
        umask: int,
        largest_file: int | None,
        user: User | None,
    ) -> LocalChild:
        programs = self.programs
        variables = _assignments(tuple(env.items()))
        unset = " ".join({"OLDPWD", *_LOCALE} - env.keys()).encode()
        setup = b"umask %o; export %s; " % (umask, variables)
        if largest_file is not None:
            blocks = largest_file // (1024 if programs.shell == _BASH else 512)
            setup += b"ulimit -c 0; ulimit -f %d; " % blocks
        setup += b"cd %s || exit 125; unset %s" % (quote(cwd), unset)
        line = os.fsencode(job.line)
        if user:
            words = [*programs.as_user(user), programs.shell, b"-c", *_as_arguments(line)]
            line = b"exec " + b" ".join(map(quote, words))
        if job.detached:
            if not programs.terminal:
                raise UsageError(
                    "A background terminal in an image needs a C compiler. Install cc."
                )
            holder = on_a_terminal(line, programs.terminal, programs.shell)
            line = self.launcher(holder, terminal=True)
        return self._start_line(setup, line, job)

    def run_line(self, setup: bytes, line: bytes) -> Completed:
        """Run a short line of the driver's own."""
        return Supervisor().run(partial(self._start_line, setup, line, Job("")), _PATIENCE)

    def launcher(self, argv: Sequence[str | bytes], *, terminal: bool) -> bytes:
        """A line that starts a program in the background, on its own pipes, and prints its id."""
        name = os.urandom(6).hex()
        self._pipes.make(f"{name}.out")
        self._pipes.keep_reading(f"{name}.out")
        streams = f"3>&1 >{CONTROL}/{name}.out 2>&1"
        if terminal:
            self._pipes.make(f"{name}.keys", os.O_RDWR)
            streams += f" <>{CONTROL}/{name}.keys"
        # A shell's `&` would make the program ignore Ctrl-C.
        reporter = ["/bin/sh", "-c", 'echo $$ >&3; exec "$@" 3>&-', "sh"]
        words: list[str | bytes] = [*self.programs.background, *reporter, *argv]
        return b'echo "$(%s %s)"' % (b" ".join(map(quote, words)), streams.encode())

    def take_status(self) -> int | None:
        """What the parent shell reports, or None if a command has killed it."""
        reported = os.read(self._results, 64)
        if reported != b"0\n":
            self._drain_requests()  # The job's shell may have ended before it read its signal.
        if reported:
            return int(reported) if reported.strip().isdigit() else KILLED_STATUS
        self._table.shell = 0
        return None

    def _start_line(self, setup: bytes, line: bytes, job: Job) -> LocalChild:
        streams = NamedStreams(self._pipes, self._root, job)
        is_bash = self.programs.shell == _BASH
        script = _script(setup, line, is_bash)
        with ExitStack() as undo:
            undo.callback(streams.release, set(), Output(0, 0))
            if job.is_exclusive:
                child = self._start_exclusive(streams, script)
            else:
                child = self._start_concurrent(streams, script, is_bash and _can_fork(line, job))
            undo.pop_all()
        return child

    def _start_exclusive(self, streams: NamedStreams, script: bytes) -> LocalChild:
        redirect = f"exec <{streams.stdin} {streams.redirection}\n".encode()
        streams.files.enter_context(self._pipes.file("job", redirect + script))
        self._ensure_parent()
        child = _ExclusiveJob(self, self._table, streams, self._results)
        if not (self._table.is_standing_by or self._table.early_shell):
            os.write(self._jobs, b"\n")
        self._table.is_standing_by, self._table.early_shell = False, 0
        os.write(self._go, b"\n")
        return child

    def _start_concurrent(self, streams: NamedStreams, script: bytes, forks: bool) -> LocalChild:
        file, report = f"{streams.name}-job", f"{streams.name}.status"
        redirect = f"exec {streams.redirection}\n".encode()
        streams.files.enter_context(self._pipes.file(file, redirect + script))
        status_pipe = self._pipes.make(report)
        streams.files.callback(self._pipes.remove, report)
        child = _Job(self._table, streams, status_pipe)
        job = f'. {CONTROL}/{file} && eval "${_LINE}"'
        outputs = f" 3>{CONTROL}/{report} >/dev/null 2>&1"
        if forks:
            # Without job control, `&` would make the job ignore Ctrl-C.
            waiter = _WAITER.format(streams.stdin, "$BASHPID", f"({job})")
            line = f"set -m; (set +m; {waiter}){outputs} &".encode()
        else:
            waiter = _WAITER.format(streams.stdin, "$$", '"$@"')
            words: list[str | bytes] = [*self.programs.background, "/bin/sh", "-c", waiter, "sh"]
            words += (self.programs.shell, "-c", job)
            line = b"exec " + b" ".join(map(quote, words)) + outputs.encode()
        self.run_line(b"", line)
        ids = os.read(status_pipe, 16).split() if readable([status_pipe], _PATIENCE) else []
        if len(ids) != 2 or not all(map(bytes.isdigit, ids)):
            raise ForkbackError("The command could not be started. `forkback doctor` may say why.")
        child.session, child.waiter = map(int, ids)
        streams.forget_input()
        return child

    def _ensure_parent(self) -> None:
        if not self._table.shell:
            # The last parent shell closed this pipe as it ended, so a new one is needed.
            self._pipes.remove("results")
            self._results = self._pipes.make("results")
            self._table.shell = self._start()

    def _drain_requests(self) -> None:
        for pipe in (self._jobs, self._go):
            with suppress(BlockingIOError):
                os.read(pipe, READ_SIZE)


class _Job(LocalChild):
    _table: ProcessTable

    def __init__(self, table: ProcessTable, streams: NamedStreams, status_pipe: int) -> None:
        super().__init__(table, streams.readers, status_pipe, streams.keys)
        self._streams = streams
        self.waiter = 0
        """The small shell that waits for a concurrent job. Its one child runs the line."""

    def _first_process(self, tasks: dict[int, Task]) -> int:
        return self.waiter or super()._first_process(tasks)

    def _shell_id(self, tasks: dict[int, Task]) -> int:
        return next((pid for pid, task in tasks.items() if task.parent == self.waiter), 0)

    def _read_status(self) -> int:
        status = super()._read_status()
        # The waiter reports before it exits, and a capture in between would record it.
        self._table.kill(lambda tasks: tasks.keys() & {self.waiter})
        return status

    def _terminal_group(self) -> int:
        return self._table.terminal_group(self.waiter)

    def _release(self, held: set[int]) -> None:
        self._streams.release(held, self.latest)


class _ExclusiveJob(_Job):
    """A job that the parent shell itself waits for."""

    def __init__(
        self, shell: Shell, table: ProcessTable, streams: NamedStreams, results: int
    ) -> None:
        super().__init__(table, streams, results)
        self._shell = shell

    def kill(self) -> None:
        # The job may not have begun yet, or it may have stopped the parent shell.
        for attempt in range(1000):
            super().kill()
            if self.status is not None or readable([self._ended], 0.005):
                break
            if attempt == 100:
                self._table.send([self._table.shell], signal.SIGKILL)
        super().kill()

    def _read_status(self) -> int:
        if (status := self._shell.take_status()) is None:
            self._table.kill(self._own)
        return KILLED_STATUS if status is None else status


@lru_cache(maxsize=1)
def _assignments(variables: tuple[tuple[str, str], ...]) -> bytes:
    """One job mostly has the same variables as the last."""
    return b" ".join(quote(f"{name}={value}") for name, value in variables)


def _as_arguments(line: bytes) -> list[bytes]:
    """What follows `sh -c`. Linux limits each argument, so a long line is passed in pieces."""
    if len(line) <= _LONGEST_ARGUMENT:
        return [line]
    starts = range(0, len(line), _LONGEST_ARGUMENT)
    return [_JOIN_PIECES, b"sh", *(line[at : at + _LONGEST_ARGUMENT] for at in starts)]


def _can_fork(line: bytes, job: Job) -> bool:
    """Whether copies of the waiting shell can be a job and its waiter, which saves milliseconds.

    In a copy, `$$` is another process's id. And only a new session's leader can take a terminal.
    """
    is_simple = b"$$" not in line and _SIMPLE_COMMAND.fullmatch(line)
    return bool(is_simple and not job.terminal)


def _script(setup: bytes, line: bytes, is_bash: bool) -> bytes:
    script = b"%s\n%s=%s" % (setup, _LINE.encode(), quote(line))
    if is_bash and (simple := _SIMPLE_COMMAND.fullmatch(line)):
        # As `bash -c` does, let the program take the shell's place. A builtin is never hashed.
        in_place = b'\nif hash %s && hash -t %s; then %s="exec $%s"; fi >/dev/null 2>&1'
        script += in_place % (simple[1], simple[1], _LINE.encode(), _LINE.encode())
    return script
