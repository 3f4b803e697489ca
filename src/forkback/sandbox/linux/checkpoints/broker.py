"""Answers the system calls of a dump that the kernel would refuse CRIU. This runs in init.

CRIU looks at mapped files through /proc/PID/map_files, which only real root may do. It also reads
the limits of other users' processes, which needs a capability that root lacks on many hosted
machines. A seccomp filter passes these calls to init. Most dumps need neither, and have no filter.
"""

import ctypes
import fcntl
import os
import re
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from forkback.sandbox.libc import checked, libc
from forkback.sandbox.linux.checkpoints import ipc, mappings
from forkback.sandbox.linux.kernel import IS_ROOT

# Newer architectures, such as arm64 and RISC-V, share one table of system calls.
_OPENAT, _STATAT, _PRLIMIT, _SECCOMP = (
    (257, 262, 302, 317) if os.uname().machine == "x86_64" else (56, 79, 261, 277)
)
_SET_FILTER, _ALLOW_SPECULATION, _NEW_LISTENER = 1, 4, 8
_RECEIVE, _RESPOND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_SET_FLAGS, _WAKE_ON_SAME_PROCESSOR = 0x40082104, 1
_LET_KERNEL_ANSWER = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_NUMBER, _FIRST_ARGUMENT, _AT_FDCWD = 0, 16, -100 & 0xFFFFFFFF
_SYS_RESOURCE = 24
_LIMIT = re.compile(rb" (\d+|unlimited) +(\d+|unlimited) ")
_UNLIMITED = (1 << 64) - 1
_LONGEST_NAME = 64


class _Call(NamedTuple):
    listener: int
    id: int
    pid: int
    arguments: list[int]
    memory: int
    """A descriptor for the caller's memory."""

    def path(self) -> str:
        """The path that the first two arguments name, if it can be an entry of map_files."""
        directory, address = self.arguments[:2]
        name = os.fsdecode(os.pread(self.memory, _LONGEST_NAME, address).partition(b"\0")[0])
        if "-" not in name or name.startswith("/"):
            return name
        return f"{os.readlink(f'/proc/{self.pid}/fd/{directory}')}/{name}"

    def is_own_segment(self, path: str) -> bool:
        """Whether a path is that of a System V segment that the caller has attached."""
        own = f"/proc/{self.pid}/"
        path = path.replace("/proc/self/", own)
        return path.startswith(f"{own}map_files/") and os.readlink(path).startswith("/SYSV")

    def open(self, path: bytes) -> int:
        """Open a file in the caller, and return its descriptor there."""
        with open(path, "rb", buffering=0) as file:
            request = bytearray(struct.pack("Q4I", self.id, 0, file.fileno(), 0, 0))
            return int(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, request))


class Broker:
    def __init__(self, cleanup: ExitStack) -> None:
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        self._files = mappings.substitutes(pids, cleanup)
        self._cleanup = cleanup
        self._memories: dict[int, int] = {}
        self._has_segments = not IS_ROOT and ipc.has_objects()
        self._handlers: dict[int, Callable[[_Call], int | None]] = {}
        """Each returns its call's result, or None to leave the call to the kernel."""
        if self._files or self._has_segments:
            self._handlers[_OPENAT] = self._open
        if self._has_segments:
            self._handlers[_STATAT] = _stat_segment
        if IS_ROOT and _are_limits_closed(pids):
            self._handlers[_PRLIMIT] = _read_limit

    @property
    def is_needed(self) -> bool:
        return bool(self._handlers)

    def install_filter(self) -> int:
        """Filter this process and its next program. Return the descriptor for `answer`."""
        instructions = []
        for number in self._handlers:
            # Of CRIU's thousands of calls, `stat` matters only by a whole path, and the others only
            # with a descriptor or a process as their first argument.
            jumps = (0, 1) if number == _STATAT else (1, 0)
            instructions += [
                (_LOAD, 0, 0, _NUMBER),
                (_JUMP_IF_EQUAL, 0, 3, number),
                (_LOAD, 0, 0, _FIRST_ARGUMENT),
                (_JUMP_IF_EQUAL, *jumps, _AT_FDCWD),
                (_RETURN, 0, 0, _NOTIFY),
            ]
        instructions.append((_RETURN, 0, 0, _ALLOW))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
        program = struct.pack("HP", len(instructions), ctypes.addressof(code))
        flags = _NEW_LISTENER | _ALLOW_SPECULATION
        listener = checked(libc.syscall(_SECCOMP, _SET_FILTER, flags, program), "seccomp")
        with suppress(OSError):  # Since Linux 6.6, the two sides can take turns on one processor.
            fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_SAME_PROCESSOR)
        return listener

    def answer(self, listener: int) -> None:
        """Answer one call. If a signal interrupts it meanwhile, the caller makes it again."""
        with suppress(FileNotFoundError):
            notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
            call_id, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            result = None
            with suppress(OSError):
                call = _Call(listener, call_id, pid, arguments, self._memory_of(pid))
                result = self._handlers[number](call)
            flags = _LET_KERNEL_ANSWER if result is None else 0
            fcntl.ioctl(listener, _RESPOND, struct.pack("QqiI", call_id, result or 0, 0, flags))

    def _memory_of(self, pid: int) -> int:
        """A dump makes thousands of calls, so each caller's memory is opened only once."""
        memory = self._memories.get(pid)
        if memory is None or not _is_live(memory):
            self._memories[pid] = memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
            self._cleanup.callback(os.close, memory)
        return memory

    def _open(self, call: _Call) -> int | None:
        path = call.path()
        if substitute := self._files.get(path):
            return call.open(substitute)
        # CRIU attaches each System V segment, and opens it only to look for holes. This has none.
        if self._has_segments and call.is_own_segment(path):
            return call.open(b"/dev/zero")
        return None


def _is_live(memory: int) -> bool:
    """After an `exec` or an exit, reading gives nothing. Until then, address 0 gives an error."""
    try:
        return bool(os.pread(memory, 1, 0))
    except OSError:
        return True


def _stat_segment(call: _Call) -> int | None:
    """CRIU wants only the device of a System V segment, to learn whether its pages are huge."""
    if not call.is_own_segment(call.path()):
        return None
    with open(checked(libc.memfd_create(b"", 0), "memfd_create"), "rb") as shared_memory:
        device = os.fstat(shared_memory.fileno()).st_dev
    os.pwrite(call.memory, struct.pack("Q", device), call.arguments[2])
    return 0


def _read_limit(call: _Call) -> int | None:
    """Fill in a `struct rlimit64`, from the file in which anyone may read a process's limits."""
    pid, resource, new_limit, address = call.arguments[:4]
    if not pid or new_limit:
        return None
    with open(f"/proc/{pid}/limits", "rb") as limits:
        words = _LIMIT.findall(limits.read())[resource]
    values = (int(word) if word.isdigit() else _UNLIMITED for word in words)
    os.pwrite(call.memory, struct.pack("QQ", *values), address)
    return 0


def _are_limits_closed(pids: list[int]) -> bool:
    """Whether a process has another user or group, and init lacks CAP_SYS_RESOURCE."""
    (capabilities,) = _status(1, b"CapEff:")
    if int(capabilities.split()[1], 16) >> _SYS_RESOURCE & 1:
        return False
    own = _status(1, b"Uid:", b"Gid:")
    return any(_status(pid, b"Uid:", b"Gid:") != own for pid in pids)


def _status(pid: int, *names: bytes) -> list[bytes]:
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        return [line for line in status if line.startswith(names)]
    return []
