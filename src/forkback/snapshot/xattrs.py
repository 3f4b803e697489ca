"""The extended attributes that snapshots keep: `user.*`, POSIX ACLs and file capabilities."""

import errno
import os
import sys
from contextlib import suppress

from forkback.snapshot.tree import Xattrs

CAPABILITY = b"security.capability"
ACCESS_ACL, DEFAULT_ACL = b"system.posix_acl_access", b"system.posix_acl_default"

_REFUSALS = (errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.E2BIG, errno.ERANGE)
_SPARE_BLOCKS = 256


def is_kept(name: bytes) -> bool:
    """Overlayfs obeys `user.overlay.*`, and security labels belong to the machine's policy."""
    if name.startswith(b"user."):
        return not name.startswith(b"user.overlay.")
    return name in (CAPABILITY, ACCESS_ACL, DEFAULT_ACL)


def read(descriptor: int) -> Xattrs:
    """The attributes of an open file or directory."""
    if sys.platform != "linux" or not (names := _names(descriptor)):
        return ()
    found = []
    for name in names:
        try:
            found.append((name, os.getxattr(descriptor, name)))
        except OSError as error:
            # It was removed just now, or it is a capability of another user namespace.
            if error.errno not in (errno.ENODATA, errno.EOVERFLOW):
                raise
    return tuple(sorted(found))


def write(descriptor: int, wanted: Xattrs) -> list[bytes]:
    """Give an open file or directory exactly these attributes. Return the names that it refused.

    Call it after `chown`, which clears capabilities, and before `chmod`, which may forbid it.
    """
    if sys.platform != "linux":
        return [name for name, _ in wanted]
    for name in _names(descriptor):  # A new file inherits its directory's default ACL.
        if name not in dict(wanted):
            with suppress(PermissionError):
                os.removexattr(descriptor, name)
    refused = []
    # An ACL can take away the write permission that `user.*` needs, so those go first.
    for name, value in reversed(wanted):
        try:
            os.setxattr(descriptor, name, value)
        except OSError as error:
            if not _is_refusal(error, descriptor):
                raise
            refused.append(name)
    return refused


def _is_refusal(error: OSError, descriptor: int) -> bool:
    if error.errno == errno.ENOSPC:  # ext4 says so when a file's attributes outgrow one block.
        return os.fstatvfs(descriptor).f_bavail > _SPARE_BLOCKS
    return error.errno in _REFUSALS


def _names(descriptor: int) -> list[bytes]:
    if sys.platform != "linux":
        return []
    try:
        names = os.listxattr(descriptor)
    except OSError as error:
        # Network and FUSE filesystems have several ways to say that they keep no attributes.
        if error.errno not in (errno.ENOTSUP, errno.ENODATA, errno.EINVAL):
            raise
        return []
    return list(filter(is_kept, map(os.fsencode, names)))
