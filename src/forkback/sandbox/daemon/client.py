"""A local driver, as a Repo sees it: a client of the store's daemon, started on demand."""

import os
import socket
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from typing import TypeVar

from msgspec.structs import replace

from forkback import settings
from forkback.errors import ForkbackError
from forkback.notices import Notices
from forkback.sandbox.child import READ_SIZE, Input, readable
from forkback.sandbox.daemon import messages
from forkback.sandbox.daemon.freshness import origin
from forkback.sandbox.daemon.messages import VERSION, Failure, Greeting, Leave, Request
from forkback.sandbox.daemon.request import Context, Unsaved
from forkback.sandbox.daemon.spawning import start_daemon
from forkback.sandbox.daemon.wire import OTHER_VERSION, Wire, read_key, socket_address
from forkback.sandbox.environment import harmless_variables, host_proxies, raw_variables
from forkback.sandbox.process import Chunk, Exit, Process, Size
from forkback.sandbox.protocol import Capabilities, Captured, Check, Job, Sandbox, before_start
from forkback.snapshot.snapshot import ProcessRecord, refuse_base_image
from forkback.snapshot.store import Store

_T = TypeVar("_T")


class DaemonDriver:
    name: str
    """It is also the name of the package whose `launch.main` becomes the daemon."""
    capabilities: Capabilities
    packages: tuple[str, ...] = (
        "forkback",
        "msgspec",
        "zstandard",
        "pyfastcdc",
        "typing_extensions",
    )
    """The packages that the daemon imports. It starts without `site`, so it is told their paths."""

    def __init__(self, store: Store, workspace: str) -> None:
        self.store = store
        self._workspace = workspace
        self._idle: list[Wire] = []
        self._sandboxes: dict[str, DaemonSandbox] = {}
        self._warming: threading.Thread | None = None

    def sandbox(self, name: str) -> "DaemonSandbox":
        return self._sandboxes.get(name) or self._sandboxes.setdefault(
            name, DaemonSandbox(self, name)
        )

    def warm_up(self) -> None:
        def start() -> None:
            with suppress(ForkbackError, OSError):  # The first request will meet the same fault.
                self._idle.append(self._start())

        if not (self._idle or self._warming):
            self._warming = threading.Thread(target=start)
            self._warming.start()

    def running(self) -> dict[str, tuple[ProcessRecord, ...]]:
        return self.ask_if_up(messages.ListRunning()) or {}

    def snapshots_in_use(self) -> set[bytes]:
        return self.ask_if_up(messages.ListSnapshots()) or set()

    def trim(self, keep: Collection[bytes]) -> None:
        if os.path.exists(f"{self.store.path}/cache"):
            self.ask(messages.Trim(set(keep)))

    def diagnose(self) -> list[Check]:
        try:
            return self.ask(messages.Diagnose(_context()))
        except ForkbackError as error:
            return [Check("sandbox", "failed", str(error))]

    def shut_down(self) -> None:
        self.close()
        shut_down(self.store.path)

    def close(self) -> None:
        if self._warming:
            self._warming.join()
        while self._idle:
            self._idle.pop().socket.close()

    def ask(self, request: Request[_T]) -> _T:
        with self.connection() as wire:
            return wire.ask(request)

    def ask_if_up(self, request: Request[_T]) -> _T | None:
        """None if no daemon runs. That of any driver will do, as there is only one at a time."""
        if not (wire := self._reuse() or _connect(self.store.path)):
            return None
        with self._borrowed(wire):
            return wire.ask(request)

    def hint(self, message: messages.Expect) -> None:
        """Send it only if a connection is open already, as it is not worth making one."""
        if wire := self._reuse():
            with suppress(ForkbackError, OSError), self._borrowed(wire):
                wire.send(message)

    def connection(self) -> AbstractContextManager[Wire]:
        """Borrow a connection to this driver's daemon, which is started if need be."""
        wire = self._reuse() or _connect(self.store.path)
        while not (wire and wire.driver == self.name):
            if wire:
                _dismiss(wire, Leave("none"))
            wire = self._start()
        return self._borrowed(wire)

    @contextmanager
    def _borrowed(self, wire: Wire) -> Iterator[Wire]:
        try:
            yield wire
        except BaseException as error:
            wire.socket.close()  # The daemon takes this as an interrupt.
            if isinstance(error, EOFError | ConnectionError):
                raise _daemon_ended(self.store.path) from None
            raise
        self._idle.append(wire)

    def _reuse(self) -> Wire | None:
        with suppress(IndexError):
            while wire := self._idle.pop():
                try:
                    wire.socket.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
                except BlockingIOError:
                    return wire
                except OSError:
                    pass
                wire.socket.close()
        return None

    def _start(self) -> Wire:
        path = self.store.path
        with self.store.locks.hold("keeper-start"):
            if wire := _connect(path):
                return wire
            start_daemon(self.store, self._workspace, self.name, self.packages)
            if wire := _connect(path):
                return wire
        raise _daemon_ended(path)


