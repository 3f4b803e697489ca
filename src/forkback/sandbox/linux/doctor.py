"""Finds out what works on this machine, by trying it."""

import os
import shlex
import sys

from forkback.errors import ForkbackError
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.start import check_restarts
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.checkpoints.criu import HOW_TO_GET
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.sandbox import LinuxSandbox
from forkback.sandbox.linux.spare import Spare
from forkback.sandbox.protocol import Check, Job
from forkback.snapshot.snapshot import Snapshot

_PYTHON = f"{shlex.quote(os.path.realpath(sys.executable))} -ISc"
# It goes on in the background as a copy of `cat` under home, and keeps a Unix socket listening.
_START_TRIAL = f"""
home=$(mktemp -d ~/.forkback-doctor-XXXXXX || mktemp -d) && cp /bin/cat "$home" || exit
mkfifo input && {_PYTHON} '
import os, socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind("socket")
listener.listen()
listener.set_inheritable(True)
os.dup2(os.open("input", os.O_RDWR), 0)
os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
started, starting = os.pipe()
if os.fork() == 0:
    os.execv(sys.argv[1], ["cat"])
os.close(starting)
os.read(started, 1)' "$home/cat"
"""
_NEW_WORK = {
    "a restored program under home does not answer": (
        "echo new > input; until [ -s output ]; do sleep 0.01; done"
    ),
    "a restored server's Unix socket cannot be reached": (
        f"{_PYTHON} 'import socket; socket.socket(socket.AF_UNIX).connect(\"socket\")'"
    ),
}


def diagnose(pool: Pool, checkpoints: CheckpointCache, context: Context) -> list[Check]:
    unused = Spare(pool, checkpoints)
    original, fork = (
        LinuxSandbox("~doctor", pool, checkpoints, unused),
        LinuxSandbox("~doctor's fork", pool, checkpoints, unused),
    )
    try:
        with pool.store.pinned(queue=False):
            empty = pool.store.put_snapshot(Snapshot())
            started = original.run(empty, context, Job(_START_TRIAL, timeout=30))
            if started.exit_code or not original.running:
                detail = f"a trial command ended with status {started.exit_code}: {started.text}"
                return [Check("sandbox", "failed", f"{detail}. It needs /bin/sh and setsid.")]
            container = original.running.container
            return [
                Check(
                    "sandbox", "ok", f"namespaces and overlayfs work on Linux {os.uname().release}"
                ),
                Check(
                    "captured",
                    "ok",
                    ", ".join(z or "the workspace" for z in container.overlays.by_mount_point),
                ),
                Check("enforced", "ok", "paths, network, variables, memory, processes and disk"),
                *(Check("mounts", "warning", notice) for notice in container.mount_notices),
                _network(container.network.has_gateway),
                _renames(container.has_preload),
                check_restarts(pool.store),
                _processes(fork, original.capture(empty).snapshot, context),
            ]
    finally:
        original.drop()
        fork.drop()


def _network(has_gateway: bool) -> Check:
    if has_gateway:
        return Check("network", "ok", "any TCP client can reach an allowed host, and DNS works")
    detail = (
        "only programs that use http_proxy and https_proxy can connect, and there is no DNS. The "
        "kernel needs the modules nf_tables, nft_tproxy, nft_socket, nft_log and nfnetlink_log. "
        "Load them with modprobe, and run `forkback stop`."
    )
    return Check("network", "warning", detail)


def _renames(has_preload: bool) -> Check:
    if IS_ROOT or has_preload:
        return Check("renames", "ok", "directories from earlier steps can be renamed")
    detail = (
        "rename() fails on directories from earlier steps; mv works. Install a C compiler (cc)."
    )
    return Check("renames", "warning", detail)


def _processes(fork: LinuxSandbox, at: bytes, context: Context) -> Check:
    try:
        fork.wake(at, context, strict=True)
        for failure, line in _NEW_WORK.items():
            if fork.run(at, context, Job(line, timeout=10)).exit_code:
                return Check("processes", "warning", failure)
        detail = "CRIU restored a program under home in a fork, with its Unix socket"
        return Check("processes", "ok", detail)
    except ForkbackError as error:
        reason = str(error.__cause__ or error)
        detail = f"forks will restart processes, not restore them: {reason}. {HOW_TO_GET}."
        return Check("processes", "warning", detail)
