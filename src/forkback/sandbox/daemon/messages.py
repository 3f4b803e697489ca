"""All that a driver and its daemon say to each other. A request names the type of its reply."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from forkback.notices import Notices
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.protocol import Captured, Check, Job
from forkback.snapshot.snapshot import ProcessRecord

VERSION = 5
"""Raise it in any release that changes a message, or a type that a message holds."""

_Result = TypeVar("_Result")


# Every version must understand the next three messages, so that it can replace an older daemon.


class Greeting(Struct):
    version: int
    driver: str


class Failure(Struct):
    """It takes the place of any other message from the daemon."""

    kind: str
    text: str


class Leave(Struct):
    """The daemon answers by exiting. It can end its sandboxes, or park them, or need none up."""

    sandboxes: Literal["end", "park", "none"]


class Reply(Struct):
    result: Any


class Request(Struct, Generic[_Result]):
    pass


class ListRunning(Request[dict[str, tuple[ProcessRecord, ...]]]):
    pass


class ListSnapshots(Request[set[bytes]]):
    pass


class Trim(Request[None]):
    keep: set[bytes]


class Diagnose(Request[list[Check]]):
    context: Context


class SandboxRequest(Request[_Result]):
    sandbox: str


class IsUp(SandboxRequest[bool]):
    pass


class HasJobs(SandboxRequest[bool]):
    pass


class ListPorts(SandboxRequest[tuple[int, ...]]):
    pass


class EndJobs(SandboxRequest[None]):
    pass


class Park(SandboxRequest[Notices]):
    pass


class Drop(SandboxRequest[bool]):
    """The reply is True, which tells it from the None of `ask_if_up`."""


class Capture(SandboxRequest[Captured]):
    at: bytes


class Peek(SandboxRequest[bytes]):
    at: bytes


class WakingRequest(SandboxRequest[_Result]):
    """It brings the sandbox up at a snapshot, if it is down."""

    at: bytes
    context: Context


class Update(WakingRequest[Captured]):
    target: bytes


class Wake(WakingRequest[Notices]):
    strict: bool


class ListProcesses(WakingRequest[tuple[ProcessRecord, ...]]):
    pass


class ListFilesInUse(WakingRequest[tuple[bytes, ...]]):
    pass


class ReadProcess(WakingRequest[bytes]):
    pid: int


class WriteProcess(WakingRequest[bytes]):
    pid: int
    text: bytes


class StopProcess(WakingRequest[None]):
    pid: int


class Connect(WakingRequest[None]):
    """The connected socket follows the reply."""

    port: int


class Spawn(WakingRequest[bool]):
    """The reply says if a descriptor for its input follows. Then come `Chunk`s, and its `Exit`."""

    job: Job


class Signal(Struct):
    """For the job that this connection spawned. None kills it, with all that it started."""

    number: int | None


class Expect(Struct):
    """A sandbox is likely to get its first job soon. This has no reply, so nobody waits for it."""

    sandbox: str
    at: bytes


_ForDaemon = Expect | ListRunning | ListSnapshots | Trim | Diagnose
_ForProcesses = ListProcesses | ListPorts | ReadProcess | WriteProcess | StopProcess
_ForSandbox = IsUp | Park | Drop | Capture | Peek | Update | Wake | Connect | Spawn
_ForJobs = HasJobs | ListFilesInUse | EndJobs | Signal
FromCaller = Leave | _ForDaemon | _ForSandbox | _ForProcesses | _ForJobs
