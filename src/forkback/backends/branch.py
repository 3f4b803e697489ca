"""A branch's own files: those that its commands see."""

from collections.abc import Callable, Iterator, Sequence

from forkback.backends.protocol import Files, Scope
from forkback.backends.state import StateBackend
from forkback.repo.writer import Writer
from forkback.sandbox.files import Entry
from forkback.sandbox.protocol import Job


class BranchBackend:
    """The default: the branch's sandbox, or files in the trace for a branch that is in memory."""

    def bind(self, scope: Scope) -> Files:
        if scope.writer is None or scope.writer.sandbox is None:
            return StateBackend().bind(scope)
        return _SandboxFiles(scope.writer, scope.workspace)


class _SandboxFiles(Files):
    def __init__(self, writer: Writer, workspace: str) -> None:
        self._writer = writer
        self.cwd = workspace
        self.run_shell = lambda command, timeout: writer.run(Job(command, timeout=timeout))

    def home(self) -> str:
        with self._writer.files() as files:
            return files.home()

    def read(self, path: str) -> bytes:
        with self._writer.files() as files:
            return files.read(path)

    def write(self, path: str, data: bytes) -> None:
        self._writer.put_file(path, data)

    def delete(self, path: str) -> None:
        self._writer.put_file(path, None)

    def entries(self, path: str) -> list[Entry]:
        with self._writer.files() as files:
            return files.entries(path)

    def walk(self, path: str) -> list[str]:
        with self._writer.files() as files:
            return files.walk(path)

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        with self._writer.files() as files:
            yield from files.scan(path, wanted, hints)
