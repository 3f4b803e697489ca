"""What the commands of a branch print, as they print it."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group, RenderableType

from forkback.cli.chat.drawing import excerpt
from forkback.repo.repo import Branch, core_of
from forkback.sandbox.output import Output
from forkback.sandbox.process import OnOutput
from forkback.sandbox.protocol import Job

_LIVE_BYTES = 8000
_LIVE_LINES = 10


class LiveOutput:
    """It holds the output of each shell line with its colours, which the model is not shown."""

    def __init__(self) -> None:
        self._outputs: dict[str, Output] = {}

    @contextmanager
    def watching(self, branch: Branch) -> Iterator[None]:
        driver = core_of(branch).driver
        assert driver
        sandbox = driver.sandbox(branch.name)
        sandbox.watcher = self._watch
        try:
            yield
        finally:
            sandbox.watcher = None

    def picture(self, line: str) -> RenderableType:
        """The last lines of a command that is running."""
        output = self._outputs.get(line)
        text = output.kept[-_LIVE_BYTES:].decode(errors="replace").rstrip() if output else ""
        lines = text.split("\n")[-_LIVE_LINES:]
        return excerpt("\n".join(lines), _LIVE_LINES, "") if text else Group()

    def take(self, line: str) -> str:
        """All that a command printed, once it has ended."""
        return bytes(self._outputs.pop(line, b"")).decode(errors="replace")

    def _watch(self, job: Job) -> OnOutput:
        self._outputs[job.line] = output = Output.within(job.output_limit)
        return lambda _, data: output.add(data)
