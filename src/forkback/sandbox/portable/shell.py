"""Starts jobs through a sandbox's spawner, and keeps reading what they leave in the background."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from forkback.sandbox.child import KEPT_OUTPUT, keep_reading, release_pipes
from forkback.sandbox.daemon.jobs import SHELL, LocalChild, on_a_terminal
from forkback.sandbox.file_server import pack, unpack
from forkback.sandbox.host import LONGEST_ARGUMENT, Streams, file_with
from forkback.sandbox.output import Output
from forkback.sandbox.portable.paths import OutputFilter, Paths
from forkback.sandbox.portable.processes import MARK
from forkback.sandbox.portable.spawner import Spawner
from forkback.sandbox.portable.subreaper import FOURTH, Command
from forkback.sandbox.process import NOT_STARTED_STATUS, Stream
from forkback.sandbox.protocol import Job

_FROM_DESCRIPTOR = b'eval "$(cat <&%d)" %d<&-' % (FOURTH, FOURTH)


class Leftover(NamedTuple):
    """What is left of a job whose processes live on."""

    mark: str
    session: int
    output: Output
    keys: int | None = None
    """The way into its terminal, if it has one."""


class Shell:
    def __init__(self, spawner: Spawner, paths: Paths) -> None:
        self._spawner = spawner
        self._paths = paths
        self.background: list[Leftover] = []

    def new_mark(self) -> dict[str, str]:
        return {MARK: f"{self._spawner.mark}.{os.urandom(4).hex()}"}

    def start(self, job: Job, cwd: bytes, env: dict[str, str], umask: int) -> LocalChild:
        line = self._paths.into_line(os.fsencode(job.line))
        stdin, scratch = job.stdin, self._paths.cache
        if job.detached:
            pid = self.launch(Command(on_a_terminal(line), cwd, env, umask), terminal=True)
            line = b"echo %d" % pid if pid else b"exit %d" % NOT_STARTED_STATUS
        if job.serves_files:  # The path is translated, and the content never is.
            verb, path, *rest = unpack(stdin or b"")
            stdin = pack((verb, self._paths.inward(path), *rest))
        streams = Streams(
            stdin,
            interactive=job.interactive,
            apart=job.streamed,
            terminal=job.terminal,
            scratch=scratch,
        )
        if len(line) > LONGEST_ARGUMENT:
            streams.theirs.append(file_with(line, scratch))
            line = _FROM_DESCRIPTOR
        argv = [] if job.serves_files else [SHELL, b"-c", line]
        self._spawner.table.shell_lines.add(tuple(map(os.fsdecode, argv)))
        # Someone at a terminal waits to see each key echoed, so there nothing is held back.
        filters = {
            stream: OutputFilter(self._paths.outward, holds_back=not job.terminal)
            for stream in streams.readers.values()
            if not job.serves_files
        }
        child = _Child(self._spawner, streams, filters, partial(self._keep, env[MARK]))
        child.session = self._spawner.start(
            streams, child.status_pipe, Command(argv, cwd, env, umask)
        )
        return child

    def launch(self, command: Command, *, terminal: bool) -> int:
        """Start a program in the background, and give its id, or 0."""
        streams, output = Streams(interactive=terminal), Output(0, KEPT_OUTPUT)
        pid = self._spawner.start(streams, os.open(os.devnull, os.O_WRONLY), command)
        if streams.keys is not None:
            os.set_blocking(streams.keys, False)
        for reader in streams.readers:
            keep_reading(reader, output)
        self.background.append(Leftover(command.env[MARK], pid, output, streams.keys))
        return pid

    def forget_ended(self) -> None:
        """Call this when no process is left."""
        self._spawner.table.shell_lines.clear()
        while self.background:
            if (keys := self.background.pop().keys) is not None:
                os.close(keys)

    def _keep(self, mark: str, child: LocalChild) -> None:
        self.background.append(Leftover(mark, child.session, child.latest))


class _Child(LocalChild):
    def __init__(
        self,
        spawner: Spawner,
        streams: Streams,
        filters: dict[Stream, OutputFilter],
        on_leftover: Callable[[LocalChild], None],
    ) -> None:
        ended, self.status_pipe = os.pipe()
        super().__init__(spawner.table, streams.readers, ended, streams.keys)
        self._spawner = spawner
        self._filters = filters
        self._on_leftover = on_leftover

    def kill(self) -> None:
        if self.status is None:
            super().kill()
            self._spawner.resume()

    def _emit(self, stream: Stream, data: bytes) -> None:
        translator = self._filters.get(stream)
        super()._emit(stream, translator.feed(data) if translator else data)

    def _flush(self) -> None:
        for stream, translator in self._filters.items():
            super()._emit(stream, translator.flush())

    def _release(self, held: set[int]) -> None:
        release_pipes({*self._readers, self._ended}, held, self.latest)
        if held:
            self._on_leftover(self)
