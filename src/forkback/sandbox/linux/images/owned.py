"""The layer that gives an image's files their real owners, in a daemon with subordinate ids.

The shared layers belong to the user alone, so that any process of theirs can read and remove them.
This one lies in the daemon's cache, and holds a copy of each file that root does not own.
"""

import os
import shutil
import stat
import threading
from collections.abc import Collection
from hashlib import sha256

from forkback.sandbox.linux.images.image import HOLDS_OWNED, Image, digits, look_up
from forkback.snapshot import files, owners
from forkback.snapshot.tree import EMPTY

_CACHE = "owned"
_lock = threading.Lock()


def provide(image: Image, workdir: str) -> str:
    """The layer's path. The workdir is left out, as the workspace is mounted over it."""
    path = f"{_CACHE}/{digits(image.digest)}/{sha256(os.fsencode(workdir)).hexdigest()[:16]}"
    with _lock:
        if not os.path.exists(path):
            files.remove(unfinished := f"{path}.unfinished")
            os.makedirs(unfinished)
            _Copier(unfinished, workdir).fill("", image.layers)
            os.rename(unfinished, path)
    return path


def retain(mounted: Collection[Image]) -> None:
    names = os.listdir(_CACHE) if os.path.exists(_CACHE) else []
    for name in set(names) - {digits(image.digest) for image in mounted}:
        files.remove(f"{_CACHE}/{name}")


class _Copier:
    def __init__(self, top: str, workdir: str) -> None:
        self._top = top
        self._workdir = workdir
        self._copies: dict[int, str] = {}
        """Each file's first copy by its inode, to which its other names are linked."""

    def fill(self, path: str, directories: list[str]) -> None:
        marked = [each for each in directories if HOLDS_OWNED in os.listxattr(each)]
        for name in {name for directory in marked for name in os.listdir(directory)}:
            found, below = look_up(directories, name), f"{path}/{name}"
            if found and below != self._workdir and _is_needed(found):
                self._copy(below, found)

    def _copy(self, path: str, found: list[str]) -> None:
        status, target = os.lstat(found[0]), self._top + path
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target)
            self.fill(path, found)
        elif (first := self._copies.setdefault(status.st_ino, target)) != target:
            os.link(first, target)
            return
        else:
            shutil.copyfile(found[0], target)
        with files.opened(found[0]) as source, files.opened(target) as copy:
            files.set_attributes(copy, files.entry_from(status, EMPTY, descriptor=source))


def _is_needed(found: list[str]) -> bool:
    marks = [os.listxattr(each, follow_symlinks=False) for each in found]
    return owners.XATTR.decode() in marks[0] or any(HOLDS_OWNED in each for each in marks)
