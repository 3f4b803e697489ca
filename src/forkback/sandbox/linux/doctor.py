"""Finds out what works on this machine, by trying it."""

import os

from forkback.errors import ForkbackError
from forkback.sandbox.daemon.request import Caller, Context
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.checkpoints.criu import HOW_TO_GET
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.session import Session
from forkback.sandbox.protocol import Check, Job
from forkback.snapshot.snapshot import Snapshot


def diagnose(pool: Pool, checkpoints: CheckpointCache, context: Context) -> list[Check]:
    original, fork = (
        Session("~doctor", pool, checkpoints),
        Session("~doctor's fork", pool, checkpoints),
    )
    try:
        with pool.store.pinned(queue=False):
            empty = pool.store.put_snapshot(Snapshot())
            started = original.run(
                empty, context, Job("sleep 600 & echo $! >pid", timeout=30), Caller()
            )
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
                _renames(container.has_preload),
                _processes(fork, original.capture(empty).snapshot, context),
            ]
    finally:
        original.drop()
        fork.drop()


def _renames(has_preload: bool) -> Check:
    if IS_ROOT or has_preload:
        return Check("renames", "ok", "directories from earlier steps can be renamed")
    detail = (
        "rename() fails on directories from earlier steps; mv works. Install a C compiler (cc)."
    )
    return Check("renames", "warning", detail)


def _processes(fork: Session, at: bytes, context: Context) -> Check:
    try:
        fork.wake(at, context, strict=True)
        if fork.run(at, context, Job("kill -0 $(cat pid)", timeout=30), Caller()).exit_code == 0:
            return Check("processes", "ok", "CRIU dumped a process and restored it in a fork")
        reason = "the restored process ended"
    except ForkbackError as error:
        reason = str(error.__cause__ or error)
    detail = f"forks will restart processes, not restore them: {reason}. {HOW_TO_GET}."
    return Check("processes", "warning", detail)
