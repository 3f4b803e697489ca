"""Builds the filesystem that a sandbox sees. This runs in its init, in the cache directory."""

import errno
import itertools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.kernel import (
    BIND,
    IS_ROOT,
    NO_DEVICES,
    NO_EXEC,
    NO_SETUID,
    READ_ONLY,
    RECURSIVE,
)

CONTROL = "/dev/.forkback"
"""Where the daemon's jobs and pipes appear, read-only."""

_STAGE = "stage"
_ROOT = f"{_STAGE}/root"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi")
# Before Linux 6.14, a namespace's pid_max is the whole machine's.
_HAS_OWN_PID_MAX = [*map(int, re.findall(r"\d+", os.uname().release)[:2])] >= [6, 14]
_SMALL_FILE = 1 << 20
_PATH_ONLY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_FEATURES = "index=off,metacopy=off," + ("redirect_dir=on" if IS_ROOT else "userxattr")
_NOT_THE_HOSTS_FAULT = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOENT,
    errno.ENOTDIR,
)


class RootBuilder:
    """Each public method is a step of the plan that `layout.py` makes."""

    def __init__(self) -> None:
        kernel.mount("none", "/", flags=RECURSIVE | kernel.PRIVATE)
        kernel.mount("stage", _STAGE, "tmpfs")
        os.mkdir(_ROOT)
        self._numbers = itertools.count()
        self.descriptors: dict[str, int] = {}
        self.over_host: list[tuple[int, bool]] = []
        """Each overlay of the host's files, lower ones first, and whether it is read-only."""
        self.refused: dict[str, str] = {}
        """The reason for each host directory that could not have an overlay."""
        self.left_out: dict[str, str] = {}
        """The reason for each of the host's mounts that could not even be shown read-only."""

    def carry_out(self, plan: list[tuple[Any, ...]]) -> None:
        """If any overlay is refused, the result is of no use, and the daemon plans anew."""
        for step, path, *arguments in plan:
            try:
                getattr(self, step)(path, *arguments)
            except OSError as error:
                is_on_host = step == "overlay" and arguments[0] == "host"
                if not is_on_host or error.errno in _NOT_THE_HOSTS_FAULT:
                    raise OSError(error.errno, error.strerror, path) from None
                self.refused[path] = os.strerror(error.errno or 0)
        if not self.refused:
            self._finish()

    def overlay(
        self, path: str, beneath: str, stores: str, masks: list[str], layers: list[str], upper: str
    ) -> None:
        """Capture writes to `path`, over the host's directory, an outline of it, or nothing.

        `stores` and `masks` are relative paths at which the host's directory shows nothing.
        """
        with ExitStack() as stack:
            lowest = [self._scratch()]
            if beneath == "outline":
                _outline(path, lowest[0])
            elif beneath == "host":
                with suppress(FileNotFoundError):  # It was removed since the plan was made.
                    lowest = self._masked(stack.enter_context(_opened(path)), stores, masks)
            mount_overlay(stack.enter_context(mount_point(_ROOT, path)), layers + lowest, upper)
        tidy_work_directory(upper)
        if beneath == "host":
            self.over_host.append((os.open(_ROOT + path, _PATH_ONLY), False))

    def read_only(self, path: str) -> None:
        """Show the host's own directory or file, and all that is mounted below it."""
        try:
            with (
                kernel.detached_copy(path, READ_ONLY | NO_DEVICES) as tree,
                mount_point(_ROOT, path, create=False) as target,
            ):
                kernel.attach(tree, target)
        except OSError as error:
            if path == "/":
                raise
            if error.errno != errno.EACCES:  # Or the user cannot reach it on the host either.
                self.left_out[path] = os.strerror(error.errno or 0)

    def leave_out(self, path: str) -> None:
        """Hide a mount that a read-only one has brought along, if the user can reach it."""
        with (
            suppress(PermissionError, FileNotFoundError),
            mount_point(_ROOT, path, create=False) as target,
        ):
            kernel.mount("hidden", target, "tmpfs", READ_ONLY, "mode=755")

    def empty(self, path: str, directories: list[str], keep_links: bool) -> None:
        """Cover a host directory with one that holds only the mount points named."""
        with mount_point(_ROOT, path) as target:
            kernel.mount("hidden", target, "tmpfs", options="mode=755")
        for entry in os.scandir(path) if keep_links else ():
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), _ROOT + entry.path)
        for directory in directories:
            os.makedirs(_ROOT + directory, exist_ok=True)
        kernel.make_read_only(_ROOT + path)

    def proc(self, path: str) -> None:
        with mount_point(_ROOT, path) as target:
            kernel.mount("proc", target, "proc", NO_SETUID | NO_DEVICES | NO_EXEC)
        proc = f"{_ROOT}/proc"
        self.descriptors["proc"] = os.open(proc, os.O_RDONLY)
        self.descriptors["last_pid"] = os.open(f"{proc}/sys/kernel/ns_last_pid", os.O_WRONLY)
        if _HAS_OWN_PID_MAX:
            with suppress(PermissionError):
                self.descriptors["pid_max"] = os.open(f"{proc}/sys/kernel/pid_max", os.O_WRONLY)
        # Root can set the host's kernel through these without any capability.
        for name in _KERNEL_SETTINGS if os.geteuid() == 0 else ():
            with suppress(FileNotFoundError):
                _bind_read_only(f"{proc}/{name}", f"{proc}/{name}")

    def devices(self, path: str, directories: list[str]) -> None:
        with mount_point(_ROOT, path) as target:
            kernel.mount("dev", target, "tmpfs", NO_SETUID, "mode=755")
        for name in _DEVICES:
            os.mknod(f"{_ROOT}/dev/{name}")
            _bind_read_only(f"/dev/{name}", f"{_ROOT}/dev/{name}")
        for name, target in _DEVICE_LINKS.items():
            os.symlink(target, f"{_ROOT}/dev/{name}")
        for directory in ("/dev/pts", CONTROL, *directories):
            os.makedirs(_ROOT + directory, exist_ok=True)
        options = "newinstance,ptmxmode=666,mode=620"
        kernel.mount("devpts", f"{_ROOT}/dev/pts", "devpts", NO_SETUID | NO_EXEC, options)
        kernel.make_read_only(f"{_ROOT}/dev")

    def _finish(self) -> None:
        """Enter the new root, keeping the cache as a working directory that no path leads to."""
        with suppress(OSError):
            kernel.mount("mqueue", queues := self._scratch(), "mqueue")
            self.descriptors["queues"] = os.open(queues, os.O_RDONLY)
        control = _ROOT + CONTROL
        kernel.mount(".", control, flags=BIND)
        cache = os.open(control, _PATH_ONLY)
        kernel.mount("control", control, "tmpfs", NO_SETUID | NO_DEVICES, "mode=755")
        self.descriptors["control"] = os.open(control, os.O_RDONLY)
        _bind_read_only(control, control)
        kernel.make_root(_ROOT)
        os.chdir(cache)
        os.close(cache)

    def _scratch(self) -> str:
        os.mkdir(path := f"{_STAGE}/{next(self._numbers)}")
        return path

    def _masked(self, host: str, stores: str, masks: list[str]) -> list[str]:
        """The layers that show `host` without some paths, even if those are made later."""
        if not (hidden := [stores, *masks] if stores else masks):
            return [host]
        mask = self._scratch()
        parents = sorted({path[:end] for path in hidden for end in _slashes(path)})
        for path in parents:
            os.mkdir(f"{mask}/{path}")
        for path in hidden:
            with suppress(FileExistsError):
                os.mknod(f"{mask}/{path}", stat.S_IFCHR)
        for path in parents:
            with suppress(FileNotFoundError, PermissionError):
                _copy_attributes(f"{host}/{path}", f"{mask}/{path}")
        if not stores:
            return [mask, host]
        # The kernel refuses a layer that lies beneath another layer, but not beneath a view of it.
        view = self._scratch()
        kernel.mount("host", view, "overlay", options=f"lowerdir={mask}:{host},{_FEATURES}")
        self.over_host.append((os.open(view, _PATH_ONLY), True))
        return [view]


