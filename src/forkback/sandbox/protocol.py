"""What a branch needs from the place where its commands run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from socket import socket
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from forkback.errors import ForkbackError, UsageError
from forkback.notices import Notice, Notices
from forkback.sandbox.process import OUTPUT_LIMIT, Completed, OnOutput, Process, Size, Supervisor
from forkback.snapshot.snapshot import ProcessRecord, Snapshot, refuse_base_image
from forkback.trace.permissions import Permissions

if TYPE_CHECKING:
    from forkback.sandbox.files import Files

TEMPORARY = "/tmp/forkback"
"""What a branch's own temporary directory goes by, under every driver."""
SCRATCH = "FORKBACK_SCRATCH"
"""The variable that names a job's scratch directory."""
ENTER_NEAREST = 'to=%s; until cd "${to:-/}" 2>/dev/null; do to=${to%%/*}; done; unset OLDPWD; '
"""The start of a line that goes to a directory, or to the nearest above it that the branch has."""

_UNATTENDED = {
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",  # Git then keeps the message that it proposes, and refuses an empty one.
    "GIT_SEQUENCE_EDITOR": "true",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
}
NOT_STARTED = "The command was not started."
"""A note on an error, which tells that its command is known not to have run."""


@contextmanager
def before_start() -> Iterator[None]:
    """Wrap whatever prepares a sandbox for a command, so that its errors get that note."""
    try:
        yield
    except ForkbackError as error:
        error.add_note(NOT_STARTED)
        raise


class Capabilities(Struct, frozen=True, kw_only=True):
    """What a driver can do. Callers ask this, and never for a driver's name."""

    memory: bool
    """A fork's processes can be restored with their memory."""
    records_processes: bool
    """A snapshot lists the processes that were running."""
    own_ports: bool
    """Two branches can listen on the same port."""
    own_paths: bool
    """Commands find the workspace at its own path, so nothing is translated."""
    forwards_ports: bool
    """The host can connect to a branch's ports."""
    logs_connections: bool
    """Every connection to the outside is recorded in its step."""
    shared: bool = False
    """Every program that opens the store reaches the same sandbox for a branch."""
    images: bool = False
    """A branch's root can be a container image, and a job can name its user."""


class Job(Struct, frozen=True):
    """A shell line to run."""

    line: str
    cwd: str | None = None
    """The workspace by default."""
    env: dict[str, str] = {}
    """Added to the host's harmless variables."""
    stdin: bytes | None = None
    timeout: float | None = None
    output_limit: int = OUTPUT_LIMIT
    """Past this many bytes, the middle of the output is cut and the cut is stated in it."""
    network: bool = True
    streamed: bool = False
    """Its output is wanted as it comes, with the two streams apart."""
    concurrent: bool = False
    """Other shell lines may start while it runs. This costs a millisecond or two."""
    interactive: bool = False
    """Its input comes from `Process.write`, in place of `stdin`."""
    terminal: Size | None = None
    """Run it on a terminal of this size, which is then its input and its one output stream."""
    detached: bool = False
    """Start it in the background, on a terminal in the sandbox. The output is its process id."""
    serves_files: bool = False
    """Run Forkback's file server in place of the line. `stdin` is the call."""
    job_control: bool = False
    """It is an interactive shell, and what it starts with `&` is a background process."""
    starts_servers: bool = False
    """It is an agent, and a command of its own that listens on a port is a background process."""
    model_hosts: tuple[str, ...] = ()
    """While it runs, these are open whatever the permissions say, and are left out of the log."""
    scratch: bool = False
    """Name a directory in `$FORKBACK_SCRATCH` that all jobs can write, and no snapshot holds."""
    logins: dict[str, str] = {}
    """Copies in the scratch directory, each with the user's file that it renews as the job ends."""
    user: str | None = None
    """USER or USER:GROUP, by name or number. By default an image's USER, or else the caller."""

    @property
    def variables(self) -> dict[str, str]:
        """`env`, and for a job with no terminal, what keeps programs from waiting for a person."""
        return self.env if self.terminal or self.detached else _UNATTENDED | self.env

    @property
    def is_exclusive(self) -> bool:
        """Whether a driver may make the next shell line wait for its exit."""
        return not (self.concurrent or self.interactive or self.terminal or self.serves_files)

    def check(self) -> None:
        if self.timeout is not None and not 0 < self.timeout < float("inf"):
            raise UsageError(f"A timeout is a number of seconds above zero, not {self.timeout}.")
        for name in self.env:
            if not (name.isascii() and name.isidentifier()):
                raise UsageError(f"{name!r} cannot name a variable. Use letters, digits and '_'.")
        for text in (self.line, self.cwd or "", self.user or "", *self.env.values()):
            if "\0" in text or text.encode(errors="ignore").decode() != text:
                raise UsageError(
                    f"{text[:80]!r} holds a zero byte or is not UTF-8. In a shell line, write such "
                    r"bytes as $'\xff'."
                )


class Captured(Struct, frozen=True):
    snapshot: bytes
    notices: tuple[Notice, ...] = ()
    connections: tuple[str, ...] = ()


