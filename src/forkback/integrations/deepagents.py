"""A backend for LangChain's deepagents package, so that its agents gain fork and revert."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from forkback.backends.branch import BranchBackend
from forkback.backends.protocol import Files, Scope
from forkback.backends.shared import record_change
from forkback.errors import UsageError
from forkback.repo.repo import Branch, core_of, writer_of
from forkback.repo.report import explained, listed
from forkback.repo.writer import Writer
from forkback.sandbox.process import OUTPUT_LIMIT
from forkback.sandbox.protocol import Job

try:
    from deepagents.backends import protocol as their
    from deepagents.backends.sandbox import BaseSandbox
except ImportError as error:
    raise ImportError("This needs an extra: pip install 'forkback[deepagents]'") from error

__all__ = ["ForkbackSandbox"]

_Change = TypeVar("_Change", their.WriteResult, their.EditResult, their.DeleteResult)
_TIMEOUT = 120
_REFUSALS = [os.strerror(code) for code in (errno.EACCES, errno.EPERM, errno.EROFS)]
_ERRORS = {
    errno.ENOENT: their.FILE_NOT_FOUND,
    errno.EISDIR: their.IS_DIRECTORY,
    errno.EINVAL: their.INVALID_PATH,
}


class ForkbackSandbox(BaseSandbox):
    """Each command and each change to a file is one step on the branch. Reading is none."""

    def __init__(self, branch: Branch) -> None:
        if not isinstance(branch, Branch) or core_of(branch).driver is None:
            raise UsageError(
                f"ForkbackSandbox takes a branch of Repo.open(path), not {branch!r:.80}."
            )
        self.branch = branch
        self._thread = threading.local()

    @property
    def id(self) -> str:
        return f"{os.path.basename(core_of(self.branch).store.path)}:{self.branch.name}"

    def execute(self, command: str, *, timeout: int | None = None) -> their.ExecuteResponse:
        """A command is ended after `timeout` seconds, or 120. With 0 it never is."""
        seconds = _TIMEOUT if timeout is None else timeout or None
        if writer := self._open_writer():
            # BaseSandbox's file tools are Python scripts, which must not import a user's json.py.
            job = Job(command, env={"PYTHONSAFEPATH": "1"}, timeout=seconds)
            job.check()
            ran = writer.run(job)
            return their.ExecuteResponse(ran.text, ran.exit_code, truncated=bool(ran.cut))
        done = self.branch.exec(command, timeout=seconds)
        output = done.output + "".join(f"\n[{notice}]" for notice in done.notices)
        was_cut = len(done.output.encode()) > OUTPUT_LIMIT
        return their.ExecuteResponse(output, done.exit_code, truncated=was_cut)

    def ls(self, path: str) -> their.LsResult:
        with self._writer():
            return super().ls(path)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> their.ReadResult:
        with self._writer():
            return super().read(file_path, offset, limit)

    def glob(self, pattern: str, path: str | None = None) -> their.GlobResult:
        with self._writer():  # Without a path it would search the whole machine.
            return super().glob(pattern, path or self.branch.workdir)

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
    ) -> their.GrepResult:
        with self._writer():
            return super().grep(pattern, path, glob, max_count=max_count)

    def write(self, file_path: str, content: str) -> their.WriteResult:
        write = super().write
        return self._change("write_file", file_path, lambda: write(file_path, content))

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> their.EditResult:
        edit, how = super().edit, (old_string, new_string, replace_all)
        return self._change("edit_file", file_path, lambda: edit(file_path, *how))

    def delete(self, file_path: str) -> their.DeleteResult:
        delete = super().delete
        return self._change("delete", file_path, lambda: delete(file_path))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[their.FileUploadResponse]:
        is_own_step = not self._open_writer()
        with self._writer() as writer:
            sent = [self._upload(self._files(writer), *each) for each in files]
            if is_own_step and sent:
                problems = "\n".join(f"{each.path}: {each.error}" for each in sent if each.error)
                record_change(writer, "upload", listed([each.path for each in sent]), problems)
        return sent

    def download_files(self, paths: list[str]) -> list[their.FileDownloadResponse]:
        with self._writer() as writer:
            return [self._download(self._files(writer), path) for path in paths]

    # BaseSandbox has async twins that would bypass the methods above. These run them in a thread.
    als = their.BackendProtocol.als
    aread = their.BackendProtocol.aread
    aglob = their.BackendProtocol.aglob
    agrep = their.BackendProtocol.agrep
    awrite = their.BackendProtocol.awrite
    aedit = their.BackendProtocol.aedit

    def _open_writer(self) -> Writer | None:
        return getattr(self._thread, "writer", None)

    @contextmanager
    def _writer(self) -> Iterator[Writer]:
        """Hold the branch for one file tool, however many jobs that takes."""
        if writer := self._open_writer():
            yield writer
            return
        with explained(), writer_of(self.branch, wait=True) as writer:
            self._thread.writer = writer
            try:
                yield writer
            finally:
                self._thread.writer = None

    def _change(self, tool: str, path: str, make: Callable[[], _Change]) -> _Change:
        with self._writer() as writer:
            result = make()
            record_change(writer, tool, path, result.error or "")
        return result

    def _files(self, writer: Writer) -> Files:
        return BranchBackend().bind(Scope(writer, self.branch.workdir))

    def _upload(self, files: Files, path: str, content: bytes) -> their.FileUploadResponse:
        try:
            files.write(_checked(path), content)
        except OSError as error:
            return their.FileUploadResponse(path, _named(error))
        return their.FileUploadResponse(path)

    def _download(self, files: Files, path: str) -> their.FileDownloadResponse:
        try:
            return their.FileDownloadResponse(path, files.read(_checked(path)))
        except OSError as error:
            return their.FileDownloadResponse(path, error=_named(error))


def _checked(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise OSError(errno.EINVAL, "Not an absolute path")
    return path


def _named(error: OSError) -> str:
    if error.strerror in _REFUSALS:
        return their.PERMISSION_DENIED
    return _ERRORS.get(error.errno or 0) or str(error.strerror)
