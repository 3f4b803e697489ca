"""A branch's sandbox at a vendor. It rents a machine for the first job, not for a fork."""

import threading

from forkback.errors import ForkbackError, UsageError
from forkback.notices import Notice, Notices
from forkback.sandbox.protocol import Capabilities, Captured, Job, Sandbox, before_start
from forkback.sandbox.remote.guest.wire import as_bytes
from forkback.sandbox.remote.mirror import BackgroundProcess
from forkback.sandbox.remote.process import RemoteProcess
from forkback.sandbox.remote.rental import Rental, Site
from forkback.snapshot.snapshot import ProcessRecord

CAPABILITIES = Capabilities(
    memory=False,
    records_processes=False,
    own_ports=True,
    own_paths=True,
    forwards_ports=False,
    logs_connections=False,
)


class RemoteSandbox(Sandbox):
    def __init__(self, site: Site) -> None:
        super().__init__(CAPABILITIES)
        self._site = site
        self._name = site.fleet.name
        self._lock = threading.RLock()
        self._notices: list[Notice] = []
        self.rental: Rental | None = None

    def spawn(self, at: bytes, job: Job) -> RemoteProcess:
        with self._lock:
            with before_start():
                self._check_supported(self._site.store.snapshot(at), job)
                rental = self._started(at, job)
            return rental.spawn(job)

    def capture(self, at: bytes) -> Captured:
        with self._lock:
            rental = self._live(at)
            captured = rental.capture() if rental else Captured(at)
            notices, self._notices = self._notices, []
            return Captured(captured.snapshot, (*notices, *captured.notices))

    def update(self, at: bytes, target: bytes) -> Captured:
        with self._lock:
            rental = self._live(at)
            if rental and rental.state.disk == self._site.store.snapshot(target).disk:
                rental.push(target)
            elif rental:
                if rental.pids:
                    text = "The background processes ended, as the disk changed."
                    self._notices.append(Notice("processes-ended", text))
                self.drop()
            return self.capture(target)

    def wake(self, at: bytes, *, strict: bool = False) -> Notices:
        if not self._site.store.snapshot(at).processes:
            return ()
        problem = f"The background processes cannot be restored under {self._name}."
        if strict:
            raise ForkbackError(f"{problem} Use the driver that recorded them.")
        return (Notice("processes-not-back", problem),)

    def processes(self, at: bytes) -> tuple[ProcessRecord, ...]:
        return tuple(
            ProcessRecord(
                each.pid,
                each.parent,
                tuple(map(as_bytes, each.argv)),
                holds_terminal=each.has_terminal,
            )
            for each in self._background_processes(at)
        )

    def parked(self, at: bytes) -> tuple[ProcessRecord, ...]:
        return ()

    def read_process(self, at: bytes, pid: int) -> bytes:
        rental, process = self._find(at, pid)
        return rental.link.tell("processes.talk", job=process.job)

    def write_process(self, at: bytes, pid: int, text: bytes) -> bytes:
        rental, process = self._find(at, pid)
        if not process.has_terminal:
            raise UsageError(f"Process {pid} has no terminal. Start it with start_process.")
        return rental.link.tell("processes.talk", text, job=process.job)

    def stop_process(self, at: bytes, pid: int) -> None:
        self._find(at, pid)[0].link.tell("processes.stop", pid=pid)

    def park(self) -> Notices:
        had_processes = self.rental and self.rental.pids
        self.drop()
        text = "The background processes ended, and will not come back."
        return (Notice("processes-ended", text),) if had_processes else ()

    def drop(self) -> None:
        rental, self.rental = self.rental, None
        if rental:
            rental.end()

    def _live(self, at: bytes) -> Rental | None:
        """The rental, unless the branch has moved or the vendor has ended the machine."""
        if self.rental and self.rental.at != at:
            self.drop()
        if self.rental and not self.rental.is_alive():
            self.drop()
            self._notices.append(
                Notice(
                    "machine-ended",
                    f"The machine was ended by {self._name}, with its processes and whatever was "
                    "written since the last step. The branch goes on from that step.",
                )
            )
        return self.rental

    def _started(self, at: bytes, job: Job) -> Rental:
        offline = not (job.network and self._site.store.snapshot(at).permissions.hosts)
        rental = self.rental = self._live(at) or Rental(self._site, at, offline=offline)
        if offline and not rental.offline:
            raise UsageError(f"A running {self._name} sandbox cannot go offline. Use a fork.")
        return rental

    def _background_processes(self, at: bytes) -> list[BackgroundProcess]:
        rental = self.rental
        if rental and rental.at == at and rental.is_alive():
            return rental.link.ask(list[BackgroundProcess], "processes.listing")[0]
        return []

    def _find(self, at: bytes, pid: int) -> tuple[Rental, BackgroundProcess]:
        for process in self._background_processes(at):
            if process.pid == pid and self.rental:
                return self.rental, process
        raise UsageError(f"No background process has the id {pid}. List them to see their ids.")