def mount_overlay(target: str, layers: list[str], upper: str) -> None:
    # Without `volatile`, every unmount and fsync would wait for the disk. This is only a cache.
    # Without `xino`, `stat` gives a file the device of its layer. CRIU then takes a bound socket
    # for a deleted one, and cannot find watched or mapped files.
    options = f"lowerdir={':'.join(layers)},upperdir={upper},workdir={upper}.work,xino=on"
    kernel.mount("forkback", target, "overlay", NO_DEVICES, f"{options},volatile,{_FEATURES}")


def tidy_work_directory(upper: str) -> None:
    """Remove the mark against a second mount, which nothing here tries. It is 8 KB a sandbox."""
    mark = f"{upper}.work/work/incompat"
    with suppress(FileNotFoundError):
        os.chmod(f"{upper}.work/work", 0o700)  # Or its owner could not delete the store.
        os.unlink(f"{mark}/volatile/dirty")
        os.rmdir(f"{mark}/volatile")
        os.rmdir(mark)


@contextmanager
def mount_point(root: str, path: str, *, create: bool = True) -> Iterator[str]:
    """A name for `path` below `root`, that no planted symlink can redirect.

    With `create` it is a directory, made if need be. Without, it is whatever is there.
    """
    names = [name for name in path.split("/") if name]
    descriptor = os.open(root, _PATH_ONLY)
    try:
        for depth, name in enumerate(names, 1):
            flags = _PATH_ONLY if create or depth < len(names) else os.O_PATH | os.O_NOFOLLOW
            try:
                below = os.open(name, flags, dir_fd=descriptor)
            except FileNotFoundError:
                if not create:
                    raise
                os.mkdir(name, 0o755, dir_fd=descriptor)
                below = os.open(name, flags, dir_fd=descriptor)
            except NotADirectoryError:
                message = "a step replaced a directory on the way; revert that step"
                raise OSError(errno.ENOTDIR, message, path) from None
            os.close(descriptor)
            descriptor = below
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


@contextmanager
def _opened(path: str) -> Iterator[str]:
    """A name for a host directory that needs no quoting among mount options."""
    descriptor = os.open(path, _PATH_ONLY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _slashes(path: str) -> list[int]:
    return [place for place, char in enumerate(path) if char == "/"]


def _bind_read_only(source: str, target: str) -> None:
    kernel.mount(source, target, flags=BIND)
    kernel.make_read_only(target)


def _outline(host: str, target: str) -> None:
    """Copy a directory's top level: its links, its small files, and its directories left empty."""
    for entry in os.scandir(host):
        copy = f"{target}/{entry.name}"
        with suppress(OSError):
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), copy)
            elif entry.is_dir():
                os.mkdir(copy)
            elif entry.is_file() and entry.stat().st_size <= _SMALL_FILE:
                with open(entry.path, "rb") as source, open(copy, "wb") as destination:
                    destination.write(source.read())
                _copy_attributes(entry.path, copy)


def _copy_attributes(source: str, target: str) -> None:
    status = os.stat(source)
    if IS_ROOT:
        os.chown(target, status.st_uid, status.st_gid)
    os.chmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
