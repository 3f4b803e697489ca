"""`forkback exec`: one command as one step."""

import os
import select
import shlex
import sys
from collections.abc import Sequence

from forkback.cli.opening import open_branch, open_workspace
from forkback.cli.terminal import INTERRUPTED, notify
from forkback.errors import ForkbackError, UsageError
from forkback.sandbox.process import Stream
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
) -> int:
    """Gives the exit status."""
    try:
        env = dict(map(_variable, variables))
        with open_workspace(directory) as repo:
            line, cwd = " ".join(map(_quote, command)), _callers_directory(repo.workspace)
            branch = open_branch(repo, name, permissions, if_cheap=True)
            done = branch.exec(line, timeout=timeout, cwd=cwd, env=env, on_output=_Relay())
    except ForkbackError as error:
        notify([str(error)])
        return _OWN_FAILURE
    except _NobodyReadsError:
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        notify(["Interrupted."])
        return INTERRUPTED
    notify(notice for notice in done.notices if notice not in branch.notices)
    if done.exit_code == _NOT_FOUND and " " in command[0]:
        notify([f"To run a shell line, use: forkback exec -- sh -c {_quote(command[0])}"])
    return done.exit_code


def _variable(assignment: str) -> tuple[str, str]:
    name, equals, value = assignment.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(f"The variable {name!r} is not set. Export it, or use -e {name}=VALUE.")
    return name, value if equals else os.environ[name]


def _quote(argument: str) -> str:
    try:
        return shlex.quote(os.fsencode(argument).decode())
    except UnicodeDecodeError:
        return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"


def _callers_directory(workspace: str) -> str | None:
    """Gives None, which means the top of the workspace, for a caller who is outside it too."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return None
    return here if here.startswith(os.path.join(workspace, "")) else None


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
