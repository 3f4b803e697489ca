"""Lets CRIU capture System V shared memory, semaphores and queues. This runs in init.

PostgreSQL always holds such a segment. CRIU dumps these objects only as part of an IPC namespace
other than its own, and restores them in a new namespace, which the sandbox then has to join.
"""

import os
from contextlib import suppress
from glob import glob

from forkback.sandbox.libc import checked, libc
from forkback.sandbox.linux import kernel

_SETTINGS = () if kernel.IS_ROOT else ("/proc/sys/kernel", "/proc/sys/fs")
_LIMITS = ("sem", "msg", "shm", "auto_msgmni", "mqueue/")
"""How the paths of an IPC namespace's limits begin, within those directories."""


def has_objects() -> bool:
    for kind in ("shm", "sem", "msg"):
        with suppress(FileNotFoundError), open(f"/proc/sysvipc/{kind}", "rb") as table:
            if len(table.readlines()) > 1:
                return True
    return False


def is_in_checkpoint(directory: str) -> bool:
    return any(name.startswith("ipcns-") for name in os.listdir(directory))


def cover_limits() -> None:
    """Discard what CRIU writes to the limits of its new namespace, until `uncover_limits`.

    It insists on writing them, which a plain user may not do. No command can have changed them
    from the defaults. Each namespace has its own files, so their whole directory is covered.
    """
    for directory in _SETTINGS:
        names = [name for name in os.listdir(directory) if name != "mqueue"]
        names += glob("mqueue/*", root_dir=directory)
        with kernel.detached_copy(directory, 0) as real:
            kernel.mount("limits", directory, "tmpfs")
            os.mkdir(f"{directory}/.real")
            kernel.attach(real, f"{directory}/.real")
        for name in names:
            link = f"{directory}/{name}"
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(os.devnull if name.startswith(_LIMITS) else f".real/{name}", link)


def uncover_limits() -> None:
    for directory in _SETTINGS:
        kernel.unmount(directory)


def join_namespace_of(pid: int) -> None:
    with open(f"/proc/{pid}/ns/ipc", "rb", buffering=0) as namespace:
        checked(libc.setns(namespace.fileno(), kernel.NEW_IPC), "joining an IPC namespace")
