"""Lets CRIU capture System V shared memory, semaphores and queues. This runs in init.

PostgreSQL always holds such a segment. CRIU dumps these objects only as part of an IPC namespace
other than its own, and restores them in a new namespace, which the sandbox then has to join.
"""

import os
from contextlib import suppress

from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.kernel import checked, libc

_SETTINGS = "/proc/sys"
_LIMITS = (
    *("kernel/sem", "kernel/msgmax", "kernel/msgmnb", "kernel/auto_msgmni", "kernel/msgmni"),
    *("kernel/shmmax", "kernel/shmall", "kernel/shmmni", "kernel/shm_rmid_forced"),
    *("fs/mqueue/queues_max", "fs/mqueue/msg_max", "fs/mqueue/msgsize_max"),
    *("fs/mqueue/msg_default", "fs/mqueue/msgsize_default"),
)
_NEXT_IDS = ("kernel/msg_next_id", "kernel/sem_next_id", "kernel/shm_next_id")
_REMOUNT = 0x20


def has_objects() -> bool:
    for kind in ("shm", "sem", "msg"):
        with suppress(FileNotFoundError), open(f"/proc/sysvipc/{kind}", "rb") as table:
            if len(table.readlines()) > 1:
                return True
    return False


def is_in_checkpoint(directory: str) -> bool:
    return any(name.startswith("ipcns-") for name in os.listdir(directory))


def open_settings() -> None:
    """Let CRIU write the settings of its new namespace, until `close_settings`.

    It insists on writing the limits, which a plain user may not do. No command can have changed
    them from the defaults, so those writes are discarded. It also chooses the id of each object,
    through files that are read-only in a sandbox of root's.
    """
    kernel.mount(_SETTINGS, _SETTINGS, flags=kernel.BIND)
    for name in _LIMITS:
        with suppress(FileNotFoundError):
            kernel.mount("/dev/null", f"{_SETTINGS}/{name}", flags=kernel.BIND)
    for name in _NEXT_IDS:
        path = f"{_SETTINGS}/{name}"
        kernel.mount(path, path, flags=kernel.BIND)
        kernel.mount(path, path, flags=kernel.BIND | _REMOUNT)


def close_settings() -> None:
    kernel.unmount(_SETTINGS)


def join_namespace_of(pid: int) -> None:
    with open(f"/proc/{pid}/ns/ipc", "rb", buffering=0) as namespace:
        checked(libc.setns(namespace.fileno(), kernel.NEW_IPC), "joining an IPC namespace")
