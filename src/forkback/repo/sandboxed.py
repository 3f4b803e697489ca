"""The methods of `Branch` that run commands in its sandbox, and reach its files and ports."""

import os
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AbstractContextManager
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from weakref import WeakSet

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.repo.core import Core
from forkback.repo.execute import ExecResult, execute
from forkback.repo.forward import OnError, forward
from forkback.repo.report import Report, explained
from forkback.sandbox.process import OnOutput
from forkback.sandbox.protocol import Job

if TYPE_CHECKING:
    from forkback.repo.execute_shared import SharedCommand

_P = ParamSpec("_P")
_T = TypeVar("_T")
StrPath = str | os.PathLike[str]
_User = str | int | None


def _in_a_thread(method: Callable[_P, _T]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """The async form of a method. A cancel waits for it, so that no step is left half done."""

    @wraps(method)
    async def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        from forkback.threads import to_the_end

        return await to_the_end(method, *args, **kwargs)

    return run


class Sandboxed:
    """`Branch` adds the methods that deal with its history, which need its `Repo`."""

    def __init__(self, core: Core, name: str) -> None:
        self.name = name
        self._core = core
        self._shared: WeakSet[SharedCommand] = WeakSet()

    @property
    def workdir(self) -> str:
        """Where its commands find the workspace: the user's directory, or a folder of its image."""
        base = self._core.snapshot(self._core.head(self.name)).base_image
        return base.workdir if base else self._core.workspace.path

    def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        on_output: OnOutput | None = None,
        stdin: bytes | str | None = None,
        separate: bool = False,
        user: _User = None,
        concurrent: bool = False,
    ) -> ExecResult:
        """Run a shell line as one step. Calls queue, but others run beside a `concurrent` one.

        Ctrl-C, or an error from `on_output`, ends the command and is raised once the step is safe.

        Only one shared pipe keeps the exact order of the two streams. So they are apart only with
        `separate`, `stdin`, `on_output` or `concurrent`.
        """
        job = self._job(command, timeout, cwd, env, stdin, user)
        if concurrent:
            return self._share(job, on_output).run(self._core, self.name)
        if separate or stdin is not None:
            job = replace(job, streamed=True)
        with explained(), self._core.writer(self.name, wait=True) as writer:
            result, cut_short = execute(writer, job, on_output)
        if cut_short:
            raise cut_short
        return result

    async def aexec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        on_output: OnOutput | None = None,
        stdin: bytes | str | None = None,
        user: _User = None,
    ) -> ExecResult:
        """As `exec` with `concurrent`. A cancel ends the command, and waits for its step."""
        from forkback.threads import in_thread

        shared = self._share(self._job(command, timeout, cwd, env, stdin, user), on_output)
        return await in_thread(shared.run, self._core, self.name, on_cancel=shared.cancel)

    def read_file(self, path: StrPath, *, limit: int = 1 << 30, user: _User = None) -> bytes:
        """A file's exact content. A failure is the OSError that a command would have met."""
        from forkback.repo.files import look

        whole = self._inside(path)
        return look(
            self._core, self.name, lambda files: files.read_within(whole, limit), _named(user)
        )

    def write_file(self, path: StrPath, data: bytes | str, *, user: _User = None) -> Report:
        """Create or overwrite a file as one step, and make the directories above it."""
        from forkback.repo.files import write_file

        return write_file(self._core, self.name, self._inside(path), _as_bytes(data), _named(user))

    def upload(self, source: StrPath, path: StrPath, *, user: _User = None) -> Report:
        """Copy a file or a directory from the host to `path`, as one step."""
        from forkback.repo.files import upload

        return upload(self._core, self.name, source, self._inside(path), _named(user))

    def download(self, path: StrPath, target: StrPath, *, user: _User = None) -> Report:
        """Copy a file or a directory to `target` on the host. It writes nothing outside that."""
        from forkback.repo.files import download

        return download(self._core, self.name, self._inside(path), target, _named(user))

    aread_file = _in_a_thread(read_file)
    awrite_file = _in_a_thread(write_file)
    aupload = _in_a_thread(upload)
    adownload = _in_a_thread(download)

    @explained()
    def interrupt(self) -> None:
        """End the commands that other threads or tasks are running here."""
        for command in self._shared.copy():
            command.interrupt()
        if self._core.driver:
            self._core.driver.sandbox(self.name).interrupt()

    def forward(
        self, port: int, host_port: int = 0, *, on_error: OnError | None = None
    ) -> AbstractContextManager[int]:
        """While in use, a port on the host's loopback leads to one of this branch's.

        It yields the host port. `on_error` learns why a connection could not be passed on.
        """
        return forward(self._core, self.name, port, host_port, on_error)

    def _job(
        self,
        command: str,
        timeout: float | None,
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        stdin: bytes | str | None,
        user: _User,
    ) -> Job:
        directory = None if cwd is None else self._inside(cwd)
        data = None if stdin is None else _as_bytes(stdin)
        return Job(command, directory, dict(env or {}), data, timeout, user=_named(user))

    def _share(self, job: Job, on_output: OnOutput | None) -> "SharedCommand":
        from forkback.repo.execute_shared import SharedCommand

        self._shared.add(command := SharedCommand(job, on_output))
        return command

    def _inside(self, path: StrPath) -> str:
        if "\0" in (whole := os.path.join(self.workdir, path)):
            raise UsageError(f"A path cannot hold a zero byte, as {whole[-80:]!r} does.")
        return whole


def _named(user: _User) -> str | None:
    return None if user is None else str(user)


def _as_bytes(data: bytes | str) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))
