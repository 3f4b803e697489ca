"""Setting and narrowing a branch's permissions."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.repo.core import Core
from forkback.repo.enforcement import check_enforced
from forkback.repo.over_image import if_present
from forkback.repo.transaction import Transaction
from forkback.sandbox.pathnames import ancestors
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.tree import Entry
from forkback.trace.commit import Commit
from forkback.trace.events import Restricted
from forkback.trace.permissions import Access, Permissions

if TYPE_CHECKING:
    from forkback.sandbox.linux.images.paths import RulePaths


def resolve(core: Core, given: Permissions, snapshot: Snapshot) -> Permissions:
    """A misspelt path would guard nothing, so each must be on the host or in the branch."""
    if not isinstance(given, Permissions):
        raise UsageError(f"permissions takes Permissions(...), not {given!r:.80}.")
    image = _paths_in_image(core, snapshot) if given.paths else None
    real = image.real if image else os.path.realpath
    for path in given.resolved(core.workspace.path, os.path.normpath).paths:
        _check_links(core, snapshot, path, real)
    resolved = given.resolved(core.workspace.path, real)
    for path in resolved.paths:
        in_branch = _find(core, snapshot, path) or (image and image.exists(path))
        if not (in_branch or os.path.exists(path)):
            raise UsageError(
                f"{path} does not exist, but a permission names it. Make it first, or name a "
                "folder above it in the flag, argument or config.toml that gives that permission."
            )
    if resolved.hidden and resolved.access(core.workspace.path) is Access.hidden:
        raise UsageError(
            f"That would hide the workspace itself. Name {core.workspace.path} as read-write or "
            "read-only too."
        )
    return resolved


def narrowed(core: Core, head: Commit, wanted: Permissions) -> Permissions:
    snapshot = core.snapshot(head)
    return snapshot.permissions.narrowed(resolve(core, wanted, snapshot))


def _paths_in_image(core: Core, snapshot: Snapshot) -> "RulePaths | None":
    if not (base := if_present(core.store, snapshot.base_image)):
        return None
    from forkback.sandbox.linux.images.cache import ImageCache
    from forkback.sandbox.linux.images.paths import RulePaths

    return RulePaths(ImageCache(core.store).require(base), base.workdir, core.workspace.path)


def _check_links(core: Core, snapshot: Snapshot, path: str, real: Callable[[str], str]) -> None:
    """A branch's own symlink is not followed, as its agent could aim a permission with that."""
    for step in (path, *ancestors(path)):
        folder = real(os.path.dirname(step))
        entry = _find(core, snapshot, os.path.join(folder, os.path.basename(step)))
        if entry and entry.is_link:
            target = os.fsdecode(entry.content)
            if real(os.path.join(folder, target)) != real(step):
                raise UsageError(
                    f"In this branch {step} is a symlink to {target!r:.200}, so a permission for "
                    f"{path} would not hold. Name the path that it leads to."
                )


def _find(core: Core, snapshot: Snapshot, path: str) -> Entry | None:
    inside = f"{core.workspace.path}/"
    tree, top = (snapshot.workspace, inside) if path.startswith(inside) else (snapshot.system, "/")
    return core.store.trees.find(tree, os.fsencode(path.removeprefix(top)))


def move_within(core: Core, tx: Transaction, target: Commit) -> Commit:
    """Move a branch to a commit, keeping whichever of their permissions are narrower."""
    held = core.snapshot(core.head(tx.branch)).permissions
    tx.move(target.id)
    return confined(core, tx, target, core.snapshot(target).permissions.within(held))


def confined(core: Core, tx: Transaction, head: Commit, permissions: Permissions) -> Commit:
    """Move a branch to a child of `head` that has these permissions, or leave it if `head` has.

    The caller has ended the branch's sandbox.
    """
    old = core.snapshot(head)
    if old.permissions == permissions:
        return head
    notices = check_enforced(core.driver, permissions)
    # With no checkpoint the processes are restarted. Open descriptors would keep the old access.
    new = replace(old, permissions=permissions, checkpoint=None, parent=head.snapshot)
    event = Restricted(permissions=permissions, notices=notices)
    return tx.append(event, (head.id,), core.store.put_snapshot(new))
