"""The user's directory, as it lies over the workdir of a container image."""

import os
import sys

from msgspec.structs import replace

from forkback.snapshot import owners
from forkback.snapshot.snapshot import BaseImage
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, Entry, TreeEditor, node_of
from forkback.store.tables import Table


def if_present(store: Store, base: BaseImage | None) -> BaseImage | None:
    """The image, unless this machine lacks it, as it may after a pull."""
    if not base or sys.platform != "linux":
        return None
    from forkback.sandbox.linux.images.cache import ImageCache

    return base if ImageCache(store).version(base.digest) else None


def over_image(
    store: Store, base: BaseImage | None, users: Entry, agreed: Entry | None = None
) -> Entry:
    """Lay the tree of the user's directory over an image's workdir. The caller holds a pin.

    The directory cannot hide a file of the image. So one counts as removed if it is missing from
    `agreed`, the tree on which a branch and the directory last agreed.
    """
    if not base:
        return users
    key, known = f"{base.digest}{base.workdir}", _workdirs(store)
    if not (beneath := known.get(key)):
        from forkback.sandbox.linux.images.cache import ImageCache
        from forkback.sandbox.linux.images.workdir import read_workdir

        with store.edit() as editor:
            beneath = read_workdir(editor, ImageCache(store).require(base), base.workdir)
        known.update({key: beneath})
    with store.edit() as editor:
        if agreed:
            beneath = replace(beneath, content=_limited_to(editor, beneath, agreed))
        shown = replace(beneath, content=_laid_over(editor, beneath, users))
        return replace(shown, content=_with_owners(editor, shown, agreed or beneath))


def without_image(store: Store, users: Entry, shown: Entry, wanted: Entry) -> Entry:
    """Change the user's tree as `shown`, which is that tree over an image, changes into `wanted`.

    The result has none of the image's files but those that changed.
    """
    if shown == users:
        return wanted
    with store.edit() as editor:
        return replace(users, content=_lifted(editor, users, shown, wanted))


def forget_workdirs(store: Store) -> None:
    """They are only a cache, so `gc` drops them and need not keep their trees."""
    _workdirs(store).retain(())


def _workdirs(store: Store) -> Table[str, Entry]:
    return Table(store.database, "image_workdirs", Entry)


def _limited_to(editor: TreeEditor, folder: Entry, other: Entry) -> bytes:
    """A folder's listing, without the paths that another lacks."""
    changes: dict[bytes, Entry | None] = {}
    for name, own, theirs in editor.differing(folder.content, other.content):
        if own and theirs and own.is_dir and theirs.is_dir:
            changes[name] = replace(own, content=_limited_to(editor, own, theirs))
        elif own and not theirs:
            changes[name] = None
    return editor.edit(folder.content, changes)


def _laid_over(editor: TreeEditor, lower: Entry, upper: Entry) -> bytes:
    """Directories are joined, except for `.git`, as two repositories would not make one."""
    changes = {}
    for name, entry in editor.listing(upper.content).items():
        below = editor.child(lower, name)
        if entry == below:
            continue
        if below and below.is_dir and entry.is_dir and name != b".git":
            has_links = entry.has_hard_links or below.has_hard_links
            content = _laid_over(editor, below, entry)
            changes[name] = replace(below, content=content, has_hard_links=has_links)
        else:
            changes[name] = entry
    return editor.edit(lower.content, changes)


def _with_owners(editor: TreeEditor, folder: Entry, earlier: Entry | None) -> bytes:
    """A folder's listing, in which each of the user's files has an owner from the image.

    That is the owner of what it replaces, or else of the folder. Without this, the image's user
    could not write it.
    """
    changes = {}
    for name, was, now in editor.differing(node_of(earlier), folder.content):
        if now and (_has_owner(model := was or folder) or (was and now.is_dir)):
            owned = _owned_like(model, now) if _has_owner(model) else now
            content = _with_owners(editor, owned, was) if now.is_dir else now.content
            changes[name] = replace(owned, content=content)
    return editor.edit(folder.content, changes)


def _has_owner(entry: Entry) -> bool:
    """Whether it belongs to anyone but the image's root."""
    return owners.XATTR in dict(entry.xattrs) or (os.geteuid() == 0 and entry.uid + entry.gid > 0)


def _owned_like(model: Entry, entry: Entry) -> Entry:
    attributes = dict(entry.xattrs)
    # The kernel allows no such attribute on a symlink.
    if (entry.is_file or entry.is_dir) and (owner := dict(model.xattrs).get(owners.XATTR)):
        attributes[owners.XATTR] = owner
    return replace(entry, uid=model.uid, gid=model.gid, xattrs=tuple(sorted(attributes.items())))


def _lifted(editor: TreeEditor, users: Entry | None, shown: Entry, wanted: Entry) -> bytes:
    changes = {}
    for name, was, now in editor.differing(shown.content, wanted.content):
        if was and now and was.is_dir and now.is_dir:
            own = editor.child(users, name)
            content = _lifted(editor, own, was, now)
            folder = own if own and was.mode == now.mode else now
            changes[name] = replace(folder, content=content) if own or content != EMPTY else None
        else:
            changes[name] = now
    return editor.edit(node_of(users), changes)
