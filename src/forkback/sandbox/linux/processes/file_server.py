"""The daemon's end of a file server, which a container's init forks for each call."""

import os
import signal

from forkback.sandbox.child import release_pipes
from forkback.sandbox.daemon.jobs import LocalChild
from forkback.sandbox.host import Streams
from forkback.sandbox.linux.container import Container
from forkback.sandbox.linux.init import Init
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.link import Descriptors
from forkback.snapshot import owners
from forkback.snapshot.snapshot import User


class FileServer(LocalChild):
    """It needs no program in the sandbox, and it is not among the sandbox's processes."""

    def __init__(
        self,
        container: Container,
        call: bytes | None,
        umask: int,
        largest_file: int | None,
        user: User | None,
    ) -> None:
        streams = Streams(call, scratch=f"/proc/self/fd/{container.control}")
        ended, status_pipe = os.pipe()
        super().__init__(container.table, streams.readers, ended)
        self.is_latest = False
        ids = [user.uid, user.gid, *user.groups] if user and (IS_ROOT or owners.are_real()) else []
        try:
            pipes = Descriptors([*streams.theirs[:2], status_pipe])
            self._pid = container.ask(Init.serve_files, umask, largest_file, ids, pipes)
        except BaseException:
            self._release(set())
            raise
        finally:
            streams.close_theirs()
            os.close(status_pipe)

    def kill(self) -> None:
        if self.status is None:
            self._table.send([self._pid], signal.SIGKILL)

    def _release(self, held: set[int]) -> None:
        release_pipes({*self._readers, self._ended}, set(), self.latest)
