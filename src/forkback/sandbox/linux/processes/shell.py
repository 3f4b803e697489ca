"""Runs jobs through the parent shell of a sandbox.

Every command descends from one small `sh`, which adopts whatever they leave behind. So all of a
sandbox's processes form one tree with no connection to the outside, which is what CRIU can capture.

Starting a shell is most of what a short command costs, so the next one is started ahead of its job.
"""

import os
import re
import select
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from forkback.sandbox.daemon import jobs
from forkback.sandbox.daemon.jobs import READ_SIZE, SHELL
from forkback.sandbox.daemon.request import Caller
from forkback.sandbox.daemon.tasks import Task
from forkback.sandbox.linux.mounts.rootfs import CONTROL
from forkback.sandbox.linux.processes.pipes import Pipes
from forkback.sandbox.linux.processes.table import ProcessTable
from forkback.sandbox.protocol import Completed, Job, Stream

_SETSID = "/usr/bin/setsid" if os.path.exists("/usr/bin/setsid") else "setsid"
_LINE = "BASH_EXECUTION_STRING"
"""Where bash keeps the line of a `bash -c`, so that this adds no variable."""

_LOCALE = {"LANG", "LC_ALL"}
_SIMPLE_COMMAND = re.compile(rb"""(?!time\b)(\w[\w.+-]*)(?: (?:[^;&|\n()`'"\\]|'[^']*')*+)?""")


def quote(text: str | bytes) -> bytes:
    return b"'" + os.fsencode(text).replace(b"'", b"'\\''") + b"'"


# CHLD wakes it to reap an orphan that has ended.
_PARENT_LOOP = b"""trap : HUP INT QUIT TERM CHLD
while :; do read -r _ || continue; "$@" </dev/null >&2; echo $?; done"""
# Loading a locale takes as long as a short job, so a shell does it while it waits.
_AWAIT_JOB = b"; ".join(
    [
        *(b"export " + quote(f"{name}={os.environ[name]}") for name in _LOCALE & os.environ.keys()),
        f'read -r _ <{CONTROL}/go && . {CONTROL}/job && eval "${_LINE}"'.encode(),
    ]
)
PARENT = (
    [b"/bin/sh", b"-c", _PARENT_LOOP, b"sh", _SETSID.encode(), SHELL, b"-c", _AWAIT_JOB],
    {"SHELL": SHELL.decode()},  # Or bash would look the user up.
)
"""Its arguments and variables. For each line, it starts a job's shell and reports its status."""


