"""Finds out what works on this machine, by trying it."""

import os
from contextlib import suppress

from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.start import check_restarts
from forkback.sandbox.portable import landlock, policy
from forkback.sandbox.portable.clone import clone
from forkback.sandbox.portable.pool import WorkDirPool
from forkback.sandbox.portable.running import NO_MEMORY
from forkback.sandbox.portable.sandbox import PortableSandbox
from forkback.sandbox.protocol import Check, Job
from forkback.snapshot import files
from forkback.snapshot.snapshot import Snapshot

_SINCE = {
    landlock.ALLOWS_RENAMES: "before Linux 5.19, rename() fails across directories",
    landlock.STOPS_TRUNCATION: "before Linux 6.2, any file of yours can be truncated",
    landlock.STOPS_SIGNALS: "before Linux 6.12, commands can signal your other processes",
    landlock.CLOSES_SOCKETS: "before Linux 7.1, the host's Unix sockets are open",
}


def diagnose(pool: WorkDirPool, context: Context) -> list[Check]:
    sandbox = PortableSandbox("~doctor", pool)
    try:
        with pool.store.pinned(queue=False):
            empty = pool.store.put_snapshot(Snapshot())
            # The folder above a branch's files is in the store, and closed to it.
            job = Job("echo inside > trial && { ! echo outside > ../trial || rm ../trial; }")
            done = sandbox.run(empty, context, job)
        if done.exit_code or not sandbox.running:
            detail = f"a trial command ended with status {done.exit_code}: {done.text}"
            return [Check("sandbox", "failed", detail)]
        how = "clones" if _can_clone(sandbox.running.work_dir.paths.files) else "copies"
        return [
            Check("sandbox", "ok", f"each branch works in a directory of its own, made of {how}"),
            Check("captured", "ok", "the workspace and $TMPDIR"),
            *_confinement(policy.this_system(), was_refused=b"../trial" in done.output),
            check_restarts(pool.store),
            Check("processes", "warning", f"forks restart them, as {NO_MEMORY}"),
        ]
    finally:
        sandbox.drop()


def _can_clone(path: str) -> bool:
    with suppress(OSError), files.directory(path) as top, files.opened(b"trial", top) as source:
        clone(source, top, os.urandom(6).hex().encode())
        return True
    return False


def _confinement(system: policy.System, *, was_refused: bool) -> list[Check]:
    if not system.confines:
        return [Check("enforced", "warning", f"only variables, as {policy.NO_CONFINEMENT}")]
    if not was_refused:
        return [Check("enforced", "failed", "a trial command wrote outside its branch")]
    if system.has_seatbelt:
        return [Check("enforced", "ok", "by Seatbelt: paths, network and variables, but no limits")]
    enforced = (
        f"by Landlock {system.landlock}: writes to the host, credentials, variables, network "
        "`none`, and paths that are not inside a writable folder, but no limits"
    )
    gaps = ["a program that ignores the proxy reaches any host, the loopback too, unlogged"]
    gaps += (gap for since, gap in _SINCE.items() if system.landlock < since)
    return [Check("enforced", "ok", enforced), Check("open", "warning", "; ".join(gaps))]
