"""Edits a snapshot's system tree, which holds only what was written over the host's files."""

import os

from msgspec.structs import replace

from forkback.snapshot import files
from forkback.snapshot.tree import EMPTY, EMPTY_DIRECTORY, Entry, TreeEditor


def plant(editor: TreeEditor, root: Entry, location: bytes, path: bytes, entry: Entry) -> Entry:
    """Put an entry at a path below `root`, which lies over the host's directory `location`.

    Directories that are missing on the way look as they do on the host.
    """
    name, _, rest = path.partition(b"/")
    if rest:
        location = os.path.join(location, name)
        child = editor.child(root, name)
        child = child if child and child.is_dir else as_on_host(location)
        entry = plant(editor, child, location, rest, entry)
    return replace(root, content=editor.edit(root.content, {name: entry}))


def as_on_host(path: bytes | str) -> Entry:
    """An empty directory with the mode, owner and time of the host's, if the host has one."""
    if os.path.isdir(path):
        return files.entry_from(os.stat(path), EMPTY)
    return replace(EMPTY_DIRECTORY, uid=os.geteuid(), gid=os.getegid())
