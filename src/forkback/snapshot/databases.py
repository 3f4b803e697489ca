"""Recognises databases in a tree, whose files are only sound together.

One version's log beside another version's main file is a corrupt database. So a file with its side
files, or a server's whole data folder, is compared and moved as one unit.
"""

import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from forkback.snapshot import lines
from forkback.snapshot.tree import Entry, Trees, join, node_of
from forkback.store.objects import Objects

_LOCKS = (b"-shm", b"-lock")
"""These side files only coordinate the processes that have the database open."""
_SIDE_FILES = (b"-wal", b"-journal", b".wal", *_LOCKS)
_FOLDER_MARKERS = (
    (b"PG_VERSION",),
    (b"ibdata1",),  # MySQL and MariaDB
    (b"WiredTiger",),  # MongoDB
    (b"CURRENT", b"LOCK"),  # LevelDB and RocksDB
    (b"appendonly.aof.manifest",),  # Redis
)
_PID_FILES = (b".pid", b"mongod.lock")
_LARGEST_PID_FILE = 4096

Beneath = Callable[[bytes], bool]
"""Whether a path exists in what some trees lie over, which is the host or an image."""


class Use(NamedTuple):
    """What is known of the processes that run on a tree."""

    pids: Collection[int] = ()
    files: Collection[bytes] = ()
    """The paths in that tree that they write to."""


UNUSED = Use()


class Database(NamedTuple):
    paths: tuple[bytes, ...]
    """Its data folder, or its main file and then each side file that it may have."""
    key_file: bytes
    """The file that stands for all of it, as when one asks whether Git ignores it."""


def is_side_file(name: bytes) -> bool:
    return name.endswith(_SIDE_FILES)


def holds_data(name: bytes, entry: Entry | None) -> bool:
    """Merely opening a database makes a lock file and an empty log, which are not a change."""
    return bool(entry and not (is_side_file(name) and (name.endswith(_LOCKS) or not entry.size)))


def family(name: bytes) -> tuple[bytes, ...]:
    """The names of the main file and the side files, if this name were one of them."""
    if is_side_file(name[1:]):
        name = next(name.removesuffix(end) for end in _SIDE_FILES if name.endswith(end))
    return name, *[name + end for end in _SIDE_FILES]


def folder_marker(
    trees: Trees, versions: Sequence[Entry | None], beneath: Beneath = lambda name: False
) -> bytes | None:
    """The name that shows a directory to be a data folder, in any version of it or beneath."""

    def has(name: bytes) -> bool:
        return any(trees.child(version, name) for version in versions) or beneath(name)

    return next((names[0] for names in _FOLDER_MARKERS if all(map(has, names))), None)


def find(
    objects: Objects,
    trees: Trees,
    path: bytes,
    parents: Sequence[Entry | None],
    beneath: Beneath = lambda path: False,
    use: Use = UNUSED,
) -> Database | None:
    """The database that a path is a part of, in any version of its parent directory.

    A file with no side files is one too, if it is not text and a process writes to it.
    """

    distinct = {node_of(parent): parent for parent in parents}.values()

    def versions(of: bytes) -> list[Entry]:
        return [entry for parent in distinct if (entry := trees.child(parent, of))]

    directory, name = os.path.split(path)
    if folders := [entry for entry in versions(name) if entry.is_dir]:
        marker = folder_marker(trees, folders, lambda inner: beneath(join(path, inner)))
        return Database((path,), join(path, marker)) if marker else None
    main, *sides = names = family(name)
    if any(map(versions, sides)):
        is_database = any(_is_data(objects, entry) for entry in versions(main))
    else:
        is_database = path in use.files and (
            name.endswith(b".aof") or any(e.size and _is_data(objects, e) for e in versions(name))
        )
    if is_database:
        return Database(tuple(join(directory, each) for each in names), join(directory, main))
    return None


def is_open(
    objects: Objects, trees: Trees, database: Database, folder: Entry | None, use: Use
) -> bool:
    """Whether a process writes to one of its files, or is named in its folder as its server."""
    if any((path + b"/").startswith(part + b"/") for path in use.files for part in database.paths):
        return True
    wanted = {b"%d" % pid for pid in use.pids}
    return any(
        objects.content(entry.content, entry.size).partition(b"\n")[0] in wanted
        for name, entry in trees.listing(node_of(folder)).items()
        if name.endswith(_PID_FILES) and entry.is_file and entry.size <= _LARGEST_PID_FILE
    )


def _is_data(objects: Objects, entry: Entry) -> bool:
    """Two texts that happen to be called `work` and `work-journal` are no database."""
    if not entry.is_file:
        return False
    return not entry.size or lines.is_binary(next(objects.blocks(entry.content, entry.size)))
