"""One branch's sandbox as the backend of many conversations."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from forkback.backends.branch import SandboxFiles
from forkback.backends.protocol import Files, Scope
from forkback.errors import UsageError
from forkback.repo.execute import execute
from forkback.repo.repo import Branch, core_of, writer_of
from forkback.repo.report import readable
from forkback.repo.writer import Writer
from forkback.sandbox.process import Completed
from forkback.sandbox.protocol import Job
from forkback.trace.conversation import ToolOutcome
from forkback.trace.messages import Text, ToolMessage


class SharedBackend:
    """Calls run one at a time. Each change is a step on that branch, not the conversation's."""

    def __init__(self, branch: Branch) -> None:
        if not isinstance(branch, Branch) or core_of(branch).driver is None:
            raise UsageError(
                f"SharedBackend takes a branch of Repo.open(path), not {branch!r:.80}."
            )
        self._branch = branch

    def bind(self, scope: Scope) -> Files:
        branch = self._branch
        is_here = scope.writer and scope.writer.sandbox and scope.workspace == branch.workdir
        if is_here and scope.writer and scope.writer.name == branch.name:
            raise UsageError(
                f"{branch.name!r} is the shared branch. Give each conversation another, or none."
            )
        return _SharedFiles(branch, scope)


def record_change(writer: Writer, tool: str, subject: str, problem: str = "") -> None:
    """Commit what a file tool did for a conversation that is not on this branch."""
    message = ToolMessage("", tool, (Text(readable(problem) or "Done."),), is_error=bool(problem))
    writer.settle(ToolOutcome(message=message, label=f"{tool} {readable(subject)}"))


class _SharedFiles(SandboxFiles):
    def __init__(self, branch: Branch, scope: Scope) -> None:
        super().__init__(partial(writer_of, branch, wait=True), branch.workdir)
        self._branch = branch
        self._scope = scope

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        """It reads all at once, or a slow reader would keep the others waiting."""
        return iter(list(super().scan(path, wanted, hints)))

    def _put(self, path: str, data: bytes | None) -> None:
        self._scope.effect = "irreversible"  # Reverting the conversation leaves it in place.
        tool = "delete" if data is None else "write_file"
        with self._writer() as writer:
            try:
                writer.put_file(path, data)
            except OSError as error:
                record_change(writer, tool, path, str(error))
                raise
            record_change(writer, tool, path)

    def _execute(self, command: str, timeout: float | None) -> Completed:
        self._scope.effect = "irreversible"
        with self._writer() as writer, self._scope.interrupted_by(self._branch.interrupt):
            done, cut_short = execute(writer, Job(command, timeout=timeout), None)
        if cut_short:
            raise cut_short
        output = done.output + "".join(f"\n[{notice}]" for notice in done.notices)
        return Completed(done.exit_code, output.encode(), done.timed_out)
