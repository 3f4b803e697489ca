"""Directories on top of a flat mapping from paths to contents."""

import errno
from abc import abstractmethod
from pathlib import PurePosixPath

from forkback.backends.protocol import Files
from forkback.sandbox.file_server import os_error
from forkback.sandbox.files import Entry


class FlatFiles(Files):
    """A directory exists while there is a file below it."""

    @abstractmethod
    def get(self, path: str) -> bytes | None: ...

    @abstractmethod
    def put(self, path: str, data: bytes | None) -> None:
        """Store a file, or remove it if `data` is None."""

    @abstractmethod
    def sizes(self, prefix: str) -> dict[str, int]:
        """The size of each file whose path starts with `prefix`."""

    def read(self, path: str) -> bytes:
        data = self.get(path)
        if data is None:
            raise os_error(errno.EISDIR if self._is_dir(path) else errno.ENOENT)
        return data

    def write(self, path: str, data: bytes) -> None:
        if self._is_dir(path):
            raise os_error(errno.EISDIR)
        if any(self.get(str(parent)) is not None for parent in PurePosixPath(path).parents):
            raise os_error(errno.ENOTDIR)
        self.put(path, data)

    def delete(self, path: str) -> None:
        self.read(path)
        self.put(path, None)

    def entries(self, path: str) -> list[Entry]:
        if not self._is_dir(path):
            raise os_error(errno.ENOENT if self.get(path) is None else errno.ENOTDIR)
        prefix, found = as_prefix(path), set()
        for file, size in self.sizes(prefix).items():
            name, slash, _ = file.removeprefix(prefix).partition("/")
            found.add(Entry(prefix + name, is_dir=True) if slash else Entry(file, size=size))
        return list(found)

    def walk(self, path: str) -> list[str]:
        below = self.sizes(as_prefix(path))
        if below or path == "/":
            return [file for file in below if "/.git/" not in file[len(path) - 1 :]]
        self.read(path)
        return [path]

    def _is_dir(self, path: str) -> bool:
        return path == "/" or bool(self.sizes(as_prefix(path)))


def as_prefix(directory: str) -> str:
    """What every path below a directory starts with."""
    return directory.rstrip("/") + "/"