class Shell:
    def __init__(self, pipes: Pipes, table: ProcessTable, start: Callable[[], int]) -> None:
        self._pipes = pipes
        self._table = table
        self._start = start
        self._jobs = pipes.make("jobs", os.O_RDWR)
        self._go = pipes.make("go", os.O_RDWR)
        self._results = pipes.make("results")

    def stand_by(self) -> None:
        """Start the next job's shell. Only where nothing else runs, as a dump must not meet it."""
        if not self._table.is_standing_by and not self._table.tasks():
            self._start_job_shell()
            self._table.is_standing_by = True

    def forget_all(self) -> None:
        """For when init has ended the parent shell and its children."""
        self._table.shell, self._table.is_standing_by = 0, False
        self._drain_requests()

    def was_killed_idle(self) -> bool:
        """Between jobs. Whether the shell that stood by, or its parent, was killed from outside."""
        poller = select.poll()
        poller.register(self._results, select.POLLIN)
        if not (self._table.shell and poller.poll(0)):
            return False
        if not self._table.is_standing_by:
            self._status()  # The next job then starts a new parent, and the others live on.
        return self._table.is_standing_by

    def run(self, job: Job, cwd: str, env: dict[str, str], caller: Caller) -> Completed:
        variables = b" ".join(quote(f"{name}={value}") for name, value in env.items())
        unset = " ".join({"OLDPWD", *_LOCALE} - env.keys()).encode()
        setup = b"umask %o; export %s; " % (caller.umask, variables)
        if caller.largest_file is not None:
            blocks = caller.largest_file // (1024 if SHELL == b"/bin/bash" else 512)
            setup += b"ulimit -c 0; ulimit -f %d; " % blocks
        setup += b"cd %s || exit 125; unset %s" % (quote(cwd), unset)
        line = os.fsencode(job.line)
        if job.terminal:
            line = self.launcher(jobs.on_a_terminal(line), terminal=True)
        return self.run_line(setup, line, job, caller)

    def launcher(self, argv: Sequence[str | bytes], *, terminal: bool) -> bytes:
        """A line that starts a program in the background, on its own pipes, and prints its id."""
        name = os.urandom(6).hex()
        self._pipes.make(f"{name}.out")
        self._pipes.keep_reading(f"{name}.out")
        streams = f"3>&1 >{CONTROL}/{name}.out 2>&1"
        if terminal:
            self._pipes.make(f"{name}.keys", os.O_RDWR)
            streams += f" <>{CONTROL}/{name}.keys"
        # `setsid -f`, because a shell's `&` would leave the program deaf to Ctrl-C.
        words = [_SETSID, "-f", "/bin/sh", "-c", 'echo $$ >&3; exec "$@" 3>&-', "sh", *argv]
        return b'echo "$(%s %s)"' % (b" ".join(map(quote, words)), streams.encode())

    def run_line(self, setup: bytes, line: bytes, job: Job, caller: Caller) -> Completed:
        name = os.urandom(6).hex()
        streams: dict[str, Stream] = {f"{name}.out": "stdout"}
        errors = "&1"  # One pipe keeps the two streams in order.
        if caller.on_output:
            streams[f"{name}.err"], errors = "stderr", f"{CONTROL}/{name}.err"
        stdin = "/dev/null" if job.stdin is None else f"{CONTROL}/stdin"
        redirect = f"exec <{stdin} >{CONTROL}/{name}.out 2>{errors}".encode()
        script = b"%s\n%s\n%s=%s" % (redirect, setup, _LINE.encode(), quote(line))
        if SHELL == b"/bin/bash" and (simple := _SIMPLE_COMMAND.fullmatch(line)):
            # As `bash -c` does, let the program take the shell's place. A builtin is never hashed.
            in_place = b'\nif hash %s && hash -t %s; then %s="exec $%s"; fi >/dev/null 2>&1'
            script += in_place % (simple[1], simple[1], _LINE.encode(), _LINE.encode())
        output = jobs.output_for(job)
        readers = {self._pipes.make(pipe): pipe for pipe in streams}

        def receive(descriptor: int) -> bool:
            try:
                data = os.read(descriptor, READ_SIZE)
            except BlockingIOError:
                return True
            output.add(data)
            if data and caller.on_output:
                caller.on_output(streams[readers[descriptor]], data)
            return bool(data)

        try:
            with self._pipes.file("job", script), self._pipes.file("stdin", job.stdin):
                status = self._attend(job, caller, readers, receive)
            for descriptor in list(readers):
                if jobs.read_rest(descriptor, receive):
                    self._pipes.keep_reading(readers.pop(descriptor), bytes(output))
        finally:
            for pipe in readers.values():
                self._pipes.remove(pipe)
        return jobs.completed(job, status, output)

    def _start_job_shell(self) -> None:
        if not self._table.shell:
            # The pipe that the last one held now reads as ended.
            self._pipes.remove("results")
            self._results = self._pipes.make("results")
            self._table.shell = self._start()
        os.write(self._jobs, b"\n")

    def _attend(
        self, job: Job, caller: Caller, readers: Iterable[int], receive: jobs.Receive
    ) -> int | None:
        """Start a job, read its output, and give its status, or None for a timeout."""
        older = self._table.tasks()
        if not self._table.is_standing_by:
            self._start_job_shell()
        self._table.is_standing_by = False
        os.write(self._go, b"\n")
        ready = jobs.read_until_end(job, caller, readers, receive, self._results)
        is_over = ready == self._results
        if is_over and (status := self._status()) is not None:
            return status
        self._end_job(older)
        return None if ready is None else jobs.KILLED if is_over else jobs.INTERRUPTED

    def _status(self) -> int | None:
        """What the parent shell reports, or None if a command has killed it."""
        reported = os.read(self._results, 64)
        if reported != b"0\n":
            self._drain_requests()  # The job's shell may have ended before it read its signal.
        if reported:
            return int(reported) if reported.strip().isdigit() else jobs.KILLED
        self._table.shell = 0
        return None

    def _drain_requests(self) -> None:
        for pipe in (self._jobs, self._go):
            with suppress(BlockingIOError):
                os.read(pipe, READ_SIZE)

    def _end_job(self, older: dict[int, Task]) -> None:
        poller = select.poll()
        poller.register(self._results, select.POLLIN)
        for attempt in range(1000):  # The job may not have begun yet, or the shell may be stopped.
            self._table.kill_newer(older)
            if not self._table.shell:
                return
            if poller.poll(5):
                self._status()
                self._table.kill_newer(older)
                return
            if attempt == 100:
                self._table.send([self._table.shell], signal.SIGKILL)
