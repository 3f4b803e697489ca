"""A sandbox's files as exact bytes, with no shell and no translation in between."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from posixpath import join
from typing import NamedTuple

from forkback.errors import ForkbackError
from forkback.notices import Notice
from forkback.sandbox.copying import PIECE, End, copy
from forkback.sandbox.file_server import LARGEST_FILE, VERBS, os_error, pack, unpack
from forkback.sandbox.pathnames import within
from forkback.sandbox.process import INTERRUPTED_STATUS, Completed

TIMEOUT = 60
REPLY_LIMIT = 3 * LARGEST_FILE
_SEARCHED_AT_ONCE = 4096


class Entry(NamedTuple):
    path: str
    is_dir: bool = False
    size: int = 0


class Files:
    """Paths are absolute, and a failure is the OSError that a command would have met."""

    def __init__(
        self, call: Callable[[bytes], Completed], shell: Callable[[str], Completed]
    ) -> None:
        """`call` runs the file server in the sandbox, with the given input."""
        self._run_server = call
        self._run_shell = shell
        self.notices: list[Notice] = []
        """What the sandbox had to say, as when it restarted processes to serve a call."""

    def home(self) -> str:
        """Only its shell knows it, as an image or a vendor's machine has users of its own."""
        done = self._run_shell("echo ~")
        self.notices += done.notices
        home = os.fsdecode(done.output).removesuffix("\n").rpartition("\n")[2]
        if not home.startswith("/"):
            raise OSError(errno.ENOENT, "The sandbox has no home directory")
        return home

    def read(self, path: str) -> bytes:
        return b"".join(self._call(b"read", path))

    def read_within(self, path: str, limit: int) -> bytes:
        """As `read`, with the caller's limit in place of that of the file tools."""
        pieces: list[bytes] = []
        while not pieces or len(pieces[-1]) == PIECE:
            start = len(pieces) * PIECE
            size, piece = self._call(b"read_piece", path, b"%d" % start)
            if max(int(size), start + len(piece)) > limit:
                raise OSError(errno.EFBIG, f"Over the limit of {limit:,} bytes", path)
            pieces.append(piece)
        return b"".join(pieces)

    def upload(self, source: str | os.PathLike[str], path: str) -> list[bytes]:
        """Copy a file or a tree from the host. Return the names that were left out."""
        return copy(_host_end(source), self._end(path), follow=True)

    def download(self, path: str, target: str | os.PathLike[str]) -> list[bytes]:
        """Copy to the host. The sandbox chooses the names and links, so no link is followed."""
        return copy(self._end(path), _host_end(target), follow=False)

    def write(self, path: str, data: bytes) -> None:
        """Create or overwrite a file, making the directories above it."""
        self._call(b"write", path, data)

    def delete(self, path: str) -> None:
        self._call(b"delete", path)

    def put(self, path: str, data: bytes | None) -> None:
        """Write a file, or with None, delete it."""
        if data is None:
            self.delete(path)
        else:
            self.write(path, data)

    def entries(self, path: str) -> list[Entry]:
        fields = self._call(b"entries", path)
        return [
            Entry(_below(path, name), is_dir=not size, size=int(size or 0))
            for name, size in zip(fields[::2], fields[1::2], strict=True)
        ]

    def stat(self, path: str) -> Entry:
        (size,) = self._call(b"stat", path)
        return Entry(path, is_dir=not size, size=int(size or 0))

    def real_path(self, path: str, workspace: str) -> str:
        """Resolve the links in a path, as `os.path.realpath` does."""
        name = path[len(workspace) :].lstrip("/") if within(path, workspace) else path
        (resolved,) = self._call(b"real_path", workspace, os.fsencode(name))
        return _below(workspace, resolved).rstrip("/") or "/"

    def walk(self, path: str) -> list[str]:
        return [_below(path, name) for name in self._call(b"walk", path)]

    def scan(
        self, path: str, wanted: Callable[[str], bool], hints: Sequence[bytes]
    ) -> Iterator[tuple[str, bytes]]:
        """Each wanted file that has one of the hints in it, with its content."""
        names = sorted(name for name in self._call(b"walk", path) if wanted(_below(path, name)))
        while names:
            *found, seen = self._call(b"search", path, pack(hints), *names[:_SEARCHED_AT_ONCE])
            for name, data in zip(found[::2], found[1::2], strict=True):
                yield _below(path, name), data
            del names[: max(int(seen), 1)]

    def _end(self, path: str) -> End:
        return lambda verb, *arguments: self._call(verb, path, *arguments)

    def _call(self, verb: bytes, path: str, *arguments: bytes) -> list[bytes]:
        done = self._run_server(pack((verb, os.fsencode(path), *arguments)))
        self.notices += () if done.timed_out else done.notices
        if done.timed_out or done.cut:
            code = errno.ETIMEDOUT if done.timed_out else errno.E2BIG
            raise OSError(code, "Too much to go through; name a narrower path")
        if done.exit_code == INTERRUPTED_STATUS:
            raise ForkbackError(f"The work on {path} was interrupted. Check it, and try again.")
        if done.exit_code:
            error = os_error(done.exit_code if done.exit_code in errno.errorcode else errno.EIO)
            error.filename = path
            raise error
        return unpack(done.output)


def _host_end(path: str | os.PathLike[str]) -> End:
    top = os.fsencode(os.path.abspath(path))
    return lambda verb, *arguments: list(VERBS[verb](top, *arguments))


def _below(path: str, name: bytes) -> str:
    return join(path, os.fsdecode(name)) if name else path
