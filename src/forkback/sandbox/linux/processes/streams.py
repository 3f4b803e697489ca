"""The standard streams of a job, which its shell opens by their names in the container."""

import fcntl
import os
import struct
from contextlib import ExitStack

from forkback.sandbox.child import release_pipes, set_size
from forkback.sandbox.linux.mounts.rootfs import CONTROL
from forkback.sandbox.linux.processes.pipes import Pipes
from forkback.sandbox.output import Output
from forkback.sandbox.process import Size, Stream
from forkback.sandbox.protocol import Job

_UNLOCK_TERMINAL, _GET_TERMINAL_NUMBER = 0x40045431, 0x80045430
_NUMBER = struct.Struct("I")


class NamedStreams:
    """CRIU can reopen a named pipe, but not one that the daemon handed in as a descriptor."""

    def __init__(self, pipes: Pipes, root: int, job: Job) -> None:
        self.name = os.urandom(6).hex()
        self.readers: dict[int, Stream] = {}
        self.keys: int | None = None
        self.stdin = "/dev/null"
        self.redirection = ""
        """What sends the job's output here, in the shell's words."""
        self.files = ExitStack()
        """What the job needs in the control directory for as long as it runs."""
        self._pipes = pipes
        self._names: dict[int, str] = {}
        with ExitStack() as undo:
            undo.callback(self.release, set(), Output(0, 0))
            if job.terminal:
                self._open_terminal(root, job.terminal)
            else:
                self._make_pipes(job)
            undo.pop_all()

    def forget_input(self) -> None:
        """Once the job has opened its input, only `keys` may hold that open."""
        self._pipes.remove(f"{self.name}.keys")

    def release(self, held: set[int], output: Output) -> None:
        """The `held` readers go on being read, as a background process writes to them."""
        self.files.close()
        self.forget_input()
        for reader, name in self._names.items():
            if reader in held:
                self._pipes.keep_reading(name, output.since(0))
            else:
                self._pipes.remove(name)
        terminals = self.readers.keys() - self._names.keys()
        release_pipes(terminals, held & terminals, output)

    def _make_pipes(self, job: Job) -> None:
        if job.interactive:
            both_ends = self._pipes.make(f"{self.name}.keys", os.O_RDWR)
            self.keys = os.open(f"/proc/self/fd/{both_ends}", os.O_WRONLY)
            self.stdin = f"{CONTROL}/{self.name}.keys"
        elif job.stdin is not None:
            self.files.enter_context(self._pipes.file(f"{self.name}-stdin", job.stdin))
            self.stdin = f"{CONTROL}/{self.name}-stdin"
        output = self._make_pipe("stdout", f"{self.name}.out")
        # One pipe keeps the two streams in order.
        errors = self._make_pipe("stderr", f"{self.name}.err") if job.streamed else "&1"
        self.redirection = f">{output} 2>{errors}"

    def _make_pipe(self, stream: Stream, name: str) -> str:
        reader = self._pipes.make(name)
        self.readers[reader], self._names[reader] = stream, name
        return f"{CONTROL}/{name}"

    def _open_terminal(self, root: int, size: Size) -> None:
        """It comes from the container's own /dev/pts, so that programs can find its name."""
        screen = os.open("dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK, dir_fd=root)
        self.readers[screen] = "stdout"
        fcntl.ioctl(screen, _UNLOCK_TERMINAL, _NUMBER.pack(0))
        (number,) = _NUMBER.unpack(fcntl.ioctl(screen, _GET_TERMINAL_NUMBER, _NUMBER.pack(0)))
        set_size(screen, size)
        self.keys, self.stdin = os.dup(screen), f"/dev/pts/{number}"
        self.redirection = f"<>{self.stdin} >&0 2>&0"
