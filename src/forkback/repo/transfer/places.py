"""The little that a remote needs of its storage, and a directory that gives it."""

import os
import re
import stat
from contextlib import suppress
from typing import Protocol
from urllib.parse import unquote, urlsplit

from forkback.errors import UsageError
from forkback.store.disk import sync_directory, sync_file

Url = str | os.PathLike[str]
_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")
_UNFINISHED = ".part-"


class Place(Protocol):
    """Whole files under keys. A file is never seen half written."""

    url: str

    def read(self, key: str, start: int, length: int) -> bytes | None:
        """Give as much of a range as the file has, or None if there is no such file."""

    def write(self, key: str, data: bytes, *, replace: bool) -> bool:
        """Without `replace`, only the first of all writers to a key succeeds."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Give the sizes of the files at any depth below a folder, by their keys within it."""


def open_place(url: Url) -> Place:
    text = os.fspath(url) if isinstance(url, str | os.PathLike) else ""
    scheme = found[1].lower() if (found := _SCHEME.match(text)) else None
    if scheme == "s3":
        from forkback.repo.transfer.bucket import Bucket

        return Bucket(text)
    if scheme == "file" and (parts := urlsplit(text)).netloc in ("", "localhost"):
        text, scheme = unquote(parts.path), None
    if scheme or not text.strip() or "\0" in text:
        shown = f"{scheme}://..." if scheme else repr(url)[:80]  # The rest may hold a password.
        raise UsageError(f"{shown} is no remote. Name a directory, or s3://BUCKET/PREFIX.")
    return Folder(os.path.abspath(os.path.expanduser(text)))


class Folder:
    def __init__(self, path: str) -> None:
        if os.path.exists(path) and not os.path.isdir(path):
            raise UsageError(f"{path} is a file. Name a directory, or s3://BUCKET/PREFIX.")
        self.url = path

    def read(self, key: str, start: int, length: int) -> bytes | None:
        try:
            descriptor = os.open(f"{self.url}/{key}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            status = os.fstat(descriptor)
            is_file = stat.S_ISREG(status.st_mode)
            return os.pread(descriptor, min(length, status.st_size), start) if is_file else None
        finally:
            os.close(descriptor)

    def write(self, key: str, data: bytes, *, replace: bool) -> bool:
        path = f"{self.url}/{key}"
        folder = os.path.dirname(path)
        if not os.path.isdir(folder):
            os.makedirs(self.url, 0o700, exist_ok=True)
            os.makedirs(folder, exist_ok=True)
            sync_directory(os.path.dirname(folder))
        unfinished = f"{folder}/{_UNFINISHED}{os.urandom(8).hex()}"
        try:
            with open(unfinished, "xb") as file:
                file.write(data)
                file.flush()
                sync_file(file.fileno())
            (os.rename if replace else os.link)(unfinished, path)
        except FileExistsError:
            return False
        finally:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)
        sync_directory(folder)
        return True

    def sizes(self, folder: str) -> dict[str, int]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        top = f"{self.url}/{folder}"
        return {
            f"{parent}/{name}"[len(top) + 1 :]: os.lstat(f"{parent}/{name}").st_size
            for parent, _, names in os.walk(top, onerror=refuse)
            for name in names
            if not name.startswith(_UNFINISHED)
        }
