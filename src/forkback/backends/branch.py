"""A branch's own files: those that its commands see."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from forkback.backends.protocol import Files, Scope
from forkback.backends.state import StateBackend
from forkback.repo.writer import Writer
from forkback.sandbox.files import Entry
from forkback.sandbox.process import Completed
from forkback.sandbox.protocol import Job


class BranchBackend:
    """The default: the branch's sandbox, or files in the trace for a branch that is in memory."""

    def bind(self, scope: Scope) -> Files:
        if (writer := scope.writer) is None or writer.sandbox is None:
            return StateBackend().bind(scope)
        return SandboxFiles(lambda: nullcontext(writer), scope.workspace)


class SandboxFiles(Files):
    def __init__(self, writer: Callable[[], AbstractContextManager[Writer]], cwd: str) -> None:
        """Each operation runs inside the block that `writer` opens."""
        self._writer = writer
        self.cwd = cwd
        self.run_shell = self._execute

    def home(self) -> str:
        with self._writer() as writer, writer.files() as files:
            return files.home()

    def read(self, path: str) -> bytes:
        with self._writer() as writer, writer.files() as files:
            return files.read(path)

    def write(self, path: str, data: bytes) -> None:
        self._put(path, data)

    def delete(self, path: str) -> None:
        self._put(path, None)

    def entries(self, path: str) -> list[Entry]:
        with self._writer() as writer, writer.files() as files:
            return files.entries(path)

    def walk(self, path: str) -> list[str]:
        with self._writer() as writer, writer.files() as files:
            return files.walk(path)

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        with self._writer() as writer, writer.files() as files:
            yield from files.scan(path, wanted, hints)

    def _put(self, path: str, data: bytes | None) -> None:
        with self._writer() as writer:
            writer.put_file(path, data)

    def _execute(self, command: str, timeout: float | None) -> Completed:
        with self._writer() as writer:
            return writer.run(Job(command, timeout=timeout))
