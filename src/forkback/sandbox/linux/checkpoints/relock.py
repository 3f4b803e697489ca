"""Gives a restored process back the file locks that CRIU drops. This runs in init.

CRIU takes a POSIX lock, then closes the descriptor through which it mapped the same file, and that
releases the lock. SQLite in WAL mode depends on such locks. Only their owner can take them, so the
stopped process is made to call `fcntl`, as a debugger would make it.
"""

import ctypes
import fcntl
import os
import signal
import struct

from forkback.sandbox.linux.kernel import checked, libc

Lock = tuple[int, bool, int, int]
"""A descriptor, whether the lock is for writing, its start, and its length or 0 for no end."""

_STEP, _GET_REGISTERS, _SET_REGISTERS, _DETACH = 9, 12, 13, 17
_SEIZE, _GET_MASK, _SET_MASK = 0x4206, 0x420A, 0x420B
_ANY_CHILD = 0x40000000
# x86-64: places in user_regs_struct, the instruction `syscall`, and the number of `fcntl`.
_RAX, _RDX, _RSI, _RDI, _ORIG_RAX, _RIP, _RSP = 10, 12, 13, 14, 15, 16, 19
_Registers = ctypes.c_uint64 * 27
_SYSCALL, _FCNTL = b"\x0f\x05", 72
_BELOW_RED_ZONE = 256


def take_locks(pid: int, locks: list[Lock]) -> None:
    if os.uname().machine != "x86_64":
        return  # The caller finds the locks missing, and restarts the processes instead.
    memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
    _trace(_SEIZE, pid)
    try:
        os.waitpid(pid, _ANY_CHILD)
        saved, mask = _Registers(), ctypes.c_uint64()
        _trace(_GET_REGISTERS, pid, 0, saved)
        _trace(_GET_MASK, pid, 8, mask)
        _trace(_SET_MASK, pid, 8, ctypes.c_uint64(~(1 << signal.SIGTRAP - 1)))
        instruction, scratch = _find_syscall(pid, memory), saved[_RSP] - _BELOW_RED_ZONE
        beneath = os.pread(memory, 32, scratch)
        for descriptor, writes, start, length in locks:
            kind = fcntl.F_WRLCK if writes else fcntl.F_RDLCK
            os.pwrite(memory, struct.pack("hhqqq", kind, os.SEEK_SET, start, length, 0), scratch)
            call = _Registers(*saved)
            call[_RIP], call[_RAX], call[_ORIG_RAX] = instruction, _FCNTL, -1
            call[_RDI], call[_RSI], call[_RDX] = descriptor, fcntl.F_SETLK, scratch
            _trace(_SET_REGISTERS, pid, 0, call)
            while call[_RIP] == instruction:
                _trace(_STEP, pid)
                os.waitpid(pid, _ANY_CHILD)
                _trace(_GET_REGISTERS, pid, 0, call)
        os.pwrite(memory, beneath, scratch)
        _trace(_SET_REGISTERS, pid, 0, saved)
        _trace(_SET_MASK, pid, 8, mask)
    finally:
        os.close(memory)
        _trace(_DETACH, pid)


def _find_syscall(pid: int, memory: int) -> int:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        span = next(line for line in maps if line.endswith(b"[vdso]\n")).split()[0]
    start, end = (int(address, 16) for address in span.split(b"-"))
    return start + os.pread(memory, end - start, start).index(_SYSCALL)


def _trace(
    request: int,
    pid: int,
    size: int = 0,
    data: "ctypes.c_uint64 | ctypes.Array[ctypes.c_uint64] | None" = None,
) -> None:
    pointer = None if data is None else ctypes.byref(data)
    checked(libc.ptrace(request, pid, ctypes.c_ulong(size), pointer), "ptrace")
