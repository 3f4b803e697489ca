"""Setting and narrowing a branch's permissions, and refusing those that would not hold."""

import os
from typing import TYPE_CHECKING

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.sandbox.protocol import Driver
from forkback.trace.commit import Commit
from forkback.trace.events import Restricted
from forkback.trace.permissions import Access, Permissions

if TYPE_CHECKING:
    from forkback.repo.branch import Branch
    from forkback.repo.repo import Repo


def resolve(repo: "Repo", given: Permissions, head: Commit | None = None) -> Permissions:
    """A misspelt path would guard nothing, so each must be on the host or in the commit."""
    if not isinstance(given, Permissions):
        raise UsageError(f"permissions takes Permissions(...), not {given!r:.80}.")
    resolved = given.resolved(repo.workspace)
    for path in resolved.paths:
        if not (os.path.exists(path) or (head and _holds(repo, head, path))):
            raise UsageError(
                f"{path} does not exist, but a permission names it. Make it first, or name a "
                "folder above it in the flag, argument or config.toml that gives that permission."
            )
    if resolved.hidden and resolved.access(repo.workspace) is Access.hidden:
        raise UsageError(
            f"That would hide the workspace itself. Name {repo.workspace} as read-write or "
            "read-only too."
        )
    return resolved


def narrowed(repo: "Repo", head: Commit, wanted: Permissions) -> Permissions:
    return permissions_at(repo, head).narrowed(resolve(repo, wanted, head))


def _holds(repo: "Repo", commit: Commit, path: str) -> bool:
    snapshot, inside = repo._store.snapshot(commit.snapshot), f"{repo.workspace}/"
    tree, top = (snapshot.workspace, inside) if path.startswith(inside) else (snapshot.system, "/")
    return bool(repo._store.trees.find(tree, os.fsencode(path.removeprefix(top))))


def permissions_at(repo: "Repo", commit: Commit) -> Permissions:
    return repo._store.snapshot(commit.snapshot).permissions


def check_enforced(driver: Driver | None, permissions: Permissions) -> tuple[str, ...]:
    """Gives a notice if the driver falls short and the user has opted out, and else refuses."""
    if permissions == Permissions():
        return ()
    if driver is None:
        problem, remedy = "A branch in memory cannot enforce permissions.", "Use Repo.open(path)"
    elif gaps := driver.unenforced(permissions):
        problem = f"The {driver.name} driver cannot enforce these permissions: {'; '.join(gaps)}."
        remedy = "Choose another --driver"
    else:
        return ()
    if permissions.allow_unenforced:
        return (problem,)
    raise UsageError(f"{problem} {remedy}, or go on with --allow-unenforced.")


def move_within(branch: "Branch", target: Commit) -> Commit:
    """Move a branch to a commit, keeping whichever of its permissions are narrower."""
    repo = branch.repo
    permissions = permissions_at(repo, target).within(branch.permissions)
    repo._history.set_head(branch.name, target.id)
    return confined(repo, branch.name, target, permissions)


def confined(repo: "Repo", name: str, head: Commit, permissions: Permissions) -> Commit:
    """Move a branch to a child of `head` that has these permissions, or leave it if `head` has.

    The caller holds a pin and the branch's lock, and has ended its sandbox.
    """
    old = repo._store.snapshot(head.snapshot)
    if old.permissions == permissions:
        return head
    notices = check_enforced(repo._driver, permissions)
    # With no checkpoint the processes are restarted. Open descriptors would keep the old access.
    new = replace(old, permissions=permissions, checkpoint=None, parent=head.snapshot)
    event = Restricted(permissions=permissions, notices=notices)
    return repo._history.append(name, event, (head.id,), repo._store.put_snapshot(new))
