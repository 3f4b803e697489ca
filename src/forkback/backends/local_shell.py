"""Files on the host's disk, and a shell on the host."""

import os
import select
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import IO

from forkback.backends.filesystem import FilesystemBackend
from forkback.backends.protocol import Files, Scope
from forkback.sandbox.environment import harmless_variables
from forkback.sandbox.output import Output
from forkback.sandbox.protocol import OUTPUT_LIMIT, TIMEOUT_STATUS, Completed

_LARGEST_PIPE = 1 << 20


class LocalShellBackend(FilesystemBackend):
    """Adds `execute`. The shell is UNCONFINED: it can do all that you can, and nothing undoes it.

    Commands get `env` and a few harmless variables of the host, such as PATH, but no keys.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str] = ".",
        virtual_mode: bool = False,
        *,
        env: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(root_dir, virtual_mode)
        self._env = dict(env or {})

    def bind(self, scope: Scope) -> Files:
        files = super().bind(scope)
        files.run_shell = partial(self._execute, scope)
        return files

    def _execute(self, scope: Scope, command: str, timeout: float | None) -> Completed:
        scope.effect = "irreversible"
        shell = subprocess.Popen(
            [shutil.which("bash") or "/bin/sh", "-c", command],
            cwd=self._root,
            env=harmless_variables() | self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        assert shell.stdout
        pipe = _Pipe(shell.stdout)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        try:
            while shell.poll() is None and time.monotonic() < deadline:
                if scope.cancelled.is_set():
                    break
                pipe.read(wait=0.01)
        finally:
            if stopped := shell.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
            status = shell.wait()
            pipe.let_go()
        timed_out = stopped and not scope.cancelled.is_set()
        exit_code = TIMEOUT_STATUS if timed_out else status if status >= 0 else 128 - status
        return Completed(exit_code, bytes(pipe.output), timed_out, pipe.output.cut)


class _Pipe:
    """A command's output. Its end cannot be waited for: a background process may hold it open."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._ready = select.poll()
        self._ready.register(file, select.POLLIN)
        self.output = Output(OUTPUT_LIMIT // 2, OUTPUT_LIMIT // 2)

    def read(self, wait: float) -> None:
        if self._ready.poll(wait * 1000):
            chunk = self._file.read(_LARGEST_PIPE)
            self.output.add(chunk)
            if not chunk:
                time.sleep(wait / 10)  # A closed pipe is always ready.

    def let_go(self) -> None:
        self.read(wait=0)
        threading.Thread(target=self._discard_the_rest, daemon=True).start()

    def _discard_the_rest(self) -> None:
        """What was left in the background would die of writing to a closed pipe."""
        with self._file:
            while self._file.read(_LARGEST_PIPE):
                pass
