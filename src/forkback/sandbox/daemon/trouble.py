"""Turns what the kernel refuses into a message with a remedy."""

import errno

from forkback.errors import ForkbackError

_NO_NAMESPACES = (
    "Forkback needs Linux 5.12 or later with user namespaces, which AppArmor or "
    "user.max_user_namespaces can forbid. `forkback setup` prints the commands that allow them. "
    "A container must be privileged."
)
_NO_OVERLAY = (
    "The store must be on a filesystem that can hold overlay layers, such as ext4, XFS or Btrfs, "
    "and not NFS or a container's own root. Point FORKBACK_HOME at one."
)


def explain_kernel_error(error: OSError) -> ForkbackError:
    cause = f"{error.strerror}" + (f": {error.filename!r}" if error.filename else "")
    if error.errno in (errno.ENOSPC, errno.EDQUOT) and "namespaces" not in cause:
        return ForkbackError(
            f"The store's disk is full ({cause}). Earlier steps are safe. Free some space, or run "
            "`forkback gc`, and try again."
        )
    action = cause.partition(":")[0]  # The rest may hold a path, with any words in it.
    is_forbidden = error.errno in (errno.EPERM, errno.EACCES, errno.ENODEV, errno.ENOSYS)
    if action == "mounting overlay" and error.errno == errno.EINVAL:
        return ForkbackError(f"Cannot start a sandbox ({cause}). {_NO_OVERLAY}")
    if "namespaces" in action or ("mount" in action and is_forbidden):
        return ForkbackError(f"Cannot start a sandbox ({cause}). {_NO_NAMESPACES}")
    return ForkbackError(f"The sandbox failed: {cause}. `forkback doctor` checks this machine.")
