"""Runs jobs through the parent shell of a sandbox.

Every command descends from one small `sh`, which adopts whatever they leave behind. So all of a
sandbox's processes form one tree with no connection to the outside, which is what CRIU can capture.
"""

import os
import select
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from forkback.sandbox.linux.pipes import READ_SIZE, Pipes
from forkback.sandbox.linux.processes import ProcessTable, Task, descendants
from forkback.sandbox.linux.rootfs import CONTROL
from forkback.sandbox.output import Output
from forkback.sandbox.protocol import TIMEOUT_STATUS, Completed, Job, OnOutput, Stream
from forkback.snapshot.files import write_all

_ON_A_TERMINAL = "import pty, sys; pty.spawn(sys.argv[1:])"
TERMINAL = tuple(map(os.fsencode, (os.path.realpath(sys.executable), "-ISc", _ON_A_TERMINAL)))
"""The start of the arguments of a process that holds a terminal for its child."""

_LONGEST_ARGUMENT = 100_000
_INTERRUPTED, _KILLED = 130, 137
_SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
_SETSID = b"/usr/bin/setsid" if os.path.exists("/usr/bin/setsid") else b"setsid"


class Caller(NamedTuple):
    """Who waits for a job."""

    on_output: OnOutput | None = None
    interrupt: int | None = None
    """A descriptor that becomes readable when the job should end."""
    umask: int = 0o022


def quote(text: str | bytes) -> bytes:
    return b"'" + os.fsencode(text).replace(b"'", b"'\\''") + b"'"


