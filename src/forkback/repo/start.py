"""The first commit of a branch: a frozen copy of the workspace."""

import os
from typing import TYPE_CHECKING

from forkback.repo import confine
from forkback.repo.report import readable
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import store_path
from forkback.trace.database import Notes
from forkback.trace.events import Started
from forkback.trace.permissions import Permissions

if TYPE_CHECKING:
    from forkback.repo.branch import Branch

_LATEST = b"snapshot"


def start(branch: "Branch", given: Permissions | None) -> bool:
    """Gives False if another caller was first."""
    repo, store = branch.repo, branch.repo._store
    permissions = confine.resolve(repo, given or Permissions())
    unenforced = confine.check_enforced(repo._driver, permissions)
    with branch._turn, branch._locked(), repo._workspace.locked() as mended, store.pinned():
        if repo._history.tip(branch.name):
            return False
        store.check_quota()
        origin, unread = repo._workspace.scan()
        starts = Notes(store.database, "start")
        first = store.put_snapshot(
            Snapshot(
                origin.tree, origin=origin, parent=starts.get(_LATEST), permissions=permissions
            )
        )
        if store.path:
            with open(_marker(repo.workspace), "wb") as marker:
                marker.write(os.fsencode(repo.workspace))
        started = Started(
            workspace=readable(repo.workspace),
            permissions=given and permissions,
            notices=mended + unread + unenforced,
        )
        with store.database.transaction():
            starts.update({_LATEST: first})
            repo._history.append(branch.name, started, (), first)
        branch.notices = started.notices
    return True


def has_started(workspace: str) -> bool:
    """Whether a directory ever had a branch. A store alone may be from a look, or a refusal."""
    return os.path.exists(_marker(workspace))


def _marker(workspace: str) -> str:
    return f"{store_path(workspace)}/workspace"
