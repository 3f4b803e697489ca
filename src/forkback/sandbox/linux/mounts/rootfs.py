"""Builds the filesystem that a sandbox sees. This runs in its init, in the cache directory."""

import errno
import itertools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from forkback.sandbox.linux import kernel
from forkback.sandbox.linux.kernel import BIND, IS_ROOT, NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY
from forkback.sandbox.linux.mounts import plan
from forkback.sandbox.pathnames import ancestors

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
_HOSTS = b"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 %s\n"
_SMALL_FILE = 1 << 20
_PATH_ONLY = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
# With `index` or `metacopy`, a layer would depend on the very layers that it was made over.
# Only root may use redirects, and only root may set the `trusted.` attributes that are the default.
_FEATURES = "index=off,metacopy=off," + ("redirect_dir=on" if IS_ROOT else "userxattr")
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_NOT_THE_HOSTS_FAULT = (*_EXHAUSTED, errno.ENOENT, errno.ENOTDIR)


class RootBuilder:
    def __init__(self) -> None:
        kernel.stop_sharing_mounts()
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

    def carry_out(self, mounts: list[plan.Mount]) -> None:
        """If any overlay is refused, the result is of no use, and the daemon plans anew."""
        for mount in mounts:
            try:
                self._make(mount)
            except OSError as error:
                is_on_host = isinstance(mount, plan.Overlay) and mount.beneath == "host"
                if not is_on_host or error.errno in _NOT_THE_HOSTS_FAULT:
                    raise OSError(error.errno, error.strerror, mount.path) from None
                self.refused[mount.path] = os.strerror(error.errno or 0)
        if not self.refused:
            self._finish()

    def _make(self, mount: plan.Mount) -> None:
        match mount:
            case plan.Overlay():
                self._overlay(mount)
            case plan.ImageRoot():
                self._image_root(mount)
            case plan.ReadOnly(path):
                self._read_only(path)
            case plan.Empty():
                _empty(mount)
            case plan.Devices():
                _devices(mount)
            case plan.Proc(path):
                self._proc(path)

    def _overlay(self, overlay: plan.Overlay) -> None:
        with ExitStack() as stack:
            lowest = [self._scratch()]
            if overlay.beneath == "outline":
                _outline(overlay.path, lowest[0])
            elif overlay.beneath == "host":
                with suppress(FileNotFoundError):  # It was removed since the plan was made.
                    host = stack.enter_context(mount_point("/", overlay.path, create=False))
                    lowest = self._host_layers(host, overlay)
            target = stack.enter_context(mount_point(_ROOT, overlay.path))
            mount_overlay(target, overlay.layers + lowest, overlay.upper)
        tidy_work_directory(overlay.upper)
        if overlay.beneath == "host":
            self.over_host.append((os.open(_ROOT + overlay.path, _PATH_ONLY), False))

    def _image_root(self, root: plan.ImageRoot) -> None:
        """Two layers supply what an image leaves to its runtime, so no step has to hold that."""
        above, beneath = self._scratch(), self._scratch()
        os.mkdir(f"{above}/etc")
        with open(f"{above}/etc/hosts", "wb") as hosts:
            hosts.write(_HOSTS % os.fsencode(os.uname().nodename))
        for path in ("/dev", "/proc", "/sys", "/tmp", root.workdir):
            os.makedirs(beneath + path, exist_ok=True)
        os.chmod(f"{beneath}/tmp", 0o1777)
        with ExitStack() as stack:
            image = (mount_point("/", layer, create=False) for layer in root.image)
            lowest = [above, *map(stack.enter_context, image), beneath]
            mount_overlay(_ROOT, root.layers + lowest, root.upper)
        tidy_work_directory(root.upper)

    def _read_only(self, path: str) -> None:
        try:
            with (
                kernel.detached_copy(path, READ_ONLY | NO_DEVICES) as tree,
                mount_point(_ROOT, path, create=False) as target,
            ):
                kernel.attach(tree, target)
        except OSError as error:
            if path == "/":
                raise
            if error.errno != errno.EACCES:  # What the user cannot reach will not be missed.
                self.left_out[path] = os.strerror(error.errno or 0)

    def _proc(self, path: str) -> None:
        _mount_new("proc", path, NO_SETUID | NO_DEVICES | NO_EXEC)
        proc = _ROOT + path
        self.descriptors["proc"] = os.open(proc, os.O_RDONLY)
        self.descriptors["last_pid"] = os.open(f"{proc}/sys/kernel/ns_last_pid", os.O_WRONLY)
        if _HAS_OWN_PID_MAX:
            with suppress(PermissionError):
                self.descriptors["pid_max"] = os.open(f"{proc}/sys/kernel/pid_max", os.O_WRONLY)
        # The kernel checks only the user for these, so root could set them with no capability.
        for name in _KERNEL_SETTINGS if os.geteuid() == 0 else ():
            with suppress(FileNotFoundError):
                _bind_read_only(f"{proc}/{name}", f"{proc}/{name}")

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

    def _host_layers(self, host: str, overlay: plan.Overlay) -> list[str]:
        """The layers that show `host` without the stores and the whiteouts, even later ones."""
        if not (hidden := [f"/{path}" for path in (overlay.stores, *overlay.whiteouts) if path]):
            return [host]
        layer = self._scratch()
        parents = sorted({parent for path in hidden for parent in ancestors(path)} - {"/"})
        for path in parents:
            os.mkdir(layer + path)
        for path in hidden:
            with suppress(FileExistsError):
                os.mknod(layer + path, stat.S_IFCHR)  # To overlayfs, device 0:0 is a whiteout.
        # The topmost layer that has a directory gives it its owner, mode and times.
        for path in parents:
            with suppress(FileNotFoundError, PermissionError):
                _copy_attributes(host + path, layer + path)
        if not overlay.stores:
            return [layer, host]
        # The branch's layers lie in the stores, and the kernel refuses a layer that lies inside
        # another. A second overlay of the host's directory counts as a different filesystem.
        view = self._scratch()
        kernel.mount("host", view, "overlay", options=f"lowerdir={layer}:{host},{_FEATURES}")
        self.over_host.append((os.open(view, _PATH_ONLY), True))
        return [view]


