"""Process 1 of a sandbox, and the small parent that forks it.

Init keeps its capabilities, so it only mounts and starts programs, and only when the keeper asks.
When its link to the keeper closes it exits, and the kernel ends everything in its namespaces.
"""

import fcntl
import os
import signal
import socket
import struct
from contextlib import suppress
from typing import Any, NoReturn

from forkback.sandbox.linux import kernel, link
from forkback.sandbox.linux.rootfs import CONTROL, IS_ROOT, RootBuilder, mount_overlay, mount_point

PROXY_PORT = 61080
"""On each sandbox's own loopback, above the ports that the kernel hands out."""
FIRST_PID = 100
"""Commands start here, which leaves the lower ids free for the CRIU that restores them."""

_NAMESPACES = kernel.NEW_MOUNT | kernel.NEW_PID | kernel.NEW_NET | kernel.NEW_IPC | kernel.NEW_UTS
# What a package manager needs: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID,
# NET_BIND_SERVICE, SYS_CHROOT and SETFCAP. None reaches a mount, a device or the host.
_ROOT_KEEPS = (0, 1, 3, 4, 5, 6, 7, 10, 18, 31)
# With SETUID, CRIU tries to become root, who does not exist in a plain user's namespace.
_USER_PASSES_ON = set(kernel.ALL_CAPABILITIES) - {7}
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_SIGNALS_PYTHON_SETS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD)

Reply = tuple[Any, list[int]]


def fork_inits(requests: socket.socket) -> NoReturn:
    """Start an init for each link received. Forking this is far quicker than starting Python."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0o022)
    with suppress(EOFError, ConnectionError):
        while True:
            _, (descriptor,) = link.receive(requests)
            with socket.socket(fileno=descriptor) as keeper:
                try:
                    if kernel.fork_into(_NAMESPACES) == 0:
                        requests.close()
                        Init(keeper).serve()
                except OSError as error:
                    with suppress(OSError, EOFError):
                        link.receive(keeper)
                        link.send(keeper, (error.errno, error.strerror))
    os._exit(0)


class Init:
    """Each public method is a request. Its reply is a value and descriptors to hand over."""

    def __init__(self, keeper: socket.socket) -> None:
        self._keeper = keeper
        self._last_pid = -1

    def serve(self) -> NoReturn:
        try:
            while True:
                (request, *arguments), received = link.receive(self._keeper)
                try:
                    value, descriptors = getattr(self, request)(*arguments, *received)
                    link.send(self._keeper, (0, value), descriptors)
                except OSError as error:
                    descriptors = []
                    link.send(
                        self._keeper, (error.errno, f"{error.strerror} {error.filename or ''}")
                    )
                for descriptor in (*received, *descriptors):
                    os.close(descriptor)
        finally:
            os._exit(0)

    def build(self, plan: list[tuple[Any, ...]]) -> Reply:
        builder = RootBuilder()
        for step, *arguments in plan:
            getattr(builder, step)(*arguments)
        builder.finish()
        self._last_pid = builder.descriptors["last_pid"]
        proxy = socket.socket()
        fcntl.ioctl(proxy, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        proxy.bind(("127.0.0.1", PROXY_PORT))
        proxy.listen(256)
        proc, control = builder.descriptors["proc"], builder.descriptors["control"]
        return None, [os.pidfd_open(1), os.open("/", os.O_PATH), proc, control, proxy.detach()]

    def mount_workspace(self, path: str, layers: list[str], upper: str) -> Reply:
        with mount_point("/", path) as target:
            mount_overlay(target, layers, upper)
        return None, []

    def unmount_workspace(self, path: str) -> Reply:
        kernel.unmount(path)
        return None, []

    def start_shell(self, script: str) -> Reply:
        """Start the parent of all commands, without the capabilities to leave the sandbox."""
        self.next_pid(FIRST_PID)
        if pid := os.fork():
            return pid, []
        try:
            os.setsid()
            os.chdir("/")
            os.dup2(os.open(f"{CONTROL}/jobs", os.O_RDWR), 0)
            os.dup2(os.open(f"{CONTROL}/results", os.O_WRONLY), 1)
            os.dup2(os.open("/dev/null", os.O_WRONLY), 2)
            kernel.adopt_orphans()
            kernel.keep_only(_ROOT_KEEPS if IS_ROOT else ())
            _execute(["/bin/sh", "-c", script], {})
        finally:
            os._exit(127)

    def run_privileged(self, argv: list[str], env: dict[str, str], *descriptors: int) -> Reply:
        """Run a program with init's capabilities, and with the descriptors as 3, 4 and so on."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (pid := os.fork()):
            try:
                moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 64) for each in descriptors]
                for number, descriptor in enumerate(moved, 3):
                    os.dup2(descriptor, number)
                if not IS_ROOT:
                    kernel.pass_on(_USER_PASSES_ON)
                _execute(argv, env)
            finally:
                os._exit(127)
        while (ended := os.wait())[0] != pid:
            pass
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        return os.waitstatus_to_exitcode(ended[1]), []

    def next_pid(self, pid: int) -> Reply:
        os.pwrite(self._last_pid, b"%d" % (pid - 1), 0)
        return None, []

    def advance_clocks(self, monotonic: int, boot: int) -> Reply:
        """Put the clocks of all later processes ahead, by so many seconds."""
        kernel.unshare(kernel.NEW_TIME)
        with open("/proc/self/timens_offsets", "r+") as offsets:
            inherited = [int(line.split()[1]) for line in offsets]
            offsets.seek(0)
            offsets.write(f"1 {inherited[0] + monotonic} 0\n7 {inherited[1] + boot} 0\n")
        return None, []

    def open_socket(self, family: int) -> Reply:
        """A socket on the sandbox's own loopback, for the keeper to connect."""
        return None, [socket.socket(family).detach()]


def _execute(argv: list[str], env: dict[str, str]) -> NoReturn:
    for number in _SIGNALS_PYTHON_SETS:
        signal.signal(number, signal.SIG_DFL)
    os.execve(argv[0], argv, env)
