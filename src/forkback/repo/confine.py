"""Setting and narrowing a branch's permissions."""

import os

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.repo.core import Core
from forkback.repo.enforcement import check_enforced
from forkback.repo.transaction import Transaction
from forkback.trace.commit import Commit
from forkback.trace.events import Restricted
from forkback.trace.permissions import Access, Permissions


def resolve(core: Core, given: Permissions, head: Commit | None = None) -> Permissions:
    """A misspelt path would guard nothing, so each must be on the host or in the commit."""
    if not isinstance(given, Permissions):
        raise UsageError(f"permissions takes Permissions(...), not {given!r:.80}.")
    resolved = given.resolved(core.workspace.path)
    for path in resolved.paths:
        if not (os.path.exists(path) or (head and _holds(core, head, path))):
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
    return core.snapshot(head).permissions.narrowed(resolve(core, wanted, head))


def _holds(core: Core, commit: Commit, path: str) -> bool:
    snapshot, inside = core.snapshot(commit), f"{core.workspace.path}/"
    tree, top = (snapshot.workspace, inside) if path.startswith(inside) else (snapshot.system, "/")
    return bool(core.store.trees.find(tree, os.fsencode(path.removeprefix(top))))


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
