"""Files on the host's disk, and a shell on the host."""

import os
import shutil
from collections.abc import Mapping
from functools import partial
from typing import Never

from forkback.backends.filesystem import FilesystemBackend
from forkback.backends.protocol import Files, Scope
from forkback.sandbox.environment import harmless_variables
from forkback.sandbox.host import HostChild, Streams
from forkback.sandbox.process import Completed, Supervisor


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
        **unsupported: Never,
    ) -> None:
        super().__init__(root_dir, virtual_mode, **unsupported)
        self._env = dict(env or {})

    def bind(self, scope: Scope) -> Files:
        files = super().bind(scope)
        files.run_shell = partial(self._execute, scope)
        return files

    def _execute(self, scope: Scope, command: str, timeout: float | None) -> Completed:
        scope.effect = "irreversible"
        argv = [os.fsencode(shutil.which("bash") or "/bin/sh"), b"-c", os.fsencode(command)]
        env, supervisor = harmless_variables() | self._env, Supervisor()
        with scope.interrupted_by(supervisor.interrupt):
            return supervisor.run(
                lambda: HostChild(argv, bytes(self._root), env, Streams()), timeout
            )
