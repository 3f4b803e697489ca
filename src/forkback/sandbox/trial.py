"""A program that tries what the linux driver needs. If that fails, it says why on stderr."""

import os
import sys

from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.launch import _become_capable

_NAMESPACES = kernel.NEW_MOUNT | kernel.NEW_PID | kernel.NEW_NET | kernel.NEW_IPC | kernel.NEW_UTS


def main() -> None:
    directory = f"{sys.argv[-1]}/trial-{os.urandom(6).hex()}"
    for name in ("lower", "upper", "work", "merged"):
        os.makedirs(f"{directory}/{name}")
    os.chdir(directory)
    try:
        status = _in_namespaces()
    except OSError as error:
        status = _report(error)
    for top, folders, names in os.walk(directory, topdown=False):
        for name in names:
            os.unlink(f"{top}/{name}")
        for name in folders:
            os.rmdir(f"{top}/{name}")
    os.rmdir(directory)
    sys.exit(status)


def _in_namespaces() -> int:
    if not kernel.IS_ROOT:
        _become_capable()
    if child := kernel.fork_into(_NAMESPACES):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        options = "lowerdir=lower,upperdir=upper,workdir=work,volatile"
        kernel.mount("", "/", flags=kernel.PRIVATE | kernel.RECURSIVE)
        kernel.mount(
            "overlay", "merged", "overlay", 0, options + ",userxattr" * (not kernel.IS_ROOT)
        )
        kernel.mount("proc", "merged", "proc")
        kernel.make_read_only("merged")
        status = 0
    except OSError as error:
        _report(error)
    finally:
        os._exit(status)


def _report(error: OSError) -> int:
    from forkback.sandbox.daemon.trouble import explain_kernel_error

    print(explain_kernel_error(error), file=sys.stderr, flush=True)
    return 1
