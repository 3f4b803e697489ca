"""The daemon's end of a sandbox's subreaper and spawner."""

import marshal
import os
import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from forkback.errors import ForkbackError
from forkback.sandbox.portable.processes import ProcessTable, mark_of_store
from forkback.sandbox.portable.subreaper import NUMBER

_LAUNCH = (
    "import sys; sys.path += sys.argv[1:-1]; "
    "from forkback.sandbox.portable.subreaper import main; main()"
)


class Spawner:
    def __init__(self, confinement: Mapping[str, object], store_path: str) -> None:
        self.link, theirs = socket.socketpair()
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
        if not (pid := self.receive()):
            self.close()
            raise ForkbackError("The sandbox could not be confined. See the store's daemon.log.")
        self.table.spawner = pid

    @property
    def is_alive(self) -> bool:
        """Only between jobs, when it has nothing to say."""
        poller = select.poll()
        poller.register(self.link, select.POLLIN)
        return self._subreaper.poll() is None and not poller.poll(0)

    def start(self, descriptors: Sequence[int], **request: object) -> int:
        """Give the id of a new process, or 0. `receive` then gives its status."""
        self._send(request, descriptors)
        if pid := self.receive() or 0:
            self.table.sessions.add(pid)
            self.tell_sessions()
        return pid

    def receive(self) -> int | None:
        """None once it has been killed."""
        with suppress(ConnectionError):
            if len(data := self.link.recv(NUMBER.size, socket.MSG_WAITALL)) == NUMBER.size:
                return int(NUMBER.unpack(data)[0])
        return None

    def skip_status(self) -> None:
        """For a job that was killed. A spawner that it had stopped would never answer."""
        self.link.settimeout(2.0)
        try:
            self.receive()
        except TimeoutError:
            self.link.shutdown(socket.SHUT_RDWR)
        self.link.settimeout(None)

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
        self.link.close()
        self._subreaper.kill()
        self._subreaper.communicate()

    def _send(self, message: Mapping[str, object], descriptors: Sequence[int] = ()) -> None:
        data = marshal.dumps(dict(message))
        with suppress(ConnectionError):
            if descriptors:
                socket.send_fds(self.link, [NUMBER.pack(len(data))], descriptors)
            self.link.sendall(data if descriptors else NUMBER.pack(len(data)) + data)
