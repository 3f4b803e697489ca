"""Process 1 of a sandbox, and the small parent that forks it.

Init keeps its capabilities, so it only mounts and starts programs, and only when the daemon asks.
When its link to the daemon closes it exits, and the kernel ends everything in its namespaces.
"""

import ctypes
import errno
import gc
import os
import resource
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from forkback.sandbox import file_server
from forkback.sandbox.libc import adopt_orphans
from forkback.sandbox.linux import kernel, link, parent_shell, subordinate
from forkback.sandbox.linux.checkpoints import ipc, pkeys, relock, runner, terminals, tracee
from forkback.sandbox.linux.children import Program, until_exec, waiting_for_children
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.link import Descriptors
from forkback.sandbox.linux.mounts import binds, plan
from forkback.sandbox.linux.mounts.rootfs import RootBuilder, mount_overlay, mount_point
from forkback.sandbox.linux.network.rules import open_network
from forkback.snapshot import owners

SHELL_PIDS, _FIRST_PID = range(50, 100), 100
"""The ids below these stay free for the CRIU that restores a sandbox."""
_NEVER_REUSED, _MOST_BOUNDED = 300, 1 << 18
# What a package manager needs: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID,
# NET_BIND_SERVICE, SYS_CHROOT and SETFCAP. None reaches a mount, a device or the host.
_ROOT_KEEPS = (0, 1, 3, 4, 5, 6, 7, 10, 18, 31)
# With one id there is no other user to become, and CRIU could not restore SETUID.
_ONE_ID_KEEPS = tuple(each for each in _ROOT_KEEPS if each != kernel.SET_USER)


def fork_inits(requests: socket.socket) -> NoReturn:
    """Start an init for each link received. Forking this is far quicker than starting Python."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0o022)
    owners.are_real()  # An init must not look for itself, as its own namespace may differ.
    kernel.look_up_calls()
    gc.freeze()  # A collection in an init would otherwise touch, and so copy, every page.
    with suppress(EOFError, ConnectionError):
        while True:
            is_for_image, library, [descriptor] = link.receive(requests)
            quick = parent_shell.load(library) if library else None
            with socket.socket(fileno=descriptor) as daemon:
                try:
                    if is_for_image and not IS_ROOT:
                        _fork_as_image_root(requests, daemon, quick)
                    elif kernel.fork_into(kernel.CONTAINER) == 0:
                        requests.close()
                        _serve(daemon, _ROOT_KEEPS if IS_ROOT else (), quick)
                except OSError as error:
                    with suppress(OSError, EOFError):
                        link.receive(daemon)
                        link.send(daemon, error.errno, error.strerror)
    os._exit(0)


def _fork_as_image_root(
    requests: socket.socket, daemon: socket.socket, quick: ctypes.CDLL | None
) -> None:
    """An image expects to be run by root, whom a plain user is in a further user namespace."""
    ids, has_others = (os.geteuid(), os.getegid()), owners.are_real()
    parent, child = socket.socketpair()
    with parent, child:
        if pid := kernel.fork_into(kernel.CONTAINER | kernel.NEW_USER):
            if has_others:  # Only a process outside the namespace may map more ids than one.
                subordinate.map_for_image(pid)
            parent.send(b"\n")
            return
        with until_exec():
            requests.close()
            parent.close()
            if not child.recv(1):
                raise EOFError
            child.close()
            if not has_others:
                kernel.map_ids((0, 0), ids)
            _serve(daemon, _ROOT_KEEPS if has_others else _ONE_ID_KEEPS, quick)


def _serve(
    daemon: socket.socket, capabilities: tuple[int, ...], quick: ctypes.CDLL | None
) -> NoReturn:
    """Answer each request with 0 and its result, or with an error's number and text."""
    init = Init(capabilities, quick)
    try:
        while True:
            number, *arguments = link.receive(daemon)
            try:
                code, result = 0, REQUESTS[number](init, *arguments)
            except OSError as error:
                where = f", at {error.filename!r}" if error.filename else ""
                code, result = error.errno or errno.EIO, f"{error.strerror}{where}"
            link.send(daemon, code, result)
            for field in (*arguments, result):
                for descriptor in field if isinstance(field, Descriptors) else ():
                    os.close(descriptor)
    finally:
        os._exit(0)