class Check(Struct, frozen=True):
    """One line of `doctor`."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


class Sandbox(ABC):
    """The files and processes of one branch. It starts on demand and is thread-safe.

    `at` is the id of the snapshot at the branch's head. A sandbox that is already running carries
    on from where it is, so whoever moves a branch by other means calls `drop` first.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.watcher: Callable[[Job], OnOutput] | None = None
        """Gives where the output of a shell line goes as it comes, if `run` is told of no place."""
        self._supervisor = Supervisor()

    def run(self, at: bytes, job: Job, on_output: OnOutput | None = None) -> Completed:
        """Spawn a job, and wait for its end or its timeout."""
        job.check()
        spawn = partial(self.spawn, at, replace(job, streamed=on_output is not None))
        if (watcher := self.watcher) and not (on_output or job.serves_files):
            on_output = watcher(job)
        return self._supervisor.run(spawn, job.timeout, job.output_limit, on_output)

    def interrupt(self) -> None:
        """End whatever `run` is waiting for, with all that it started."""
        self._supervisor.interrupt()

    def files(self, at: bytes, user: str | None = None) -> "Files":
        from forkback.sandbox.files import REPLY_LIMIT, TIMEOUT, Files  # `exec` has no use for it.

        server = Job("", timeout=TIMEOUT, output_limit=REPLY_LIMIT, serves_files=True, user=user)
        return Files(
            lambda call: self.run(at, replace(server, stdin=call)),
            lambda line: self.run(at, Job(line, timeout=TIMEOUT, user=user)),
        )

    def _check_supported(self, snapshot: Snapshot, job: Job) -> None:
        if not self.capabilities.images:
            refuse_base_image(snapshot)
            if job.user is not None:
                raise UsageError("Only the linux driver can run a command as another user.")

    @abstractmethod
    def spawn(self, at: bytes, job: Job) -> Process:
        """Start a job. It may first wait for an exclusive one. The caller closes the process."""

    @abstractmethod
    def capture(self, at: bytes) -> Captured:
        """Store the present state, even while a job runs. With no change, the snapshot is `at`."""

    def peek(self, at: bytes) -> bytes:
        """A digest of the workspace as it is now, or nothing if it is as last captured.

        It neither stops nor dumps any process. A driver that cannot tell cheaply gives nothing.
        """
        return b""

    @abstractmethod
    def update(self, at: bytes, target: bytes) -> Captured:
        """Change the files from `at`, just captured, to `target`, keep processes, and capture."""

    def files_in_use(self, at: bytes) -> tuple[bytes, ...]:
        """The files that its processes write to. Only those outside the workspace are absolute.

        A driver that cannot tell gives none.
        """
        return ()

    @abstractmethod
    def wake(self, at: bytes, *, strict: bool = False) -> Notices:
        """Bring back the snapshot's processes now, not at the next job, and say how that went.

        With `strict`, it is an error if they cannot be restored with their memory.
        """

    @abstractmethod
    def processes(self, at: bytes) -> tuple[ProcessRecord, ...]:
        """The background processes, woken if need be."""

    @abstractmethod
    def parked(self, at: bytes) -> tuple[ProcessRecord, ...]:
        """The processes that the next job would wake. It starts nothing."""

    @abstractmethod
    def read_process(self, at: bytes, pid: int) -> bytes:
        """The latest output of a background process."""

    @abstractmethod
    def write_process(self, at: bytes, pid: int, text: bytes) -> bytes:
        """Type into the terminal of a background process, and give what it prints in reply."""

    @abstractmethod
    def stop_process(self, at: bytes, pid: int) -> None:
        """End a background process and its descendants."""

    def has_jobs(self) -> bool:
        """Whether any program is running a job in it, if the driver's sandboxes are `shared`."""
        return False

    def end_jobs(self) -> None:
        """Kill the jobs that `has_jobs` counts, and leave the background processes running."""
        return

    def ports(self) -> tuple[int, ...]:
        """The TCP ports on which its processes listen, for `connect`. It starts nothing."""
        return ()

    def connect(self, at: bytes, port: int) -> socket:
        """A connection to a port on the sandbox's loopback, if the driver `forwards_ports`."""
        raise NotImplementedError

    @abstractmethod
    def park(self) -> Notices:
        """As `drop`, once the last capture's memory is stored. It says if memory was lost."""

    @abstractmethod
    def drop(self) -> None:
        """End the processes, running jobs too, and forget whatever was not captured."""


class Driver(Protocol):
    """All the sandboxes of one store. Each obeys the permissions in the snapshot it is at."""

    name: str
    capabilities: Capabilities

    def unenforced(self, permissions: Permissions) -> tuple[str, ...]:
        """Each stated permission that would not hold here, as "memory, as there is no cgroup"."""

    def sandbox(self, name: str) -> Sandbox: ...

    def warm_up(self) -> None:
        """Begin what the first sandbox will need, if that costs nothing, and return at once."""

    def running(self) -> dict[str, tuple[ProcessRecord, ...]]:
        """The live processes of each sandbox that has any."""

    def snapshots_in_use(self) -> set[bytes]:
        """The snapshots that `gc` must keep, even if no commit names them."""

    def trim(self, keep: Collection[bytes]) -> None:
        """Free whatever is cached for snapshots other than these."""

    def diagnose(self) -> list[Check]:
        """What works here. It includes a check named "captured" and one named "enforced"."""

    def shut_down(self) -> None:
        """End every sandbox and helper process of the store."""

    def close(self) -> None:
        """Let go. Sandboxes with live processes carry on."""
