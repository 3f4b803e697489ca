"""Makes files that share their blocks with equal ones, where the filesystem can."""

import errno
import fcntl
import os
import sys
from collections.abc import Mapping
from functools import lru_cache

from forkback.sandbox.libc import checked, libc
from forkback.snapshot import files
from forkback.snapshot.scan import decode_record
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, Entry, Trees

_FICLONE = 0x40049409
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.ENOTSUP, errno.EXDEV, errno.EINVAL, errno.ENOTTY)


def clone(source: int, parent: int, name: bytes) -> None:
    if sys.platform == "darwin":
        checked(libc.fclonefileat(source, parent, name, 0), "cloning a file")
        return
    with files.opened(name, parent, files.CREATE) as target:
        fcntl.ioctl(target, _FICLONE, source)


class Donor:
    """A directory that has been scanned. Its files may change, so each is checked when cloned."""

    def __init__(self, trees: Trees, path: str, records: Mapping[bytes, bytes]) -> None:
        self._trees = trees
        self._path = os.fsencode(path)
        self._records = records
        self._record = lru_cache(maxsize=64)(self._decode)
        self.can_clone = True

    def give(self, parent: int, name: bytes, path: bytes, entry: Entry) -> bool:
        """Create a file as a clone, if the one at that path here has the same content."""
        if not self.can_clone:
            return False
        directory, marks = self._record(os.path.dirname(path))
        own = self._trees.child(directory, name)
        if not (own and own.is_file and own.content == entry.content and marks.get(name)):
            return False
        files.remove(name, parent)
        try:
            with files.opened(self._path + b"/" + path) as source:
                clone(source, parent, name)
                is_intact = files.fingerprint(os.stat(source)) == marks[name]
            if is_intact:
                with files.opened(name, parent) as made:
                    files.set_attributes(made, entry)
                return True
        except OSError as error:
            self.can_clone = error.errno not in _UNSUPPORTED
        files.remove(name, parent)
        return False

    def _decode(self, path: bytes) -> tuple[Entry, Mapping[bytes, object]]:
        record = self._records.get(path)
        node_id, marks = decode_record(record) if record else (EMPTY, {})
        return Entry(EMPTY_DIRECTORY.mode, node_id), marks
