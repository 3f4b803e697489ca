"""Answers the system calls of a dump that the kernel would refuse CRIU. This runs in init.

There are two: opening a file through /proc/PID/map_files, and reading the limits of another
user's process, which needs a capability that root lacks on many hosted machines. A seccomp filter
passes these calls to init. Most dumps need neither, and run with no filter.
"""

import ctypes
import fcntl
import os
import re
import struct
from contextlib import ExitStack, suppress

from forkback.sandbox.linux.checkpoints import mappings
from forkback.sandbox.linux.kernel import IS_ROOT, checked, libc

# Newer architectures, such as arm64 and RISC-V, share one table of system calls.
_OPENAT, _PRLIMIT, _SECCOMP = (257, 302, 317) if os.uname().machine == "x86_64" else (56, 261, 277)
_SET_FILTER, _ALLOW_SPECULATION, _NEW_LISTENER = 1, 4, 8
_RECEIVE, _RESPOND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_LET_KERNEL_ANSWER, _RESPOND_WITH_DESCRIPTOR = 1, 2
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_NUMBER, _FIRST_ARGUMENT = 0, 16
_AT_FDCWD, _NO_CALL = -100 & 0xFFFFFFFF, 0xFFFFFFFF
_SYS_RESOURCE = 24
_LIMIT = re.compile(rb" (\d+|unlimited) +(\d+|unlimited) ")
_UNLIMITED = (1 << 64) - 1


class Broker:
    def __init__(self, cleanup: ExitStack) -> None:
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        self._files = mappings.substitutes(pids, cleanup)
        self._reads_limits = IS_ROOT and _are_limits_closed(pids)

    @property
    def is_needed(self) -> bool:
        return bool(self._files) or self._reads_limits

    def install_filter(self) -> int:
        """Filter this process and its next program. Return the descriptor for `answer`."""
        instructions = [
            (_LOAD, 0, 0, _NUMBER),
            (_JUMP_IF_EQUAL, 3, 0, _PRLIMIT if self._reads_limits else _NO_CALL),
            (_JUMP_IF_EQUAL, 0, 3, _OPENAT if self._files else _NO_CALL),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_JUMP_IF_EQUAL, 1, 0, _AT_FDCWD),
            (_RETURN, 0, 0, _NOTIFY),
            (_RETURN, 0, 0, _ALLOW),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
        program = struct.pack("HP", len(instructions), ctypes.addressof(code))
        flags = _NEW_LISTENER | _ALLOW_SPECULATION
        return checked(libc.syscall(_SECCOMP, _SET_FILTER, flags, program), "seccomp")

    def answer(self, listener: int) -> None:
        """Answer one call. If a signal interrupts it meanwhile, the caller makes it again."""
        with suppress(FileNotFoundError):
            notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
            call, caller, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            flags = _LET_KERNEL_ANSWER
            with suppress(OSError), open(f"/proc/{caller}/mem", "r+b", buffering=0) as memory:
                if number == _OPENAT:
                    directory, address = arguments[:2]
                    name = os.pread(memory.fileno(), 40, address).partition(b"\0")[0]
                    if path := self._substitute(caller, directory, name):
                        _respond_with_file(listener, call, path)
                        return
                else:
                    pid, resource, new_limit, address = arguments[:4]
                    if pid and not new_limit:
                        os.pwrite(memory.fileno(), _limit(pid, resource), address)
                        flags = 0
            fcntl.ioctl(listener, _RESPOND, struct.pack("QqiI", call, 0, 0, flags))

    def _substitute(self, caller: int, directory: int, name: bytes) -> bytes | None:
        if b"-" not in name:
            return None
        parent = os.readlink(f"/proc/{caller}/fd/{directory}")
        return self._files.get(f"{parent}/{os.fsdecode(name)}")


def _respond_with_file(listener: int, call: int, path: bytes) -> None:
    with open(path, "rb", buffering=0) as file:
        response = struct.pack("Q4I", call, _RESPOND_WITH_DESCRIPTOR, file.fileno(), 0, 0)
        fcntl.ioctl(listener, _ADD_DESCRIPTOR, response)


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


def _limit(pid: int, resource: int) -> bytes:
    """A `struct rlimit64`, from the file in which anyone may read a process's limits."""
    with open(f"/proc/{pid}/limits", "rb") as limits:
        values = _LIMIT.findall(limits.read())[resource]
    return struct.pack("QQ", *(int(value) if value.isdigit() else _UNLIMITED for value in values))
