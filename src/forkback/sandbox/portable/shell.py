"""Runs jobs through a sandbox's spawner, and keeps reading what they leave in the background."""

import os
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from forkback.sandbox.daemon import jobs
from forkback.sandbox.daemon.jobs import KEPT_OUTPUT, READ_SIZE, SHELL
from forkback.sandbox.daemon.request import Caller
from forkback.sandbox.daemon.tasks import Task
from forkback.sandbox.output import Output
from forkback.sandbox.portable.paths import OutputFilter, Paths
from forkback.sandbox.portable.processes import MARK
from forkback.sandbox.portable.spawner import Spawner
from forkback.sandbox.portable.subreaper import FOURTH
from forkback.sandbox.protocol import Completed, Job, Stream

_LONGEST_ARGUMENT = 100_000
_FROM_DESCRIPTOR = b'eval "$(cat <&%d)" %d<&-' % (FOURTH, FOURTH)


class Streams:
    """What is left of a job whose processes live on."""

    def __init__(self, mark: str, session: int, keys: int | None = None) -> None:
        self.mark, self.session = mark, session
        self.output = Output(0, KEPT_OUTPUT)
        self.keys = keys
        """The way into its terminal, if it has one."""


class Shell:
    def __init__(self, spawner: Spawner, paths: Paths) -> None:
        self._spawner = spawner
        self._table = spawner.table
        self._paths = paths
        self.background: list[Streams] = []

    def new_mark(self) -> dict[str, str]:
        return {MARK: f"{self._spawner.mark}.{os.urandom(4).hex()}"}

    def run(self, job: Job, cwd: bytes, env: dict[str, str], caller: Caller) -> Completed:
        line = self._paths.into_line(os.fsencode(job.line))
        if job.terminal:
            argv = jobs.on_a_terminal(line)
            if pid := self.launch(argv, cwd, env, caller.umask, terminal=True):
                return Completed(0, b"%d\n" % pid)
            return Completed(125, b"It could not be started in %s.\n" % self._paths.outward(cwd))
        older = self._table.tasks()
        with ExitStack() as ours:
            with ExitStack() as theirs:
                # One pipe keeps the two streams in order.
                names: list[Stream] = ["stdout", "stderr"] if caller.on_output else ["stdout"]
                pipes = [_pipe(ours, theirs) for _ in names]
                descriptors = [self._file(theirs, job.stdin), pipes[0][1], pipes[-1][1]]
                if len(line) > _LONGEST_ARGUMENT:
                    descriptors.append(self._file(theirs, line))
                    line = _FROM_DESCRIPTOR
                argv = [SHELL, b"-c", line]
                self._table.shell_lines.add(tuple(map(os.fsdecode, argv)))
                pid = self._spawner.start(
                    descriptors, argv=argv, cwd=cwd, env=env, umask=caller.umask, background=False
                )
            readers = {pipe[0]: name for pipe, name in zip(pipes, names, strict=True)}
            return self._collect(job, caller, readers, older, Streams(env[MARK], pid))

    def launch(
        self, argv: Sequence[bytes], cwd: bytes, env: dict[str, str], umask: int, *, terminal: bool
    ) -> int:
        """Start a program in the background, and give its id, or 0."""
        with ExitStack() as stack:
            reader, writer = _pipe(stack, stack)
            stdin, keys = os.pipe() if terminal else (os.open(os.devnull, os.O_RDONLY), None)
            stack.callback(os.close, stdin)
            if keys is not None:
                os.set_blocking(keys, False)
            request = {"argv": list(argv), "cwd": cwd, "env": env, "umask": umask}
            pid = self._spawner.start([stdin, writer, writer], **request, background=True)
            self._spawner.receive()
            self._keep_reading(Streams(env[MARK], pid, keys), [reader])
        return pid

    def forget_ended(self) -> None:
        """For when no process is left."""
        self._table.shell_lines.clear()
        while self.background:
            if (keys := self.background.pop().keys) is not None:
                os.close(keys)

    def _collect(
        self,
        job: Job,
        caller: Caller,
        readers: dict[int, Stream],
        older: dict[int, Task],
        streams: Streams,
    ) -> Completed:
        output = jobs.output_for(job)
        filters = {each: OutputFilter(self._paths.outward) for each in readers}

        def pass_on(descriptor: int, data: bytes) -> None:
            output.add(data)
            if data and caller.on_output:
                caller.on_output(readers[descriptor], data)

        def receive(descriptor: int) -> bool:
            with suppress(BlockingIOError):
                data = os.read(descriptor, READ_SIZE)
                pass_on(descriptor, filters[descriptor].feed(data))
                return bool(data)
            return True

        status = self._attend(job, caller, list(readers), receive, older)
        held = [each for each in readers if jobs.read_rest(each, receive)]
        for descriptor, each in filters.items():
            pass_on(descriptor, each.flush())
        if held:
            streams.output.add(bytes(output))
            self._keep_reading(streams, held)
        return jobs.completed(job, status, output)

    def _attend(
        self,
        job: Job,
        caller: Caller,
        readers: list[int],
        receive: jobs.Receive,
        older: dict[int, Task],
    ) -> int | None:
        """Read a job's output, and give its status, or None for a timeout."""
        link = self._spawner.link.fileno()
        ready = jobs.read_until_end(job, caller, readers, receive, link)
        if ready == link and (status := self._spawner.receive()) is not None:
            return status
        self._table.kill_newer(older)
        self._spawner.skip_status()
        return None if ready is None else jobs.KILLED if ready == link else jobs.INTERRUPTED

    def _file(self, stack: ExitStack, data: bytes | None) -> int:
        if data is None:
            return stack.enter_context(open(os.devnull, "rb")).fileno()
        with tempfile.TemporaryFile(dir=self._paths.cache) as file:
            file.write(data)
            file.seek(0)
            stack.callback(os.close, descriptor := os.dup(file.fileno()))
        return descriptor

    def _keep_reading(self, streams: Streams, readers: list[int]) -> None:
        self.background.append(streams)
        for reader in map(os.dup, readers):
            threading.Thread(target=_drain, args=(reader, streams.output), daemon=True).start()


def _pipe(reading: ExitStack, writing: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    reading.callback(os.close, reader)
    writing.callback(os.close, writer)
    os.set_blocking(reader, False)
    return reader, writer


def _drain(reader: int, output: Output) -> None:
    os.set_blocking(reader, True)
    while data := os.read(reader, 1 << 20):
        output.add(data)
        time.sleep(0.001)  # So that a background `yes` cannot take over the daemon.
    os.close(reader)