class DaemonSandbox(Sandbox):
    def __init__(self, driver: DaemonDriver, name: str) -> None:
        super().__init__(driver.capabilities)
        self._driver = driver
        self._name = name

    def spawn(self, at: bytes, job: Job) -> "_RelayedProcess":
        with ExitStack() as stack:
            with before_start():  # A daemon that dies here gives an EOFError, which gets no note.
                self._check_supported(self._driver.store.snapshot(at), job)
                wire = stack.enter_context(self._driver.connection())
                has_input = wire.ask(messages.Spawn(*self._waking(at), job))
            keys = wire.receive_descriptor() if has_input else None
            return _RelayedProcess(wire, Input(keys), stack.pop_all())

    def capture(self, at: bytes) -> Captured:
        captured = self._driver.ask_if_up(messages.Capture(self._name, at))
        return captured or Unsaved(self._driver.store).get(self._name, at) or Captured(at)

    def peek(self, at: bytes) -> bytes:
        return self._driver.ask_if_up(messages.Peek(self._name, at)) or b""

    def update(self, at: bytes, target: bytes) -> Captured:
        if self._driver.store.snapshot(at).processes or self.has_jobs():
            return self._driver.ask(messages.Update(*self._waking(at), target))
        self.drop()
        return Captured(target)

    def files_in_use(self, at: bytes) -> tuple[bytes, ...]:
        if self._driver.store.snapshot(at).processes or self.has_jobs():
            return self._driver.ask(messages.ListFilesInUse(*self._waking(at)))
        return ()

    def wake(self, at: bytes, *, strict: bool = False) -> Notices:
        if not self._driver.store.snapshot(at).processes:
            self._driver.hint(messages.Expect(self._name, at))
            return ()
        return self._driver.ask(messages.Wake(*self._waking(at), strict))

    def processes(self, at: bytes) -> tuple[ProcessRecord, ...]:
        return self._driver.ask(messages.ListProcesses(*self._waking(at)))

    def parked(self, at: bytes) -> tuple[ProcessRecord, ...]:
        store = self._driver.store
        left_over = Unsaved(store).get(self._name, at) or Captured(at)
        processes = store.snapshot(left_over.snapshot).processes
        return () if processes and self.is_up() else processes

    def is_up(self) -> bool:
        return bool(self._driver.ask_if_up(messages.IsUp(self._name)))

    def has_jobs(self) -> bool:
        return bool(self._driver.ask_if_up(messages.HasJobs(self._name)))

    def end_jobs(self) -> None:
        self._driver.ask_if_up(messages.EndJobs(self._name))

    def read_process(self, at: bytes, pid: int) -> bytes:
        return self._driver.ask(messages.ReadProcess(*self._waking(at), pid))

    def write_process(self, at: bytes, pid: int, text: bytes) -> bytes:
        return self._driver.ask(messages.WriteProcess(*self._waking(at), pid, text))

    def stop_process(self, at: bytes, pid: int) -> None:
        self._driver.ask(messages.StopProcess(*self._waking(at), pid))

    def ports(self) -> tuple[int, ...]:
        return self._driver.ask_if_up(messages.ListPorts(self._name)) or ()

    def connect(self, at: bytes, port: int) -> socket.socket:
        with self._driver.connection() as wire:
            wire.ask(messages.Connect(*self._waking(at), port))
            return socket.socket(fileno=wire.receive_descriptor())

    def park(self) -> Notices:
        notices = self._driver.ask_if_up(messages.Park(self._name))
        if notices is None:
            Unsaved(self._driver.store).remove(self._name)
        return notices or ()

    def drop(self) -> None:
        if self._driver.ask_if_up(messages.Drop(self._name)) is None:
            Unsaved(self._driver.store).remove(self._name)

    def _waking(self, at: bytes) -> tuple[str, bytes, Context]:
        """The first fields of a `WakingRequest`."""
        snapshot = self._driver.store.snapshot(at)
        if not self.capabilities.images:
            refuse_base_image(snapshot)
        return self._name, at, _context(snapshot.permissions.env or ())


