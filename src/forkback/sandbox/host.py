"""Starts a command as a child of this process, on pipes or a terminal.

This module also runs in a vendor's machine, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from forkback.sandbox.child import Child, release_pipes, set_size
from forkback.sandbox.process import NOT_STARTED_STATUS, Size, Stream

LONGEST_ARGUMENT = 100_000
"""A longer shell line travels in a file, as Linux refuses an argument over 128 KB."""


class Streams:
    """The standard streams for a new command, and the ends of them that its parent keeps."""

    def __init__(
        self,
        stdin: bytes | None = None,
        *,
        interactive: bool = False,
        apart: bool = False,
        terminal: Size | None = None,
        scratch: str | None = None,
    ) -> None:
        """`scratch` is the folder that holds `stdin`, if not the system's temporary one."""
        self.keys: int | None = None
        if terminal:
            screen, device = os.openpty()
            set_size(screen, terminal)
            self.readers: dict[int, Stream] = {screen: "stdout"}
            self.keys, self.theirs = os.dup(screen), [device] * 3
        else:
            out = os.pipe()
            err = os.pipe() if apart else out  # One pipe keeps the two streams in order.
            self.readers = {err[0]: "stderr", out[0]: "stdout"}
            source, self.keys = os.pipe() if interactive else (file_with(stdin, scratch), None)
            self.theirs = [source, out[1], err[1]]
        for reader in self.readers:
            os.set_blocking(reader, False)

    def close_theirs(self) -> None:
        for descriptor in set(self.theirs):
            os.close(descriptor)


class HostChild(Child):
    """It has no confinement but that of this process."""

    def __init__(
        self, argv: Sequence[bytes], cwd: bytes, env: Mapping[str, str], streams: Streams
    ) -> None:
        ended, alive = os.pipe()
        super().__init__(streams.readers, ended, streams.keys)
        self._exit_status = NOT_STARTED_STATUS
        process = start(argv, cwd, env, streams.theirs)
        self.pid = process.pid if process else 0
        streams.close_theirs()

        def wait() -> None:
            if process:
                self._exit_status = shell_status(process.wait())
            os.close(alive)

        threading.Thread(target=wait, daemon=True).start()

    def signal(self, number: int) -> None:
        if self.pid and self.status is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)

    def _read_status(self) -> int:
        return self._exit_status

    def _release(self, held: set[int]) -> None:
        release_pipes({*self._readers, self._ended}, held, self.latest)


def start(
    argv: Sequence[bytes],
    cwd: bytes,
    env: Mapping[str, str],
    streams: Sequence[int],
    extra: Sequence[int] = (),
    umask: int = -1,
) -> subprocess.Popen[bytes] | None:
    """Start a program in a session of its own. If that fails, say why on its standard error."""
    stdin, stdout, stderr = streams
    try:
        return subprocess.Popen(
            argv,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=extra,
            cwd=cwd,
            env=env,
            umask=umask,
            start_new_session=True,
            preexec_fn=_take_terminal if os.isatty(stdin) else None,
        )
    except OSError as error:
        cause = os.fsdecode(error.filename or argv[0])
        os.write(stderr, os.fsencode(f"{cause}: {error.strerror}\n"))
        return None


def shell_status(code: int) -> int:
    """Python gives death by a signal as a negative number, and a shell as 128 and more."""
    return code if code >= 0 else 128 - code


def file_with(data: bytes | None, folder: str | None = None) -> int:
    """A descriptor from which the data can be read."""
    if not data:
        return os.open(os.devnull, os.O_RDONLY)
    from tempfile import TemporaryFile  # It is slow to import, and most commands have no input.

    with TemporaryFile(dir=folder) as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())


def _take_terminal() -> None:
    """A session's leader makes a terminal the one that Ctrl-C comes from by opening it."""
    os.close(os.open(os.ttyname(0), os.O_RDWR))
