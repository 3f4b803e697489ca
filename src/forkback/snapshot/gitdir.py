"""Git's own directory, as it lies in a tree. See gitrepository-layout(5)."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from forkback.snapshot import files
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry, TreeEditor, Trees, join, node_of
from forkback.store.objects import Objects

IN_PROGRESS = (
    *(b"MERGE_HEAD", b"CHERRY_PICK_HEAD", b"REVERT_HEAD", b"BISECT_LOG"),
    *(b"rebase-merge", b"rebase-apply", b"sequencer"),
)
"""While one of these exists, a merge, a rebase or the like is unfinished."""
SHARED = (
    *(b"objects", b"refs", b"packed-refs", b"logs", b"shallow", b"config", b"hooks", b"info"),
    *(b"description", b"branches", b"remotes", b"rr-cache", b"lfs"),
)
"""All worktrees of a repository share these."""
_TIES = (b"commondir", b"gitdir", b"locked", b"worktrees", b"modules")
"""These lead to other worktrees and to submodules, by paths that a copy cannot keep."""
_POINTER = b"gitdir: "
_LARGEST_POINTER = 4096

ReadDirectory = Callable[[int, bytes], bytes]
"""Stores an open directory, given its path too, and returns its node."""


def is_repository(trees: Trees, entry: Entry | None) -> bool:
    return all(trees.child(entry, name) for name in (b"HEAD", b"objects"))


def read(objects: Objects, entry: Entry | None) -> bytes:
    return objects.content(entry.content, entry.size) if entry and entry.is_file else b""


def pointed_at(directory: bytes, text: bytes) -> bytes | None:
    """Where a `.git` file in that directory says the repository is."""
    if not text.startswith(_POINTER):
        return None
    return os.path.join(directory, text.removeprefix(_POINTER).rstrip(b"\r\n"))


def locks(trees: Trees, entry: Entry | None, path: bytes) -> Iterator[bytes]:
    """The files of a Git that is at work. In a copy, nothing would ever remove them."""
    holds_objects = os.path.basename(path) == b"objects"
    for name, child in trees.listing(node_of(entry)).items():
        if not child.is_dir:
            if name.endswith(b".lock") or name == b"gc.pid":
                yield join(path, name)
        elif not (holds_objects and len(name) == 2):
            yield from locks(trees, child, join(path, name))


def made_whole(
    editor: TreeEditor, tree: Entry, workspace: bytes, tops: list[bytes], scan: ReadDirectory
) -> Entry:
    """A workspace's tree, in which the repository of each of these directories works on its own.

    A linked worktree or a submodule may keep its HEAD, index and refs outside the workspace, where
    they would move on while the branch's files stay frozen. So a copy replaces its `.git` file.
    """
    for top in tops:
        path = join(top, b".git")
        entry = editor.find(tree, path)
        if entry and entry.is_file and (outside := _outside(workspace, top)):
            with suppress(OSError):
                entry = _copy(editor, outside, scan) or entry
        edits = {path: entry} | dict.fromkeys(locks(editor, entry, path))
        tree = editor.edit_paths(tree, edits)
    return tree


def _outside(workspace: bytes, top: bytes) -> bytes | None:
    directory = os.path.join(workspace, top)
    target = pointed_at(directory, _host_text(directory, b".git"))
    if target is None:
        return None
    target = os.path.realpath(target)
    return None if os.path.commonpath((target, workspace)) == workspace else target


def _host_text(directory: bytes, name: bytes) -> bytes:
    with suppress(OSError), open(os.path.join(directory, name), "rb") as file:
        return file.read(_LARGEST_POINTER)
    return b""


def _copy(editor: TreeEditor, own: bytes, scan: ReadDirectory) -> Entry | None:
    """One ordinary `.git`, from a worktree's own directory and the one that it shares."""
    common = os.path.realpath(os.path.join(own, _host_text(own, b"commondir").rstrip(b"\r\n")))
    if not os.path.isdir(common + b"/objects") or os.path.exists(common + b"/reftable"):
        return None  # Each worktree has a reftable of its own, and two cannot be laid together.
    names = [name for name in os.listdir(own) if name not in _TIES]
    copy = _read(editor, own, names, scan)
    if common != own:
        shared = _read(editor, common, list(SHARED), scan)
        others = dict.fromkeys((b"logs/HEAD", b"refs/bisect", b"info/sparse-checkout"))
        mine = {path: new for path, _, new in editor.changes(None, copy) if new and not new.is_dir}
        copy = editor.edit_paths(shared, others | mine)
    for name, directory in ((b"config", common), (b"config.worktree", own)):
        if entry := editor.child(copy, name):
            with open(os.path.join(directory, name), "rb") as file:
                text = _rehomed(file.read())
            entry = replace(entry, content=editor.batch.put_content(text), size=len(text))
            copy = editor.edit_paths(copy, {name: entry})
    status = os.stat(own)
    return replace(copy, uid=status.st_uid, gid=status.st_gid)


def _rehomed(config: bytes) -> bytes:
    """The last value of a key wins, so these outweigh what tied the repository to its place."""
    config += b"\n[core]\n\tbare = false\n"
    return config + b"\tworktree = ..\n" if b"worktree =" in config else config


def _read(editor: TreeEditor, path: bytes, names: list[bytes], scan: ReadDirectory) -> Entry:
    listing = {}
    with files.directory(path) as parent:
        for name in names:
            place = os.path.join(path, name)
            with suppress(FileNotFoundError):
                if os.path.isdir(place):
                    with files.directory(os.path.realpath(place)) as inner:
                        listing[name] = files.directory_entry(inner, scan(inner, place))
                elif os.path.isfile(place):
                    listing[name] = files.read_entry(editor.batch, parent, name, os.lstat(place))
    return replace(EMPTY_DIRECTORY, content=editor.build(listing))
