"""The system calls that Python does not wrap, or does only if it was built on a recent system."""

import ctypes
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from forkback.sandbox.libc import checked, forbid_new_privileges, libc, limit_capabilities, prctl

NEW_TIME, NEW_MOUNT, NEW_UTS, NEW_IPC = 0x80, 0x20000, 0x4000000, 0x8000000
NEW_USER, NEW_PID, NEW_NET = 0x10000000, 0x20000000, 0x40000000
CONTAINER = NEW_MOUNT | NEW_PID | NEW_NET | NEW_IPC | NEW_UTS
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
BIND, RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
ALL_CAPABILITIES = range(41)
SET_USER = 7

# Calls this recent have one number on every architecture that matters.
_PIDFD_SEND_SIGNAL, _OPEN_TREE, _MOVE_MOUNT, _PIDFD_OPEN = 424, 428, 429, 434
_FSCONFIG, _FSPICK, _CLONE3, _MOUNT_SETATTR = 431, 433, 435, 442
_PICK_DESCRIPTOR, _SET_FLAG, _RECONFIGURE = 9, 0, 7
_SIGCHLD, _SYS_ADMIN = 17, 21
_AT_FDCWD, _AT_NO_AUTOMOUNT, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x800, 0x1000, 0x8000
_CLONE_TREE, _MOVE_DESCRIPTOR, _FOLLOW_TARGET = 1, 4, 0x10
_DETACH, _SET_DUMPABLE = 2, 4
_DROP_BOUND, _AMBIENT, _AMBIENT_RAISE = 24, 47, 2


def _is_root() -> bool:
    """Whether this is the machine's real root, and not one in a container or a user namespace."""
    with open("/proc/self/status", "rb") as status, open("/proc/self/uid_map", "rb") as users:
        held = next(int(line.split()[1], 16) for line in status if line.startswith(b"CapEff"))
        is_whole_machine = users.read().split() == [b"0", b"0", b"4294967295"]
    return os.geteuid() == 0 and is_whole_machine and bool(held >> _SYS_ADMIN & 1)


IS_ROOT = _is_root()
_OVERLAY = "trusted.overlay" if IS_ROOT else "user.overlay"
OVERLAY_OPAQUE, OVERLAY_REDIRECT = f"{_OVERLAY}.opaque", f"{_OVERLAY}.redirect"


def look_up_calls() -> None:
    """Find the C library's functions now, so that each forked child need not."""
    for name in ("mount", "umount2", "pivot_root", "syscall", "prctl"):
        getattr(libc, name)


def unshare(namespaces: int) -> None:
    checked(libc.unshare(namespaces), "making namespaces")


def enter_user_namespace() -> None:
    """Stay the same user, but with every capability over that user's files and namespaces."""
    user, group = os.geteuid(), os.getegid()
    unshare(NEW_USER)
    map_ids((user, group), (user, group))


def map_ids(inside: tuple[int, int], outside: tuple[int, int]) -> None:
    """Give a new user namespace its one user and group, which stand for the caller's own."""
    users, groups = (f"{inner} {outer} 1" for inner, outer in zip(inside, outside, strict=True))
    # The kernel takes a map of groups only once `setgroups` is denied.
    maps = {"setgroups": "deny", "uid_map": users, "gid_map": groups}
    try:
        with open("/proc/self/gid_map", "rb") as present:
            if present.read():  # `newgidmap` worked, and then `newuidmap` did not.
                maps = {"uid_map": users}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    except OSError as error:
        raise OSError(error.errno, f"making namespaces: {error.strerror}") from error


def fork_into(namespaces: int) -> int:
    """Fork a child into new namespaces. It skips the fork handlers, so it needs a single thread."""
    arguments = struct.pack("8Q", namespaces, 0, 0, 0, _SIGCHLD, 0, 0, 0)
    size = ctypes.c_size_t(len(arguments))
    return checked(libc.syscall(_CLONE3, arguments, size), "making namespaces")


