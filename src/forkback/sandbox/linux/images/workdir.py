"""The folder of an image that becomes a branch's workspace."""

import os
import stat
from collections import defaultdict

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.sandbox.linux.images.image import Image, look_up
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.processes.accounts import find_account
from forkback.sandbox.pathnames import ancestors, within
from forkback.snapshot import files, hardlinks, owners
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry, TreeEditor, join

_DEFAULT = "/workspace"
"""The workspace is a mount of its own and cannot be `/`, where an image with no WORKDIR works."""


def choose_workdir(image: Image, wanted: str | None) -> str:
    """The workspace's path, with no symlink in it."""
    if wanted is None:
        wanted = image.workdir if image.resolve(image.workdir) != "/" else _DEFAULT
    elif not wanted.startswith("/") or "\0" in wanted:
        raise UsageError(f"A workdir is an absolute path in the image, not {wanted[:200]!r}.")
    path = image.resolve(wanted)
    needed = map(image.resolve, ("/bin/sh", "/lib", "/etc"))
    is_reserved = within(path, "/proc") or within(path, "/dev")
    if is_reserved or any(within(each, path) for each in needed):
        raise UsageError(f"{path} cannot be the workdir. Name a project's folder, such as /app.")
    for part in (path, *ancestors(path)):
        if (found := image.find(part)) and not os.path.isdir(found[0]):
            raise UsageError(f"{part} is a file in the image, so {path} cannot be the workdir.")
    return path


def describe_missing(image: Image, path: str) -> str:
    """It may be meant as a new folder, so the nearest name in the image is only suggested."""
    from difflib import get_close_matches

    parent, name = os.path.split(path)
    while not (directories := image.find(parent)):
        parent, name = os.path.split(parent)
    names = {each for directory in directories for each in os.listdir(directory)}
    folders = [each for each in names if any(map(os.path.isdir, look_up(directories, each)))]
    text = f"The image has no {path}, so that starts with only the files of your directory."
    for near in get_close_matches(name, folders, 1):
        return f"{text} If you meant {os.path.join(parent, near)}, make a new branch with that."
    return text


def read_workdir(editor: TreeEditor, image: Image, path: str) -> Entry:
    """Store what the image has at a path. A missing folder is made for the image's user."""
    if not (directories := image.find(path)):
        account = find_account(image.user, image.read("/etc/passwd"), image.read("/etc/group"))
        if IS_ROOT:
            return replace(EMPTY_DIRECTORY, uid=account.uid, gid=account.gid)
        owner = ((owners.XATTR, owners.pack(account.uid, account.gid)),) if account.uid else ()
        return replace(EMPTY_DIRECTORY, uid=os.geteuid(), gid=os.getegid(), xattrs=owner)
    linked: dict[int, list[bytes]] = defaultdict(list)
    tree = _read_directory(editor, directories, b"", linked)
    return hardlinks.link(editor, tree, linked.values())


def _read_directory(
    editor: TreeEditor, directories: list[str], path: bytes, linked: dict[int, list[bytes]]
) -> Entry:
    listing = {}
    for name in {name for directory in directories for name in os.listdir(directory)}:
        if not (found := look_up(directories, name)):
            continue
        status, key = os.lstat(found[0]), os.fsencode(name)
        if stat.S_ISDIR(status.st_mode):
            listing[key] = _read_directory(editor, found, join(path, key), linked)
            continue
        with files.directory(os.path.dirname(found[0])) as parent:
            listing[key] = files.read_entry(editor.batch, parent, key, status)
        if status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
            linked[status.st_ino].append(join(path, key))
    with files.directory(directories[0]) as top:
        return files.directory_entry(top, editor.build(listing))