def mount_overlay(target: str, layers: list[str], upper: str) -> None:
    # Without `volatile`, every unmount and fsync would wait for the disk. This is only a cache.
    # Without `xino`, `stat` gives a file the device of its layer. CRIU then takes a bound socket
    # for a deleted one, and cannot find watched or mapped files.
    options = f"lowerdir={':'.join(layers)},upperdir={upper},workdir={upper}.work,xino=on"
    kernel.mount("forkback", target, "overlay", NO_DEVICES, f"{options},volatile,{_FEATURES}")


def tidy_work_directory(upper: str) -> None:
    """Free the 8 KB with which `volatile` forbids a second mount, which nothing here tries."""
    mark = f"{upper}.work/work/incompat"
    with suppress(FileNotFoundError):
        os.chmod(f"{upper}.work/work", 0o700)  # The kernel's mode 0 would stop `rm -r`.
        os.unlink(f"{mark}/volatile/dirty")
        os.rmdir(f"{mark}/volatile")
        os.rmdir(mark)


@contextmanager
def mount_point(root: str, path: str, *, create: bool = True) -> Iterator[str]:
    """A name for `path` below `root` that needs no quoting, and that no symlink can redirect.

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


def _mount_new(filesystem: str, path: str, flags: int = 0, options: str = "") -> None:
    with mount_point(_ROOT, path) as target:
        kernel.mount(filesystem, target, filesystem, flags, options)


def _empty(mount: plan.Empty) -> None:
    _mount_new("tmpfs", mount.path, options="mode=755")
    for entry in os.scandir(mount.path) if mount.keeps_links else ():
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), _ROOT + entry.path)
    for directory in mount.mount_points:
        os.makedirs(_ROOT + directory, exist_ok=True)
    kernel.make_read_only(_ROOT + mount.path)


def _devices(mount: plan.Devices) -> None:
    """The kernel lets no device be made in a user namespace, so the host's are bound instead."""
    _mount_new("tmpfs", mount.path, NO_SETUID, "mode=755")
    for name in _DEVICES:
        os.mknod(f"{_ROOT}/dev/{name}")
        _bind_read_only(f"/dev/{name}", f"{_ROOT}/dev/{name}")
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"{_ROOT}/dev/{name}")
    for directory in (CONTROL, *mount.mount_points):
        os.makedirs(_ROOT + directory, exist_ok=True)
    _mount_new("devpts", "/dev/pts", NO_SETUID | NO_EXEC, "newinstance,ptmxmode=666,mode=620")
    kernel.make_read_only(f"{_ROOT}/dev")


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
