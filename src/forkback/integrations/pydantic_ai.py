"""A workspace for pydantic-ai's agents, in which each command and each write is a step."""

import errno
import os
import posixpath
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from shlex import quote
from typing import Any, TypeVar

from pydantic_ai import RunContext
from pydantic_ai import workspaces as their
from pydantic_ai.capabilities import AbstractCapability

from forkback.errors import ForkbackError, UsageError
from forkback.integrations.trials import Streams, as_line, unique_name
from forkback.repo.files import look
from forkback.repo.repo import Branch, core_of
from forkback.sandbox.files import Entry, Files
from forkback.sandbox.pathnames import within
from forkback.sandbox.process import Stream
from forkback.threads import to_the_end

__all__ = ["ForkbackWorkspace", "ForkbackWorkspaceBackend"]

_T = TypeVar("_T")
_PROVIDER = "forkback"
_OUTPUT_LIMIT = 10 << 20
_ERRORS = {os.strerror(code): code for code in errno.errorcode}


class ForkbackWorkspaceBackend:
    """Its first use forks `origin`. With a `ref`, it works in the branch which that names."""

    def __init__(self, origin: Branch, ref: their.WorkspaceRef | None = None) -> None:
        if not isinstance(origin, Branch) or core_of(origin).driver is None:
            raise UsageError(f"A workspace takes a branch of Repo.open(path), not {origin!r:.80}.")
        if ref and ref.provider != _PROVIDER:
            raise UsageError(f"This is a workspace of {ref.provider!r:.80}, and not of Forkback.")
        self._origin = origin
        self._ref = ref
        self._forking = threading.Lock()

    @property
    def ref(self) -> their.WorkspaceRef | None:
        """Its `id` is the branch's name."""
        return self._ref

    async def working_dir(self) -> str:
        async with self._branch() as branch:
            return branch.workdir

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> their.CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("Give text with shell=True, or a list of arguments without it.")
        streams = Streams(_OUTPUT_LIMIT, 0)

        def keep(stream: Stream, data: bytes) -> None:
            streams.add(stream, data)
            if streams.stdout.cut or streams.stderr.cut:
                stdout, stderr = streams.texts()
                text = f"The command wrote more than {_OUTPUT_LIMIT >> 20} MB, and was ended."
                raise their.WorkspaceOutputLimitError(
                    text, limit=_OUTPUT_LIMIT, stdout=stdout, stderr=stderr
                )

        line = command if isinstance(command, str) else as_line(command)
        async with self._branch() as branch:
            done = await branch.aexec(line, env=env, timeout=timeout, on_output=keep)
        stdout, stderr = streams.texts()
        if done.timed_out:
            text = f"The command timed out after {timeout:g} seconds."
            raise their.WorkspaceTimeoutError(text, stdout=stdout, stderr=stderr)
        return their.CommandResult(exit_code=done.exit_code, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        async with self._branch() as branch:
            return await branch.aread_file(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._branch() as branch:
            await branch.awrite_file(path, data)

    async def stat(self, path: str) -> their.FileEntry:
        return _entry(await self._look(lambda files: files.stat(path)))

    async def list_dir(self, path: str) -> list[their.FileEntry]:
        entries = await self._look(lambda files: files.entries(path))
        return [_entry(entry) for entry in sorted(entries)]

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def realpath(self, path: str) -> str:
        top = await self.working_dir()
        return await self._look(lambda files: files.real_path(path, top))

    async def make_dir(self, path: str) -> None:
        await self._change(path, f"mkdir -p {quote(path)}")

    async def remove(self, path: str) -> None:
        folder, name = posixpath.split(posixpath.normpath(path))
        path = posixpath.join(await self.realpath(folder), name)
        if not name or within(await self.working_dir(), path):
            raise ValueError(f"{path} holds the working directory, so it cannot be removed.")
        await self._change(path, f"rm -r {quote(path)}")

    async def move(self, src: str, dst: str) -> None:
        folder = quote(posixpath.dirname(dst))
        await self._change(dst, f"mkdir -p {folder} && mv -f {quote(src)} {quote(dst)}")

    async def copy(self, src: str, dst: str) -> None:
        """The copy gets its name only once it is whole, which also replaces a link there."""
        folder = posixpath.dirname(dst)
        draft = quote(f"{folder}/.{unique_name('copy')}")
        steps = f"mkdir -p {quote(folder)} && cp -RPp {quote(src)} {draft}"
        await self._change(
            dst, f"{steps} && mv -f {draft} {quote(dst)} || {{ rm -rf {draft}; false; }}"
        )

    async def _look(self, read: Callable[[Files], _T]) -> _T:
        async with self._branch() as branch:
            return await to_the_end(look, core_of(branch), branch.name, read)

    async def _change(self, path: str, line: str) -> None:
        """Run a line, and raise the OSError that its last complaint ends with."""
        done = await self.run(line, shell=True, env={"LC_ALL": "C"})
        if done.exit_code:
            complaint = done.stderr.strip()
            raise OSError(_ERRORS.get(complaint.rpartition(": ")[2], errno.EIO), complaint, path)

    @asynccontextmanager
    async def _branch(self) -> AsyncIterator[Branch]:
        ref = self._ref or await to_the_end(self._fork)
        branch = Branch(self._origin.repo, ref.id)
        try:
            yield branch
        except ForkbackError as error:
            if not core_of(branch).exists(branch.name):
                raise their.WorkspaceUnavailableError(str(error)) from error
            raise

    def _fork(self) -> their.WorkspaceRef:
        with self._forking:
            if self._ref is None:
                name = unique_name(self._origin.name)
                self._origin.repo.fork(self._origin, name, logged=False)
                self._ref = their.WorkspaceRef(provider=_PROVIDER, id=name)
            return self._ref


@dataclass
class ForkbackWorkspace(AbstractCapability[Any]):
    """Gives each conversation a fork of `origin`, to which its later runs come back."""

    origin: Branch

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: their.WorkspaceRef | None
    ) -> their.WorkspaceBackend | None:
        # A ref can come from a client's history, so it must not lead to just any branch.
        stem = unique_name(self.origin.name).rpartition("-")[0]
        if ref and (ref.provider, ref.id.rpartition("-")[0]) != (_PROVIDER, stem):
            return None
        return ForkbackWorkspaceBackend(self.origin, ref)


def _entry(entry: Entry) -> their.FileEntry:
    name, size = posixpath.basename(entry.path), None if entry.is_dir else entry.size
    return their.FileEntry(name=name, path=entry.path, is_dir=entry.is_dir, size=size)
