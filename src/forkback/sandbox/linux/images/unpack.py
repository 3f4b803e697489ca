"""Unpacks one layer's archive into a directory that overlayfs can stack.

Every entry is made through a descriptor of its parent, which is reached without following any
symlink. So nothing in an archive can write outside the directory.
"""

import os
import shutil
import stat
import struct
import tarfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from forkback.sandbox.linux.images.image import HOLDS_OWNED, BadImageError
from forkback.sandbox.linux.kernel import IS_ROOT, OVERLAY_OPAQUE
from forkback.snapshot import files, owners, xattrs
from forkback.snapshot.tree import Entry

XATTR_PREFIX = "SCHILY.xattr."
_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"


def unpack(archive: tarfile.TarFile, target: str, charge: Callable[[int], None]) -> None:
    """`charge` is told the size of whatever is about to be written, and may refuse it."""
    os.mkdir(target)
    with files.directory(target) as root:
        layer = _Layer(archive, root, charge)
        for member in archive:
            charge(tarfile.BLOCKSIZE)
            try:
                layer.add(member)
            except (NotADirectoryError, FileNotFoundError, OverflowError, struct.error) as error:
                raise _refusal(member, "leads through a symlink, or is malformed") from error
        layer.finish()


class _Layer:
    def __init__(self, archive: tarfile.TarFile, root: int, charge: Callable[[int], None]) -> None:
        self._charge = charge
        self._archive = archive
        self._root = root
        self._directories: dict[bytes, Entry] = {}
        """They get their attributes last, as a mode may forbid writing and a write moves a time."""
        self._whiteouts: list[bytes] = []
        self._above_owned: set[bytes] = set()

    def add(self, member: tarfile.TarInfo) -> None:
        if not (path := _plain_path(member, member.name)) or member.ischr() or member.isblk():
            return
        if (member.uid or member.gid) and not IS_ROOT:
            above = path
            while (above := os.path.dirname(above)) not in self._above_owned:
                self._above_owned.add(above)
        with self._parent(path) as (parent, name):
            if name == _OPAQUE:
                os.setxattr(parent, OVERLAY_OPAQUE, b"y")
            elif name.startswith(_WHITEOUT):
                hidden = name.removeprefix(_WHITEOUT)
                if hidden in (b"", b".", b".."):
                    raise _refusal(member, "is a whiteout with no name")
                self._whiteouts.append(os.path.join(os.path.dirname(path), hidden))
            elif member.isdir():
                if not _is_directory(parent, name):
                    files.remove(name, parent)
                    os.mkdir(name, dir_fd=parent)
                self._directories[path] = _entry(member)
            else:
                files.remove(name, parent)
                self._create(member, parent, name)

    def finish(self) -> None:
        # A whiteout hides only what lower layers hold, never an entry of its own layer.
        for path in self._whiteouts:
            with suppress(NotADirectoryError), self._parent(path) as (parent, name):
                if _is_directory(parent, name):
                    with files.directory(name, parent) as directory:
                        os.setxattr(directory, OVERLAY_OPAQUE, b"y")
                with suppress(FileExistsError):
                    os.mknod(name, stat.S_IFCHR, dir_fd=parent)
        for path in sorted(self._directories.keys() | self._above_owned, reverse=True):
            with (
                suppress(NotADirectoryError, FileNotFoundError),  # A later entry replaced it.
                files.directory_below(self._root, path) as directory,
            ):
                if path in self._above_owned:
                    os.setxattr(directory, HOLDS_OWNED, b"y")
                if entry := self._directories.get(path):
                    files.set_attributes(directory, entry)

    def _create(self, member: tarfile.TarInfo, parent: int, name: bytes) -> None:
        entry = _entry(member)
        if member.islnk():
            with files.parent_of(self._root, _plain_path(member, member.linkname)) as (source, old):
                if _is_directory(source, old):
                    raise _refusal(member, "is a hard link to a directory")
                os.link(old, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
        elif member.issym() or member.isfifo():
            if member.issym():
                os.symlink(member.linkname, name, dir_fd=parent)
            else:
                os.mkfifo(name, dir_fd=parent)
                os.chmod(name, entry.mode, dir_fd=parent)
            if IS_ROOT:
                os.chown(name, entry.uid, entry.gid, dir_fd=parent, follow_symlinks=False)
            os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=parent, follow_symlinks=False)
        elif content := self._archive.extractfile(member):
            self._charge(member.size)
            with (
                files.created(name, parent, entry) as descriptor,
                open(descriptor, "wb", closefd=False) as file,
            ):
                shutil.copyfileobj(content, file)

    @contextmanager
    def _parent(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        """An archive need not list the directories on the way, so missing ones are made."""
        with ExitStack() as stack:
            try:
                place = stack.enter_context(files.parent_of(self._root, path))
            except FileNotFoundError:
                with self._parent(os.path.dirname(path)) as (above, name):
                    os.mkdir(name, dir_fd=above)
                    os.chmod(name, 0o755, dir_fd=above)
                place = stack.enter_context(files.parent_of(self._root, path))
            yield place


def _entry(member: tarfile.TarInfo) -> Entry:
    attributes = {
        name: os.fsencode(value)
        for key, value in member.pax_headers.items()
        if key.startswith(XATTR_PREFIX)
        and xattrs.is_kept(name := os.fsencode(key.removeprefix(XATTR_PREFIX)))
    }
    mode, owner = stat.S_IMODE(member.mode), (member.uid, member.gid)
    if not IS_ROOT:
        if any(owner):
            attributes[owners.XATTR] = owners.pack(*owner)
        # Forkback reads the layers as their owner, with no privilege.
        mode |= stat.S_IRUSR | (stat.S_IXUSR if member.isdir() else 0)
        owner = (os.geteuid(), os.getegid())
    mtime = int(member.mtime * 10**6) * 1000
    return Entry(mode, b"", 0, mtime, *owner, xattrs=tuple(sorted(attributes.items())))


def _plain_path(member: tarfile.TarInfo, path: str) -> bytes:
    names = [name for name in os.fsencode(path).split(b"/") if name not in (b"", b".")]
    if b".." in names:
        raise _refusal(member, "leads out of the root")
    if len(names) > files.MAX_DEPTH:
        raise _refusal(member, f"is nested more than {files.MAX_DEPTH} deep")
    return b"/".join(names)


def _is_directory(parent: int, name: bytes) -> bool:
    with suppress(FileNotFoundError):
        return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    return False


def _refusal(member: tarfile.TarInfo, reason: str) -> BadImageError:
    return BadImageError(f"its entry {member.name[:200]!r} {reason}")
