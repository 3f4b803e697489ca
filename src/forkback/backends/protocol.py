"""What the file tools need from the place where files are kept."""

import errno
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from forkback.errors import ForkbackError
from forkback.repo.writer import Writer
from forkback.sandbox.protocol import Completed
from forkback.trace.events import Effect, Undo

MAX_FILE_BYTES = 32 << 20

Shell = Callable[[str, float | None], Completed]
"""Runs a shell line, with a timeout in seconds."""


class FileError(ForkbackError):
    """A file tool failed, for a reason that the model can act on."""


class MissingFileError(FileError):
    """There is nothing at the path."""


def os_error(code: int) -> OSError:
    """The error that a real filesystem would raise, such as FileNotFoundError for ENOENT."""
    return OSError(code, os.strerror(code))


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, f"Over the file tools' limit of {MAX_FILE_BYTES >> 20} MB")


@dataclass(frozen=True)
class User:
    """The context of a run on a server. With it, stores and `/global/` are this user's alone."""

    user_id: str


class Entry(NamedTuple):
    path: str
    is_dir: bool = False
    size: int = 0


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
        self.cancelled = threading.Event()
        """Set it to end a command that runs on the host."""


class Files(Protocol):
    """A backend during one call. Paths are absolute and normalised; failures are OSErrors."""

    cwd: str = "/"
    """Where relative paths start."""
    run_shell: Shell | None = None

    def read(self, path: str) -> bytes:
        """The content of a file of up to MAX_FILE_BYTES."""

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


class Backend(Protocol):
    def bind(self, scope: Scope) -> Files:
        """The files as one tool call sees them. This does no I/O."""
