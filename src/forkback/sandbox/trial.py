"""A program that tries what the linux driver needs. If that fails, it says why on stderr."""

import os
import shutil
import sys

from forkback.sandbox.daemon.trouble import explain_kernel_error
from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.mounts.rootfs import mount_overlay


def main() -> None:
    directory = f"{sys.argv[-1]}/trial-{os.urandom(6).hex()}"
    for name in ("lower", "upper", "upper.work", "merged"):
        os.makedirs(f"{directory}/{name}")
    os.chdir(directory)
    try:
        if not kernel.IS_ROOT:
            kernel.enter_user_namespace()
        if child := kernel.fork_into(kernel.CONTAINER):
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        kernel.stop_sharing_mounts()
        mount_overlay("merged", ["lower"], "upper")
        kernel.mount("proc", "merged", "proc")
        kernel.make_read_only("merged")
    except OSError as error:
        sys.exit(str(explain_kernel_error(error)))
    finally:
        if os.getpid() != 1:  # The child leaves this to its parent, which sees none of its mounts.
            shutil.rmtree(directory)
