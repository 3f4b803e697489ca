"""`forkback exec`: one command as one step."""

import os
import select
import shlex
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from forkback.cli.opening import ImageChoice, find_workspace, open_branch, open_workspace
from forkback.cli.terminal import INTERRUPTED, notify
from forkback.errors import ForkbackError, UsageError
from forkback.repo.execute_shared import execute_shared
from forkback.repo.repo import Branch, core_of
from forkback.repo.report import explained
from forkback.repo.shared_writer import SharedWriter
from forkback.sandbox.child import unread_bytes
from forkback.sandbox.daemon.client import knock
from forkback.sandbox.process import Completed, Stream
from forkback.sandbox.protocol import Job
from forkback.store.location import store_path
from forkback.trace.permissions import Permissions

_OWN_FAILURE = 125
_NOT_FOUND = 127
_BROKEN_PIPE = 141
_UNREAD_LIMIT = 16 << 20


class _NobodyReadsError(Exception):
    pass


def execute(
    directory: str | None,
    name: str,
    command: Sequence[str],
    timeout: float | None = None,
    variables: Sequence[str] = (),
    permissions: Permissions | None = None,
    image: ImageChoice | None = None,
    *,
    interactive: bool = False,
    terminal: bool = False,
) -> int:
    """Gives the exit status."""
    try:
        env = dict(map(variable, variables))
        directory = directory or find_workspace()
        knock(store_path(os.path.realpath(directory)))  # A container is built while we prepare.
        with open_workspace(directory) as repo:
            branch = open_branch(repo, name, permissions, image, if_cheap=True)
            line, cwd = " ".join(map(quote, command)), callers_directory(branch)
            job = Job(line, cwd, env, timeout=timeout, interactive=interactive)
            with explained(), SharedWriter(core_of(repo), name, notify) as shared:
                done = _run(shared, job, on_terminal=terminal)
    except ForkbackError as error:
        notify([str(error)])
        return _OWN_FAILURE
    except _NobodyReadsError:
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        notify(["Interrupted."])
        return INTERRUPTED
    notify(notice for notice in done.notices if notice not in branch.notices)
    if not interactive and _has_piped_input():
        notify(["The input that is piped in was not read. `forkback exec -i` passes it on."])
    if done.exit_code == _NOT_FOUND and " " in command[0]:
        notify([f"To run a shell line, use: forkback exec -- sh -c {quote(command[0])}"])
    return done.exit_code


def _run(shared: SharedWriter, job: Job, *, on_terminal: bool) -> Completed:
    relay = _Relay()
    if not (job.interactive or on_terminal):
        return execute_shared(shared, job, relay)
    from forkback.cli.attach import UserTerminal, attached  # A plain `exec` must start quickly.

    if not on_terminal:
        return execute_shared(shared, job, relay, attached)
    with UserTerminal() as terminal:

        def show(stream: Stream, data: bytes) -> None:
            terminal.watch(data)
            relay(stream, data)

        attach = partial(attached, terminal=terminal, reads_input=job.interactive or os.isatty(0))
        return execute_shared(shared, replace(job, terminal=terminal.size), show, attach)


def _has_piped_input() -> bool:
    """An open pipe with nothing in it is common, as when a program starts us, and means nothing."""
    with suppress(OSError):
        mode = os.stat(0).st_mode
        return (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)) and unread_bytes(0) > 0
    return False


def variable(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(f"The variable {name!r} is not set. Export it, or use -e {name}=VALUE.")
    return name, value if equals else os.environ[name]


def quote(argument: str) -> str:
    try:
        return shlex.quote(os.fsencode(argument).decode())
    except UnicodeDecodeError:
        return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"


def callers_directory(branch: Branch) -> str | None:
    """Gives None, which means the top of the workspace, for a caller who is outside it too."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return None
    workspace = os.path.join(branch.repo.workspace, "")
    if not here.startswith(workspace):
        return None
    return os.path.join(branch.workdir, here.removeprefix(workspace))


class _Relay:
    """Passes output on. When its reader leaves, the command goes on, unless it seems endless."""

    def __init__(self) -> None:
        self._unread = 0

    def __call__(self, stream: Stream, data: bytes) -> None:
        file = getattr(sys, f"__{stream}__")  # None if the caller closed it.
        while data and file:
            try:
                data = data[os.write(file.fileno(), data) :]
            except BlockingIOError:
                select.select([], [file], [])
            except BrokenPipeError:
                self._unread += len(data)
                if self._unread > _UNREAD_LIMIT:
                    raise _NobodyReadsError from None
                return
            except OSError as error:
                raise ForkbackError(
                    f"Cannot write the command's {stream}: {error.strerror}. The step is recorded, "
                    "and `forkback show` has its output."
                ) from error