class Shell:
    def __init__(
        self, control: int, pipes: Pipes, table: ProcessTable, start: Callable[[], int]
    ) -> None:
        self._control = control
        self._pipes = pipes
        self._table = table
        self._start = start
        self._jobs = pipes.make("jobs", os.O_RDWR)
        self._results = pipes.make("results")

    def ensure_started(self) -> None:
        if not self._table.shell:
            # The pipe that the last one held now reads as ended.
            self._pipes.remove("results")
            self._results = self._pipes.make("results")
            self._table.shell = self._start()

    def run(self, job: Job, cwd: str, env: dict[str, str], caller: Caller) -> Completed:
        name = os.urandom(6).hex()
        argv = [_SHELL, "-c", job.line]
        inputs = {} if job.stdin is None else {f"{name}.in": job.stdin}
        stdin = f"{CONTROL}/{name}.in" if inputs else "/dev/null"
        if len(line := os.fsencode(job.line)) > _LONGEST_ARGUMENT:
            argv[1:], inputs[f"{name}.sh"] = [f"{CONTROL}/{name}.sh"], line
        variables = (quote(f"{key}={value}") for key, value in env.items())
        setup = b"unset job OLDPWD\numask %o\nexport %s\n" % (caller.umask, b" ".join(variables))
        if job.terminal:
            sized = [_SHELL, "-c", 'stty rows 50 cols 200 2>/dev/null; exec "$@"', _SHELL, *argv]
            command = setup + self.launcher([*TERMINAL, *sized], cwd, terminal=True)
        else:
            command = setup + b"cd %s || exit 125\nunset OLDPWD\n" % quote(cwd)
            command += b"exec %s %s <%s" % (_SETSID, _join(argv), stdin.encode())
        return self.run_script(command, job, caller, inputs)

    def launcher(self, argv: Sequence[str | bytes], cwd: str | bytes, *, terminal: bool) -> bytes:
        """A script that starts a program in the background, on its own pipes, and prints its id."""
        name = os.urandom(6).hex()
        self._pipes.make(f"{name}.out")
        self._pipes.keep_reading(f"{name}.out")
        stdin = "</dev/null"
        if terminal:
            self._pipes.make(f"{name}.keys", os.O_RDWR)
            stdin = f"<>{CONTROL}/{name}.keys"
        # `setsid -f`, because a shell's `&` would leave the program deaf to Ctrl-C.
        announce = ["/bin/sh", "-c", 'echo $$ >&3; exec "$@" 3>&-', "sh", *argv]
        start = b"%s -f %s 3>&1 %s" % (_SETSID, _join(announce), stdin.encode())
        output = f">{CONTROL}/{name}.out 2>&1".encode()
        return b'cd %s && echo "$(%s %s)"\n' % (quote(cwd), start, output)

    def run_script(
        self, script: bytes, job: Job, caller: Caller, inputs: dict[str, bytes] | None = None
    ) -> Completed:
        self.ensure_started()
        name = os.urandom(6).hex()
        streams: dict[str, Stream] = {f"{name}.out": "stdout"}
        errors = "&1"  # One pipe keeps the two streams in order.
        if caller.on_output:
            streams[f"{name}.err"], errors = "stderr", f"{CONTROL}/{name}.err"
        redirect = f"exec </dev/null >{CONTROL}/{name}.out 2>{errors}\n".encode()
        inputs = {**(inputs or {}), name: redirect + script}
        output = Output(job.output_limit // 2, job.output_limit - job.output_limit // 2)
        readers = {self._pipes.make(pipe): pipe for pipe in streams}
        try:
            for file_name, data in inputs.items():
                self.put_file(file_name, data)

            def receive(descriptor: int, size: int) -> bool:
                """Read a pipe once, and say whether anything still writes to it."""
                try:
                    data = os.read(descriptor, size)
                except BlockingIOError:
                    return True
                output.add(data)
                if data and caller.on_output:
                    caller.on_output(streams[readers[descriptor]], data)
                return bool(data)

            status = self._attend(name, job, caller, readers, receive)
            for descriptor in list(readers):
                if receive(descriptor, 1 << 20) and receive(descriptor, READ_SIZE):
                    self._pipes.keep_reading(readers.pop(descriptor), bytes(output))
        finally:
            for pipe in readers.values():
                self._pipes.remove(pipe)
            for file_name in inputs:
                with suppress(FileNotFoundError):
                    os.unlink(file_name, dir_fd=self._control)
        if status is None:
            notice = f"The command timed out after {job.timeout:g} s, and was ended."
            return Completed(TIMEOUT_STATUS, bytes(output), True, output.cut, (notice,))
        return Completed(status, bytes(output), cut=output.cut)

    def put_file(self, name: str, data: bytes) -> None:
        descriptor = os.open(
            name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755, dir_fd=self._control
        )
        try:
            write_all(descriptor, data)
        finally:
            os.close(descriptor)

    def _attend(
        self,
        name: str,
        job: Job,
        caller: Caller,
        readers: Iterable[int],
        receive: Callable[[int, int], bool],
    ) -> int | None:
        """Start a job, read its output, and give its status, or None for a timeout."""
        older = self._table.tasks()
        poller = select.poll()
        for descriptor in (*readers, self._results, caller.interrupt):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        deadline = None if job.timeout is None else time.monotonic() + job.timeout
        os.write(self._jobs, f"{name}\n".encode())
        while deadline is None or (left := deadline - time.monotonic()) > 0:
            for descriptor, _ in poller.poll(None if deadline is None else min(left, 3600) * 1000):
                if descriptor == self._results:
                    if (status := self._status()) is None:
                        self._end_job(older)
                    return _KILLED if status is None else status
                if descriptor == caller.interrupt:
                    self._end_job(older)
                    return _INTERRUPTED
                if not receive(descriptor, READ_SIZE):
                    poller.unregister(descriptor)
        self._end_job(older)
        return None

    def _status(self) -> int | None:
        """What the parent shell reports, or None if a command has killed it."""
        if reported := os.read(self._results, 64):
            return int(reported) if reported.strip().isdigit() else _KILLED
        self._table.shell = 0
        with suppress(BlockingIOError):
            os.read(self._jobs, READ_SIZE)
        return None

    def _end_job(self, older: dict[int, Task]) -> None:
        sessions = {task.session for task in older.values()}

        def newer(tasks: dict[int, Task]) -> set[int]:
            spared = (
                pid for pid, task in tasks.items() if pid in older or task.session in sessions
            )
            return tasks.keys() - descendants(tasks, spared)

        poller = select.poll()
        poller.register(self._results, select.POLLIN)
        for attempt in range(1000):  # The job may not have begun yet, or the shell may be stopped.
            self._table.kill(newer)
            if not self._table.shell:
                return
            if poller.poll(5):
                self._status()
                self._table.kill(newer)
                return
            if attempt == 100:
                self._table.send([self._table.shell], 9)


def _join(argv: Iterable[str | bytes]) -> bytes:
    return b" ".join(map(quote, argv))
