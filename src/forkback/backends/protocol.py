"""What the file tools need from the place where files are kept."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from forkback.errors import ForkbackError, UsageError
from forkback.repo.writer import Writer
from forkback.sandbox.files import Entry
from forkback.sandbox.process import Completed
from forkback.trace.events import Effect, Undo

Shell = Callable[[str, float | None], Completed]
"""Runs a shell line, with a timeout in seconds."""
_OTHER_OPTIONS = {
    "artifacts_root": "Saved results go to /large_tool_results/, which you can route.",
    "inherit_env": "Pass env=os.environ, or better only the variables that commands need.",
    "max_file_size_mb": "The file tools read files of up to 32 MB.",
    "max_output_bytes": "Use context_limits=ContextLimits(offload_tokens=...).",
    "timeout": "The model gives execute a timeout, which wrap_tool_call middleware can change.",
}
"""The options that only the backends of Deep Agents have, each with its replacement."""


def refuse_options(options: Mapping[str, object]) -> None:
    for name in options:
        if name not in _OTHER_OPTIONS:
            raise TypeError(f"A backend got an unexpected keyword argument {name!r}")
        raise UsageError(f"Forkback's backends do not support {name}=. {_OTHER_OPTIONS[name]}")


class FileError(ForkbackError):
    """A file tool failed, for a reason that the model can act on."""


class MissingFileError(FileError):
    """There is nothing at the path."""


@dataclass(frozen=True)
class User:
    """The context of a run on a server. With it, stores and `/global/` are this user's alone."""

    user_id: str


class Scope:
    """One tool call: what a backend may use, and what it leaves for the call's outcome."""

    def __init__(
        self,
        writer: Writer | None = None,
        workspace: str = "/",
        files: Mapping[str, bytes] | None = None,
        context: object = None,
    ) -> None:
        self.context: Any = context
        self.effect: Effect = "reversible"
        self.undo: Undo | None = None
        self.writer = writer
        self.workspace = workspace
        self.files = files or {}
        """The files that are kept in the trace, as they were before the call."""
        self.changes: dict[str, bytes | None] = {}
        """What the call did to those. None is a deletion."""
        self._stop: Callable[[], None] | None = None
        self._stop_lock = threading.Lock()

    def interrupt(self) -> None:
        """End the command that the call is running outside its own branch, if there is one."""
        with self._stop_lock:
            if self._stop:
                self._stop()

    @contextmanager
    def interrupted_by(self, stop: Callable[[], None]) -> Iterator[None]:
        self._stop = stop
        try:
            yield
        finally:
            with self._stop_lock:  # Or a late call might end the next conversation's command.
                self._stop = None


class Files(Protocol):
    """A backend during one call. Paths are absolute and normalised; failures are OSErrors."""

    cwd: str = "/"
    """Where relative paths start."""
    run_shell: Shell | None = None

    def read(self, path: str) -> bytes:
        """The content of a file of up to 32 MB."""

    def write(self, path: str, data: bytes) -> None:
        """Create or replace a file, making the directories above it."""

    def delete(self, path: str) -> None:
        """Remove one file or link."""

    def entries(self, path: str) -> list[Entry]:
        """What is directly in a directory."""

    def walk(self, path: str) -> list[str]:
        """Every file at or below `path`, leaving out `.git` and linked directories."""

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        """Each wanted file of `walk` with its content. One with no hint in it may be skipped."""
        for file in sorted(filter(wanted, self.walk(path))):
            try:
                data = self.read(file)
            except OSError:
                continue
            if any(hint in data for hint in hints):
                yield file, data


@runtime_checkable
class _HasHome(Protocol):
    def home(self) -> str: ...


def home_of(files: Files) -> str:
    """What `~` stands for. A backend that is not a machine's disk has its home at its root."""
    return files.home() if isinstance(files, _HasHome) else "/"


class Backend(Protocol):
    def bind(self, scope: Scope) -> Files:
        """The files as one tool call sees them. This does no I/O."""
