"""A store's room on its disk: the quota that bounds it, and the reserve for when the disk fills."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forkback.errors import ForkbackError
from forkback.settings import STORE_QUOTA
from forkback.store.database import Database
from forkback.store.tables import Variable

_LEAST_RESERVE, _RESERVE = 1 << 20, 8 << 20
_BLOCK = 64 << 10
_CACHE_SIZE = "size"


def record_cache_size(directory: str, size: int) -> None:
    """Tell the quota how large a driver's directory in `cache/` is, as counting would be slow.

    The number is a symlink's target, which needs no free block and is read whole in one call.
    """
    path = f"{directory}/{_CACHE_SIZE}"
    with suppress(OSError):
        if os.readlink(path) == str(size):
            return
    with suppress(OSError):
        os.symlink(str(size), spare := f"{path}.{os.urandom(4).hex()}")
        os.replace(spare, path)


def size_of_files(directory: str | os.PathLike[str]) -> int:
    """The bytes in a directory's own files, which may be renamed or removed meanwhile."""
    size = 0
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):
            size += entry.stat().st_size
    return size


class Quota:
    """The quota is checked before an action starts, so what one has made is never refused."""

    def __init__(self, database: Database, pack_directory: str) -> None:
        self._database = database
        self._pack_directory = pack_directory
        self._shared = Variable(database, "size of packs", tuple[int, int])
        self._counted = (0, 0)
        """The mtime of the packs' directory, and their size at that time."""

    def check(self) -> None:
        quota = STORE_QUOTA.read()
        used = self._database.size() + self._size_of_packs() + self._size_of_cache()
        if used > quota:
            raise ForkbackError(
                f"The store holds {used / 2**20:,.1f}M with its cache, over its quota of "
                f"{quota / 2**20:,.1f}M, so this was not started. Every step is safe. Discard or "
                "revert what you do not need and run `forkback gc --keep-days 0`, or raise "
                f"{STORE_QUOTA.name}."
            )

    def _size_of_cache(self) -> int:
        size, cache = 0, f"{os.path.dirname(self._pack_directory)}/cache"
        with suppress(FileNotFoundError):
            for name in os.listdir(cache):
                with suppress(OSError):
                    size += int(os.readlink(f"{cache}/{name}/{_CACHE_SIZE}"))
        return size

    def _size_of_packs(self) -> int:
        """The count is shared through the store, so that no command pays for earlier packs."""
        changed = os.stat(self._pack_directory).st_mtime_ns
        if self._counted[0] != changed:
            self._counted = self._shared.get() or self._counted
            if self._counted[0] != changed:
                self._counted = (changed, size_of_files(self._pack_directory))
                self._shared.set(self._counted)
        return self._counted[1]


class Reserve:
    """A file that only holds space, as SQLite cannot even read a store on a disk with none free."""

    def __init__(self, store_path: str, database_path: str) -> None:
        self._store_path = store_path
        self._database_path = database_path
        self._path = f"{store_path}/reserve"

    def is_needed(self) -> bool:
        disk = os.statvfs(self._store_path)
        return disk.f_bavail * disk.f_frsize < 2 * _RESERVE

    def fill(self) -> None:
        with suppress(OSError):
            if not os.path.exists(self._path) or os.path.getsize(self._path) < self._full_size():
                self._grow(self._full_size())

    def lend(self) -> None:
        """Leave room for one command, and take back what earlier ones did not use.

        Once half is gone, each gets just enough to read the store, so that `gc` has the rest.
        """
        with suppress(OSError):
            full = self._full_size()
            size = self._grow(full + (share := full // 8))
            os.truncate(self._path, max(size - (share if size > full // 2 else _BLOCK), 0))

    @contextmanager
    def lent_whole(self) -> Iterator[None]:
        """Give up all of it until the block ends, and then take back what was not used."""
        self.release()
        try:
            yield
        finally:
            self.lend()

    def release(self) -> None:
        with suppress(FileNotFoundError):
            os.truncate(self._path, 0)

    def _full_size(self) -> int:
        """Freeing a database logs at most its own size, so a small store needs little."""
        disk = os.statvfs(self._store_path)
        needed = max(_LEAST_RESERVE, os.path.getsize(self._database_path))
        return min(needed, _RESERVE, disk.f_blocks * disk.f_frsize // 16)

    def _grow(self, wanted: int) -> int:
        """Grow the file as far as the disk allows, and give the size that it came to."""
        with open(self._path, "ab", buffering=0) as file:
            with suppress(OSError):
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, wanted)
            with suppress(OSError):
                while (lacking := wanted - os.fstat(file.fileno()).st_size) > 0:
                    file.write(bytes(min(lacking, _BLOCK)))
            return os.fstat(file.fileno()).st_size
