"""A folder in a sandbox that no snapshot holds, which the host reads and writes through a shell."""

import io
import os
import shlex
import tarfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, Self

from forkback.errors import ForkbackError
from forkback.sandbox.process import Exit, Process, Supervisor
from forkback.sandbox.protocol import SCRATCH, Job

FOLDER = "agent"
"""Its name in the sandbox's scratch directory."""

_LONGEST_REPLY = 512 << 20
_PATIENCE = 60.0
# After a zero byte, the portable driver leaves the paths in the output as they really are.
_SHELL = r"printf '\0'; PATH=/usr/bin:/bin:$PATH; umask 077; exec /bin/sh"


class File(NamedTuple):
    data: bytes
    mode: int = 0o600
    modified: float | None = None


class ScratchFolder:
    def __init__(self, spawn: Callable[[Job], Process]) -> None:
        self._spawn = spawn
        self._lock = threading.Lock()
        self._shell = spawn(Job(_SHELL, streamed=True, interactive=True, scratch=True))
        self._end = os.urandom(16).hex()
        self.workspace = self._path("pwd -P")
        """Where the branch's files really are."""
        folder = f'"${SCRATCH}/{FOLDER}"'
        self.path = self._path(f"rm -rf {folder}; mkdir {folder} && cd {folder} && pwd -P")
        if not self.path:
            raise ForkbackError("The sandbox has no place for the agent. Try `forkback doctor`.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._shell), suppress(ForkbackError):
            self.run(f"rm -rf {shlex.quote(self.path)}")

    def run(self, line: str) -> bytes:
        """Run a line in the folder, and return its output."""
        with self._lock:
            self._shell.write(
                os.fsencode(f"{{ {line}\n}} 2>/dev/null </dev/null; echo {self._end}\n")
            )
            reply, end = bytearray(), f"{self._end}\n".encode()
            while not reply.endswith(end):
                event = self._shell.read(_PATIENCE)
                if not event or isinstance(event, Exit) or len(reply) > _LONGEST_REPLY:
                    self._shell.kill()
                    raise ForkbackError("The agent's files in the sandbox can no longer be read.")
                reply += event.data
        return bytes(reply[: -len(end)])

    def write(self, files: Mapping[str, File | Path]) -> None:
        """A `Path` becomes a symlink to it."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
            for name, file in files.items():
                member = tarfile.TarInfo(name)
                if isinstance(file, Path):
                    member.type, member.linkname = tarfile.SYMTYPE, str(file)
                    tar.addfile(member)
                else:
                    member.size, member.mode = len(file.data), file.mode
                    member.mtime = int(file.modified or time.time())
                    tar.addfile(member, io.BytesIO(file.data))
        line = f'PATH=/usr/bin:/bin:$PATH; umask 077; cd "${SCRATCH}/{FOLDER}" && exec tar -xof -'
        job = Job(line, "/", stdin=archive.getvalue(), scratch=True)
        if (done := Supervisor().run(lambda: self._spawn(job))).exit_code:
            said = done.text.strip()
            raise ForkbackError(f"The agent's files could not be put in the sandbox: {said}")

    def _path(self, line: str) -> str:
        return os.fsdecode(self.run(line).lstrip(b"\0").removesuffix(b"\n"))