class Init:
    """Each public method is a request, which `Container.ask` types by the method's signature."""

    def __init__(self, capabilities: tuple[int, ...], quick: ctypes.CDLL | None) -> None:
        self._quick = quick
        """The library that starts the parent shell, if there is one."""
        self._capabilities = capabilities
        """Those that commands keep."""

    def build(self, mounts: plan.Packed, shell: Program) -> tuple[dict[str, str], dict[str, str]]:
        """Return the overlays that were refused and the mounts that were left out, with reasons."""
        self._shell = shell
        builder = RootBuilder()
        builder.carry_out(plan.unpack(mounts))
        self._held, self._over_host = builder.descriptors, builder.over_host
        return builder.refused, builder.left_out

    def hand_over(self, intercept: bool) -> Descriptors:
        """Init's own process, its root, /proc, the control directory and the network's sockets."""
        proc, control = self._held.pop("proc"), self._held.pop("control")
        root = os.open("/", os.O_PATH)
        sockets = (each.detach() for each in open_network(intercept))
        return Descriptors([kernel.open_process(1), root, proc, control, *sockets])

    def mount_workspace(self, path: str, layers: list[str], upper: str) -> None:
        with mount_point("/", path) as target:
            mount_overlay(target, layers, upper)

    def apply_rules(self, rules: dict[str, str], workspace: str) -> list[str]:
        return binds.apply_rules(rules, workspace)

    def close_sockets(self, paths: list[str]) -> None:
        for path in paths:
            with suppress(OSError):
                if binds.is_socket(path):
                    binds.close_file(path)

    def bound_processes(self, limit: int) -> None:
        """Have the kernel stop a fork bomb, a little above the limit that the daemon watches."""
        if "pid_max" in self._held and limit < _MOST_BOUNDED:
            with suppress(OSError):
                os.pwrite(self._held["pid_max"], b"%d" % (_NEVER_REUSED + 4 * limit), 0)

    def bind(self, source: str, target: str) -> None:
        kernel.mount(source, target, flags=kernel.BIND)

    def mount_scratch(self, path: str) -> None:
        kernel.mount("scratch", path, "tmpfs", kernel.NO_SETUID | kernel.NO_DEVICES, "size=25%")

    def unmount(self, path: str) -> None:
        kernel.unmount(path)

    def see_host_afresh(self) -> None:
        """Show the host's latest files. An overlay caches each lookup, even of a missing name."""
        for descriptor, read_only in reversed(self._over_host):
            kernel.forget_lookups(descriptor, read_only=read_only)

    def has_leftovers(self) -> bool:
        """Whether ended processes left IPC objects, or connections that are still closing."""
        queues = "queues" in self._held and os.listdir(self._held["queues"])
        is_closing = b" tw 0 " not in _read("/proc/net/sockstat")
        return ipc.has_objects() or bool(queues) or is_closing

    def start_shell(self, first_pid: int) -> int:
        """Start the parent of all commands, and give its id."""
        self._next_pid(SHELL_PIDS[0])
        first_pids = (_FIRST_PID, max(first_pid, _FIRST_PID))
        last_pid = self._held["last_pid"]
        return parent_shell.start(
            self._quick, self._shell, self._capabilities, last_pid, first_pids
        )

    def serve_files(
        self, umask: int, largest_file: int | None, ids: list[int], pipes: Descriptors
    ) -> int:
        """Fork a file server that may do what a command may, and give its id.

        The pipes carry its call, its reply and its exit status. `ids` is empty, or holds the user
        to become, its group and its further groups.
        """
        if not (pid := os.fork()):
            with until_exec():
                for number, descriptor in enumerate(pipes):
                    os.dup2(descriptor, number)
                os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
                os.chdir("/")
                os.umask(umask)
                if largest_file is not None:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
                kernel.drop_to(self._capabilities)
                if ids:
                    os.setgroups(ids[2:])
                    os.setgid(ids[1])
                    os.setuid(ids[0])
                os.write(2, b"%d" % file_server.serve(0, 1))
        return pid

    def end_all(self) -> None:
        """When this replies, every id but init's is free again."""
        assert os.getpid() == 1, "-1 must mean only the sandbox's own processes"
        with suppress(ProcessLookupError, ChildProcessError), waiting_for_children():
            os.kill(-1, signal.SIGKILL)
            while True:
                os.wait()

    def dump(self, criu: Program, descriptors: Descriptors) -> int:
        with waiting_for_children():
            return runner.dump(criu, descriptors)

    def begin_restore(self, shell: int, criu: Program, descriptors: Descriptors) -> Descriptors:
        """Run CRIU from a process with the id `shell`, which then becomes the parent shell.

        It gives a link to that process, which takes the id of the checkpoint's shell and the next
        free id, and answers with CRIU's status. The checkpoint's shell cannot go on as the parent:
        while CRIU rebuilds sessions whose leaders have ended, it would not yet adopt their orphans.
        """
        daemons, its = link.pair()
        self._next_pid(shell)
        if not os.fork():
            with until_exec(), waiting_for_children():
                daemons.close()
                adopt_orphans()
                self._next_pid(2)
                pid = runner.start_restore(criu, descriptors)
                old_shell, next_pid = link.receive(its)
                if (status := runner.wait(pid, {})) == 0:
                    ipc.join_namespace_of(old_shell)
                    os.kill(old_shell, signal.SIGKILL)
                    os.waitpid(old_shell, 0)
                self._next_pid(max(next_pid, _FIRST_PID))
                link.send(its, status)
                parent_shell.become(self._shell, self._capabilities)
        its.close()
        return Descriptors([daemons.detach()])

    def take_locks(self, pid: int, locks: list[relock.Lock]) -> None:
        with waiting_for_children():
            relock.take_locks(pid, locks)

    def assign_keys(self, pid: int, ranges: list[pkeys.KeyedRange]) -> bool:
        with waiting_for_children():
            return pkeys.assign(pid, ranges)

    def discard_pending_stop(self, pid: int) -> None:
        with waiting_for_children():
            tracee.discard_pending_stop(pid)

    def reopen_terminal(self, pid: int, numbers: list[int]) -> None:
        with waiting_for_children():
            terminals.reopen(pid, numbers)

    def expect_ipc_namespace(self) -> None:
        ipc.cover_limits()

    def join_ipc_namespace(self, pid: int) -> None:
        """Make the IPC namespace that CRIU restored a process in the sandbox's own."""
        ipc.uncover_limits()
        ipc.join_namespace_of(pid)

    def advance_clocks(self, monotonic: int, boot: int) -> None:
        """Put the clocks of all later processes ahead, by so many seconds."""
        kernel.unshare(kernel.NEW_TIME)
        self._quick = None  # Older kernels refuse `vfork` from now on.
        with open("/proc/self/timens_offsets", "r+") as offsets:
            inherited = [int(line.split()[1]) for line in offsets]
            offsets.seek(0)
            offsets.write(f"1 {inherited[0] + monotonic} 0\n7 {inherited[1] + boot} 0\n")

    def open_socket(self, family: int, kind: int, protocol: int) -> Descriptors:
        """A socket in the sandbox's own network, for the daemon to use."""
        return Descriptors([socket.socket(family, kind, protocol).detach()])

    def _next_pid(self, pid: int) -> None:
        os.pwrite(self._held["last_pid"], b"%d" % (pid - 1), 0)


REQUESTS = [method for name, method in vars(Init).items() if not name.startswith("_")]


def _read(path: str) -> bytes:
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""