class _RelayedProcess(Process):
    """A job whose output the daemon passes on. Its input goes to it directly."""

    def __init__(self, wire: Wire, keys: Input, borrowed: ExitStack) -> None:
        """`borrowed` gives the connection back to the driver, or closes it on an error."""
        self._wire = wire
        self._keys = keys
        self._borrowed = borrowed
        self._sending = threading.Lock()
        self._is_over = False
        self._exit: Exit | None = None

    def read(self, timeout: float | None = None) -> Chunk | Exit | None:
        if self._exit:  # The connection may be serving another request by now.
            return self._exit
        if timeout is not None and not readable([self._wire.socket.fileno()], timeout):
            return None
        try:
            event: Chunk | Exit = self._wire.receive(Chunk | Exit)
        except BaseException:
            self._abandon()
            with self._borrowed:
                raise
        if isinstance(event, Exit):
            with self._sending:
                self._is_over, self._exit = True, event
            self._borrowed.close()
        return event

    def write(self, data: bytes) -> None:
        self._keys.write(data)

    def resize(self, size: Size) -> None:
        self._keys.resize(size)

    def signal(self, number: int) -> None:
        self._signal(number)

    def kill(self) -> None:
        self._signal(None)

    def close(self) -> None:
        self._keys.close()
        if not self._is_over:
            self.kill()
            with suppress(ForkbackError):
                while not isinstance(self.read(), Exit):
                    pass

    def _signal(self, number: int | None) -> None:
        with self._sending, suppress(OSError):
            if not self._is_over:
                self._wire.send(messages.Signal(number))

    def _abandon(self) -> None:
        """Wait until the daemon has ended the job. A message may be half read, so parse none."""
        with self._sending, suppress(OSError):
            self._is_over = True
            self._wire.socket.shutdown(socket.SHUT_WR)
            while self._wire.socket.recv(READ_SIZE):
                pass


def knock(store_path: str) -> None:
    """Rouse a store's daemon if it rests, without waiting for an answer."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as end, socket_address(store_path) as at:
        end.connect(at)


def shut_down(store_path: str) -> None:
    """End a store's daemon and all its sandboxes, and wait until they are gone."""
    with suppress(ForkbackError):
        if wire := _connect(store_path):
            _dismiss(wire, Leave("end"))


def _dismiss(wire: Wire, request: Leave) -> None:
    """Wait until a daemon has gone. It raises `BusyError` if the daemon cannot leave yet."""
    with wire.socket, suppress(EOFError, ConnectionError):
        wire.send(request)
        wire.receive(Failure)


def _context(named_variables: Iterable[str] = ()) -> Context:
    variables = harmless_variables(named_variables)
    return replace(_settings(raw_variables()), pid=os.getpid(), variables=variables)


@lru_cache(maxsize=1)
def _settings(_environment: object) -> Context:
    """Every step asks, and looking up variables that are not set is slow."""
    return Context(
        pid=0,
        variables={},
        proxies=host_proxies(),
        umask=_umask(),
        criu=os.environ.get("FORKBACK_CRIU"),
        checkpoint_budget=settings.CHECKPOINT_BUDGET.read(),
        park_after=settings.PARK_AFTER.read(),
        strict=bool(settings.STRICT.read()),
    )


@cache
def _umask() -> int:
    with suppress(OSError), open("/proc/self/status") as status:
        return next(int(line.split()[1], 8) for line in status if line.startswith("Umask:"))
    os.umask(mask := os.umask(0o077))  # Without /proc, only setting the umask reveals it.
    return mask


def _connect(store_path: str) -> Wire | None:
    """None if no daemon runs. One of an older version first parks its sandboxes and leaves."""
    with suppress(FileNotFoundError, ConnectionError, EOFError), ExitStack() as unless_kept:
        wire = Wire(unless_kept.enter_context(socket.socket(socket.AF_UNIX)))
        wire.socket.settimeout(None)
        with socket_address(store_path) as address:
            wire.socket.connect(address)
        wire.send_key(read_key(store_path), origin())
        greeting = wire.receive(Greeting)
        if greeting.version > VERSION:
            raise ForkbackError(OTHER_VERSION)
        if greeting.version == VERSION:
            wire.driver = greeting.driver
            unless_kept.pop_all()
            return wire
        _dismiss(wire, Leave("park"))
    return None


def _daemon_ended(store_path: str) -> ForkbackError:
    return ForkbackError(
        "The process that runs the sandboxes has ended. Recorded steps are safe: try again. "
        f"If it happens again, see {store_path}/daemon.log."
    )
