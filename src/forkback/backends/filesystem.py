"""Files on the host's disk."""

import errno
import os
import secrets
import stat
from base64 import b64decode, b64encode
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Never

from forkback.backends import undo
from forkback.backends.protocol import Files, Scope, refuse_options
from forkback.errors import UsageError
from forkback.sandbox import file_server
from forkback.sandbox.file_server import os_error
from forkback.sandbox.files import Entry


class FilesystemBackend:
    """Reads and writes a real directory. A revert takes the writes back; forks share the files.

    In `virtual_mode` the directory is `/`, and neither `..` nor a symlink leads out of it.
    Otherwise paths are the host's own, and only relative ones start there.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str] = ".",
        virtual_mode: bool = True,
        **unsupported: Never,
    ) -> None:
        refuse_options(unsupported)
        self._root = Path(root_dir).expanduser().resolve()
        self._virtual = virtual_mode
        if not self._root.is_dir():
            raise UsageError(f"root_dir {self._root} is not a directory. Create it first.")

    def bind(self, scope: Scope) -> Files:
        if self._virtual:
            return _DiskFiles(scope, self._root, "/")
        return _DiskFiles(scope, Path("/"), str(self._root))


class _DiskFiles(Files):
    def __init__(self, scope: Scope, root: Path, cwd: str) -> None:
        self._scope = scope
        self._root = root
        self._seen: dict[Path, bytes] = {}
        self.cwd = cwd

    def home(self) -> str:
        home = Path.home().resolve()
        if not home.is_relative_to(self._root):
            raise OSError(errno.EACCES, "Home is outside the root directory")
        return str("/" / home.relative_to(self._root))

    def read(self, path: str) -> bytes:
        real = self._real(path)
        data = _read(real)
        self._seen = {real: data}
        return data

    def write(self, path: str, data: bytes) -> None:
        real = self._real(path)
        before = _content(real)
        if self._seen.pop(real, before) != before:
            raise undo.written_meanwhile()
        if before is not None and not os.access(real, os.W_OK):
            raise os_error(errno.EACCES)
        old = None if before is None else _saved(real, before)
        made = [str(parent) for parent in real.parents if not parent.exists()]
        _replace(real, data)
        self._record(real, old=old, expected=_version(real, data), made=made)

    def delete(self, path: str) -> None:
        real = self._real(os.path.dirname(path)) / os.path.basename(path)
        old = {"link": os.readlink(real)} if real.is_symlink() else _saved(real, _read(real))
        real.unlink()
        self._record(real, old=old, expected=None, made=[])

    def entries(self, path: str) -> list[Entry]:
        return [self._entry(os.path.join(path, name)) for name in os.listdir(self._real(path))]

    def walk(self, path: str) -> list[str]:
        top = self._real(path)
        names = map(os.fsdecode, file_server.walk(bytes(top), self._leads_to_file))
        return [os.path.join(path, name) if name else path for name in names]

    def _real(self, path: str) -> Path:
        real = Path(os.path.realpath(self._root / path.lstrip("/")))
        if not real.is_relative_to(self._root):
            raise OSError(errno.EACCES, "It leads outside the root directory")
        return real

    def _entry(self, path: str) -> Entry:
        try:
            status = self._real(path).stat()
        except OSError:
            return Entry(path)
        if stat.S_ISDIR(status.st_mode):
            return Entry(path, is_dir=True)
        return Entry(path, size=status.st_size)

    def _leads_to_file(self, link: bytes) -> bool:
        real = Path(os.fsdecode(os.path.realpath(link)))
        return real.is_relative_to(self._root) and os.path.isfile(real)

    def _record(self, real: Path, **arguments: object) -> None:
        undo.record(self._scope, restore, path=str(real), **arguments)


def restore(path: str, old: dict[str, Any] | None, expected: str | None, made: list[str]) -> None:
    """Undo a write or a deletion. Traces name this function and its arguments."""
    real = Path(path)
    if os.path.realpath(real) != path or _version(real, _content(real)) != expected:
        raise undo.written_since(path)
    if old is None:
        real.unlink()
    elif "link" in old:
        real.symlink_to(old["link"])
    else:
        _replace(real, b64decode(old["content"]), old["mode"])
        os.utime(real, ns=(old["mtime"], old["mtime"]))
    with suppress(OSError):  # It stops at a directory that has gained other files.
        for directory in made:
            os.rmdir(directory)


def _saved(real: Path, data: bytes) -> dict[str, Any]:
    status = real.stat()
    mode = stat.S_IMODE(status.st_mode)
    return {"content": b64encode(data).decode(), "mode": mode, "mtime": status.st_mtime_ns}


def _version(real: Path, data: bytes | None) -> str | None:
    """The time is part of it, so that even a later write of the same content shows."""
    return None if data is None else f"{sha256(data).hexdigest()}@{real.stat().st_mtime_ns}"


def _read(real: Path) -> bytes:
    return file_server.read(bytes(real))


def _content(real: Path) -> bytes | None:
    try:
        return _read(real)
    except FileNotFoundError:
        return None


def _replace(real: Path, data: bytes, mode: int | None = None) -> None:
    """Write beside the file and rename, so that a full disk or a crash leaves the old one whole."""
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".forkback-{secrets.token_hex(6)}")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError, PermissionError):
                old = real.stat()
                mode = stat.S_IMODE(old.st_mode)
                os.chown(draft, old.st_uid, old.st_gid)
            if mode is not None:
                draft.chmod(mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