def open_process(pid: int) -> int:
    """A descriptor that stands for a process, and becomes readable when it ends."""
    return checked(libc.syscall(_PIDFD_OPEN, pid, 0), "opening a process")


def send_signal(process: int, number: int) -> None:
    checked(libc.syscall(_PIDFD_SEND_SIGNAL, process, number, None, 0), "sending a signal")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    result = libc.mount(*paths, kind.encode(), ctypes.c_ulong(flags), os.fsencode(options) or None)
    checked(result, f"mounting {kind or 'a path'}")


def stop_sharing_mounts() -> None:
    """A new namespace's mounts start out as peers of the host's, where ours would show too."""
    mount("none", "/", flags=RECURSIVE | _PRIVATE)


def make_read_only(path: str) -> None:
    _add_mount_flags(_AT_FDCWD, path, 0, READ_ONLY)


@contextmanager
def detached_copy(path: str, flags: int) -> Iterator[int]:
    """A copy of all that is mounted at a path and below, as it is now, for `attach`."""
    how = _CLONE_TREE | _AT_RECURSIVE | _AT_NO_AUTOMOUNT | os.O_CLOEXEC
    tree = checked(libc.syscall(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), how), "copying a mount")
    try:
        _add_mount_flags(tree, "", _AT_EMPTY_PATH | _AT_RECURSIVE, flags)
        yield tree
    finally:
        os.close(tree)


def attach(tree: int, path: str) -> None:
    how = _MOVE_DESCRIPTOR | _FOLLOW_TARGET
    result = libc.syscall(_MOVE_MOUNT, tree, b"", _AT_FDCWD, os.fsencode(path), how)
    checked(result, "attaching a mount")


def _add_mount_flags(directory: int, path: str, how: int, flags: int) -> None:
    attributes = struct.pack("4Q", flags, 0, 0, 0)
    size = ctypes.c_size_t(len(attributes))
    result = libc.syscall(_MOUNT_SETATTR, directory, os.fsencode(path), how, attributes, size)
    checked(result, "making a mount read-only")


def forget_lookups(mount_root: int, *, read_only: bool) -> None:
    """Remount a filesystem with no change, as the kernel then empties its cache of names."""
    context = checked(libc.syscall(_FSPICK, mount_root, b"", _PICK_DESCRIPTOR), "remounting")
    try:
        if read_only:
            checked(libc.syscall(_FSCONFIG, context, _SET_FLAG, b"ro", None, 0), "remounting")
        checked(libc.syscall(_FSCONFIG, context, _RECONFIGURE, None, None, 0), "remounting")
    finally:
        os.close(context)


def unmount(path: str) -> None:
    checked(libc.umount2(os.fsencode(path), _DETACH), "unmounting")


def make_root(path: str) -> None:
    """Make a mount this namespace's root, and let go of all that lies outside it."""
    os.chdir(path)
    checked(libc.pivot_root(b".", b"."), "changing the root")
    unmount(".")


def keep_only(capabilities: Collection[int]) -> None:
    """Make sure that nothing this process executes can hold any other capability."""
    for capability in range(64):
        if capability not in capabilities:
            try:
                prctl(_DROP_BOUND, capability)
            except OSError:
                if capability in ALL_CAPABILITIES:
                    raise
                break  # This kernel has no more capabilities.
    forbid_new_privileges()


def drop_to(capabilities: Collection[int]) -> None:
    """Give up all other capabilities now, in a process that goes on without an `exec`."""
    prctl(_SET_DUMPABLE, 0)  # Otherwise a command could trace it, and so reach the host's Python.
    limit_capabilities(capabilities)


def pass_on(capabilities: Collection[int]) -> None:
    """Let the next program have these capabilities. Without root, only ambient ones survive."""
    keep_only(capabilities)
    limit_capabilities(capabilities, inheritable=True)
    for capability in capabilities:
        prctl(_AMBIENT, _AMBIENT_RAISE, capability)
