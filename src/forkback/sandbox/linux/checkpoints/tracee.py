"""Makes a stopped process perform system calls, as a debugger would. This runs in init.

Some state can be set only by the process that owns it, and CRIU leaves that state out.
"""

import ctypes
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from forkback.sandbox.libc import checked, libc

IS_SUPPORTED = os.uname().machine == "x86_64"

_TRACE_ME, _STEP, _GET_REGISTERS, _SET_REGISTERS, _DETACH = 0, 9, 12, 13, 17
_SEIZE, _GET_MASK, _SET_MASK = 0x4206, 0x420A, 0x420B
_ANY_CHILD = 0x40000000
_GETPID = 39
# Indexes into x86-64's user_regs_struct. The arguments go in rdi, rsi, rdx, r10, r8 and r9.
_RAX, _ORIG_RAX, _RIP, _RSP = 10, 15, 16, 19
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
_Registers = ctypes.c_int64 * 27
_SYSCALL_INSTRUCTION = b"\x0f\x05"
_BELOW_RED_ZONE = 256
_SECONDS_TO_STOP = 5


class Tracee:
    """A process that is stopped under ptrace."""

    def __init__(self, pid: int, memory: int) -> None:
        self._pid = pid
        self._memory = memory
        self._registers = _Registers()
        _ptrace(_GET_REGISTERS, pid, 0, self._registers)
        self._instruction = _find_syscall_instruction(pid, memory)

    def call(self, number: int, *arguments: int) -> int:
        """Make one system call, and return its result, which is minus the errno on failure."""
        registers = _Registers(*self._registers)
        registers[_RIP], registers[_RAX], registers[_ORIG_RAX] = self._instruction, number, -1
        for index, argument in zip(_ARGUMENTS, arguments, strict=False):
            registers[index] = argument
        _ptrace(_SET_REGISTERS, self._pid, 0, registers)
        while registers[_RIP] == self._instruction:
            _ptrace(_STEP, self._pid)
            os.waitpid(self._pid, _ANY_CHILD)
            _ptrace(_GET_REGISTERS, self._pid, 0, registers)
        _ptrace(_SET_REGISTERS, self._pid, 0, self._registers)
        return int(registers[_RAX])

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address)

    @contextmanager
    def on_stack(self, data: bytes) -> Iterator[int]:
        """Put a small argument in the unused part of the stack, and yield its address."""
        address = self._registers[_RSP] - _BELOW_RED_ZONE
        original = self.read(address, len(data))
        os.pwrite(self._memory, data, address)
        yield address
        os.pwrite(self._memory, original, address)


@contextmanager
def attached(pid: int) -> Iterator[Tracee]:
    """Trace a process that SIGSTOP has stopped. It is still stopped afterwards."""
    _ptrace(_SEIZE, pid)
    with once_stopped(pid) as tracee:
        yield tracee
    # It wakes in order to stop again, and CRIU would miscount its stops if it came in between.
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while _state(pid) == b"R" and time.monotonic() < deadline:
        time.sleep(0.0001)


def discard_pending_stop(pid: int) -> None:
    """Take a second SIGSTOP from a stopped process, and leave its other signals pending."""
    if IS_SUPPORTED:
        with attached(pid) as tracee:
            tracee.call(_GETPID)


def stop_after_exec() -> None:
    """Have this process stop at the start of its next program, for its parent to trace."""
    _ptrace(_TRACE_ME, 0)


@contextmanager
def once_stopped(pid: int) -> Iterator[Tracee]:
    """Wait for a traced process to stop, and detach from it at the end."""
    try:
        os.waitpid(pid, _ANY_CHILD)
        mask = ctypes.c_uint64()
        _ptrace(_GET_MASK, pid, 8, mask)
        # Pending signals must stay pending while the process is stepped.
        _ptrace(_SET_MASK, pid, 8, ctypes.c_uint64(~(1 << signal.SIGTRAP - 1)))
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            yield Tracee(pid, memory.fileno())
        _ptrace(_SET_MASK, pid, 8, mask)
    finally:
        _ptrace(_DETACH, pid)


def _state(pid: int) -> bytes:
    with open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[0]


def _find_syscall_instruction(pid: int, memory: int) -> int:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        span = next(line for line in maps if line.endswith(b"[vdso]\n")).split()[0]
    start, end = (int(address, 16) for address in span.split(b"-"))
    return start + os.pread(memory, end - start, start).index(_SYSCALL_INSTRUCTION)


def _ptrace(
    request: int,
    pid: int,
    size: int = 0,
    data: "ctypes.c_uint64 | ctypes.Array[ctypes.c_int64] | None" = None,
) -> None:
    pointer = None if data is None else ctypes.byref(data)
    checked(libc.ptrace(request, pid, ctypes.c_ulong(size), pointer), "ptrace")
