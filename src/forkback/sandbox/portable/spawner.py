"""The daemon's end of a sandbox's subreaper and spawner."""

import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from forkback.errors import ForkbackError
from forkback.sandbox.child import readable
from forkback.sandbox.host import Streams
from forkback.sandbox.portable.processes import ProcessTable, mark_of_store
from forkback.sandbox.portable.subreaper import NUMBER, VERSION, Command, Confinement

_LAUNCH = (
    "import sys; sys.path += sys.argv[1:-1]; "
    "from forkback.sandbox.portable.subreaper import main; main()"
)


class Spawner:
    def __init__(self, confinement: Confinement, store_path: str) -> None:
        self._link, theirs = socket.socketpair()
        self.mark = mark_of_store(store_path) + os.urandom(8).hex()
        with theirs:
            self._subreaper = subprocess.Popen(
                [sys.executable, "-ISc", _LAUNCH, *sys.path, self.mark],
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                bufsize=0,
                cwd="/",
                start_new_session=True,
            )
        self.table = ProcessTable(self._subreaper.pid, self.mark, adopts=sys.platform == "linux")
        self._told: set[int] = set()
        self._send(confinement)
        if not (pid := self._receive()):
            self.close()
            raise ForkbackError("The sandbox could not be confined. See the store's daemon.log.")
        self.table.spawner = pid

    @property
    def is_alive(self) -> bool:
        """It says nothing unasked, so a readable link means that it has gone."""
        return self._subreaper.poll() is None and not readable([self._link.fileno()], 0)

    def start(self, streams: Streams, status_pipe: int, command: Command) -> int:
        """Give the id of a new process, or 0. It takes over the pipe for the exit status."""
        self.resume()
        self._send(command, [status_pipe, *streams.theirs])
        os.close(status_pipe)
        streams.close_theirs()
        if pid := self._receive():
            self.table.sessions.add(pid)
            self.tell_sessions()
        return pid

    def resume(self) -> None:
        """A command may have stopped the spawner, which would then never answer."""
        if self.table.spawner and self.is_alive:
            self.table.send([self.table.spawner], signal.SIGCONT)

    def tell_sessions(self) -> None:
        """Where orphans cannot be adopted, this is how the subreaper would find them."""
        if (sessions := set(self.table.sessions)) != self._told and self._subreaper.stdin:
            self._told = sessions
            with suppress(OSError):
                self._subreaper.stdin.write(" ".join(map(str, sessions)).encode() + b"\n")

    def close(self) -> None:
        """End every process of the sandbox."""
        self.table.spawner = 0
        self._subreaper.poll()  # If it was killed, the table must look for them elsewhere.
        self.table.kill(list)
        self._link.close()
        self._subreaper.kill()
        self._subreaper.communicate()

    def _receive(self) -> int:
        """It gives 0 once the spawner has been killed."""
        with suppress(ConnectionError):
            if len(data := self._link.recv(NUMBER.size, socket.MSG_WAITALL)) == NUMBER.size:
                return int(NUMBER.unpack(data)[0])
        return 0

    def _send(self, message: Confinement | Command, descriptors: Sequence[int] = ()) -> None:
        data = marshal.dumps((VERSION, *message))
        with suppress(ConnectionError):
            if descriptors:
                socket.send_fds(self._link, [NUMBER.pack(len(data))], descriptors)
            self._link.sendall(data if descriptors else NUMBER.pack(len(data)) + data)
