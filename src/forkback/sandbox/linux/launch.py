"""Starts the daemon. The kernel gives a user namespace only to a process with a single thread."""

import os
import socket
import sys

from forkback.sandbox.linux import link, subordinate
from forkback.sandbox.linux.init import fork_inits
from forkback.sandbox.linux.kernel import IS_ROOT

LISTENER, LOCK = 3, 4
"""The descriptors that the driver hands over."""


def main() -> None:
    store_path, workspace = sys.argv[-2:]
    if os.fork():
        os._exit(0)
    os.setsid()
    os.closerange(LOCK + 1, 1 << 20)
    os.umask(0o022)
    init_parent: socket.socket | OSError
    try:
        _enter_cache(store_path)
        init_parent = _start_init_parent()
    except OSError as error:
        init_parent = error
    from forkback.sandbox.linux.daemon import serve  # It comes late, to keep the inits small.

    for descriptor in (LISTENER, LOCK):
        os.set_inheritable(descriptor, False)
    serve(store_path, workspace, socket.socket(fileno=LISTENER), init_parent)


def _enter_cache(store_path: str) -> None:
    """The cache is never synced, so it is trusted only during the boot that wrote it."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        cache = f"{store_path}/cache/{boot.read().strip()}"
    os.makedirs(cache, exist_ok=True)
    os.chdir(cache)


def _start_init_parent() -> socket.socket:
    if not IS_ROOT:
        subordinate.enter_user_namespace()
    ours, theirs = link.pair()
    if os.fork() == 0:
        ours.close()
        os.closerange(LISTENER, LOCK + 1)
        fork_inits(theirs)
    theirs.close()
    return ours
