"""Starts processes again when their memory is lost, and tells of any that do not stay up."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from forkback.notices import Notice, Notices, shortened
from forkback.sandbox.daemon.registry import ProcessRegistry
from forkback.sandbox.output import Output
from forkback.sandbox.preload import with_libraries
from forkback.snapshot.snapshot import ProcessRecord, User
from forkback.store.objects import Objects

_QUIET_SECONDS, _PATIENCE_SECONDS = 0.05, 3.0
_WATCHED_SECONDS = 10.0
"""Some servers retry for a while before they give up, as nginx does when its port is taken."""
_NAME_LENGTH = 80
_OUTPUT_TOLD = 400
_BY_NAME_OR_EXECUTABLE = b"""command -v -- "$1" >/dev/null && exec "$@"
name=$1; shift
case ${0##*/} in *"${name##*/}"*) exec "$0" "$@"; esac
[ -x /bin/bash ] && exec /bin/bash -c 'exec -a "$0" "$@"' "$name" "$0" "$@"
exec "$0" "$@"
"""
"""If a program's name no longer leads to it, its executable, `$0`, is run instead.

A name that is no part of the executable's own may tell it what to do, as with BusyBox, so that is
kept, which only bash can do. Any other is replaced, as programs find their files by their name.
"""

Launch = Callable[[ProcessRecord], tuple[int, Output]]
"""Starts a process in the background, and returns its new id, or 0, and its output."""


class _Restart(NamedTuple):
    process: ProcessRecord
    pids: set[int]
    """The process that was started, and any that it left in its place as it became a daemon."""
    output: Output
    watched_until: float


class Restarts:
    def __init__(self, launch: Launch, registry: ProcessRegistry) -> None:
        self._launch = launch
        self._registry = registry
        self._watched: list[_Restart] = []

    def start(
        self, processes: Sequence[ProcessRecord], reason: str, *, of_many: bool = False
    ) -> Notice:
        """Start the processes anew, and give the notice that says how that went.

        `of_many` means that the sandbox's other processes were restored.
        """
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for process in leaders(processes):
            before = {live.pid for live in self._registry.live()}
            pid, output = self._launch(process)
            # The next one may need this one to be listening already.
            patience = max(deadline - time.monotonic(), 2 * _QUIET_SECONDS)
            self._registry.table.wait_for_quiet(_QUIET_SECONDS, patience)
            tops = {live.pid for live in self._registry.live() if not live.parent}
            pids = ({pid} | tops - before) - {0}
            for new_pid in pids:
                self._registry.record_restart(replace(process, pid=new_pid, restarted=reason))
            until = time.monotonic() + _WATCHED_SECONDS
            self._watched.append(_Restart(process, pids, output, until))
        names = names_of(leaders(processes), processes)
        notice = (
            f"Background processes were restarted, not restored: {names}. "
            f"Their memory is lost because {reason}."
        )
        if any(process.is_subshell and not process.parent for process in processes):
            notice += " A background part of a shell line, such as a loop, is not run again."
        if of_many:
            notice += " The others were restored with their memory."
        return Notice("processes-restarted", " ".join((notice, *self.take_failures())))

    def take_failures(self) -> Notices:
        """A notice for each process that has ended soon after its restart."""
        if not self._watched:
            return ()
        live = self._registry.live()
        alive = {process.pid for process in live} | {process.forked_from for process in live}
        ended = [restart for restart in self._watched if not restart.pids & alive]
        self._watched = [
            restart
            for restart in self._watched
            if restart.pids & alive and restart.watched_until > time.monotonic()
        ]
        return tuple(map(_failure, ended))


def _failure(restart: _Restart) -> Notice:
    notice = f"{names_of([restart.process])} has ended since its restart."
    if printed := restart.output.since(0).strip()[-_OUTPUT_TOLD:]:
        notice += f" It printed: {printed.decode(errors='replace')}"
    elif restart.process.log:
        notice += f" Its output is in {restart.process.log.decode(errors='replace')}."
    return Notice("restart-failed", notice)


def names_of(processes: Iterable[ProcessRecord], among: Sequence[ProcessRecord] = ()) -> str:
    named = (_best_known(process, among) for process in processes)
    return ", ".join(f"`{shortened(process.command, _NAME_LENGTH)}`" for process in named) or "none"


def _best_known(process: ProcessRecord, among: Sequence[ProcessRecord]) -> ProcessRecord:
    """Agents start a program by a long shell line, so its own name tells the user more."""
    children = [child for child in among if child.parent == process.pid]
    is_shell = process.executable.endswith(b"sh") and b"-c" in process.argv[1:3]
    starts_shell = b" ".join(process.argv[-3:-1]).endswith(b"sh -c")  # As a sandbox's tools do.
    if (is_shell or starts_shell) and len(process.command) > _NAME_LENGTH and len(children) == 1:
        return _best_known(children[0], among)
    return process


def leaders(processes: Sequence[ProcessRecord]) -> list[ProcessRecord]:
    """The processes that start all the others.

    A subshell is passed over, because its arguments are a whole shell line. Of the forks of one
    program, only one is taken, because it will fork the rest again.
    """
    subshells = {process.pid: process.parent for process in processes if process.is_subshell}
    by_start: dict[object, ProcessRecord] = {}
    for process in processes:
        parent = process.parent
        while parent in subshells:
            parent = subshells[parent]
        if parent == 0 and not process.is_subshell:
            by_start.setdefault((process.forked_from or process.pid, process.argv), process)
    return list(by_start.values())


def with_setpriv(user: User) -> list[bytes]:
    """The words that run a program as another user, with the host's own tool."""
    groups = b",".join(b"%d" % group for group in user.groups)
    with_groups = b"--groups=" + groups if groups else b"--clear-groups"
    return [b"setpriv", b"--reuid=%d" % user.uid, b"--regid=%d" % user.gid, with_groups]


def command_for(
    objects: Objects,
    process: ProcessRecord,
    libraries: Sequence[str],
    callers_variables: Mapping[str, str],
    own_variables: Mapping[str, str] = {},
    translate: Callable[[bytes], bytes] = bytes,
    become: Callable[[User], list[bytes]] | None = None,
) -> list[bytes]:
    """The arguments that start a process again, with its variables, user, umask and log.

    The sandbox's `own_variables` replace recorded ones, and `translate` maps recorded paths.
    A variable that was recorded without its value gets the caller's. In an image, `become` gives
    the words that change the user.
    """
    recorded = os.fsdecode(translate(objects.get(process.environment))).split("\0")
    variables = dict(pair.split("=", 1) for pair in recorded if pair.find("=") > 0)
    variables |= {name: callers_variables[name] for name in recorded if name in callers_variables}
    variables = with_libraries({**variables, **own_variables}, libraries)
    argv = list(map(translate, process.argv))
    user = process.user if become or os.geteuid() == 0 else None
    groups = b",".join(b"%d" % group for group in user.groups) if user else b""
    if process.root:
        as_user = (
            [b"--userspec=%d:%d" % (user.uid, user.gid), b"--groups=" + groups] if user else []
        )
        argv = [b"/usr/sbin/chroot", *as_user, translate(process.root), *argv]
    else:
        argv = [b"/bin/sh", b"-c", _BY_NAME_OR_EXECUTABLE, translate(process.executable), *argv]
    pairs = (os.fsencode(f"{name}={value}") for name, value in variables.items())
    argv = [b"/usr/bin/env", b"-i", b"--", *pairs, *argv]
    # The user changes before the variables are set, because some variables make code run.
    if user and not process.root:
        argv = [*(become or with_setpriv)(user), *argv]
    script = b'exec "$@" >>"$0" 2>&1' if process.log else b'exec "$@"'
    if process.umask is not None:
        script = b"umask %o; %s" % (process.umask, script)
    return [b"/bin/sh", b"-c", script, translate(process.log) or b"sh", *argv]
