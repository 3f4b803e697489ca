"""The first commit of a branch: a frozen copy of the workspace."""

import os

from msgspec.structs import replace

from forkback.notices import Notices
from forkback.repo import confine, images
from forkback.repo.core import Core
from forkback.repo.enforcement import check_enforced
from forkback.repo.over_image import over_image
from forkback.repo.report import readable
from forkback.snapshot.snapshot import Snapshot
from forkback.store.location import store_path
from forkback.store.tables import Variable
from forkback.trace.events import Started
from forkback.trace.permissions import Permissions


def start(
    core: Core,
    name: str,
    given: Permissions | None,
    image: str | None = None,
    workdir: str | None = None,
) -> Notices | None:
    """Make a branch and return its notices, or None if another caller made it first."""
    store, workspace = core.store, core.workspace
    # A download is long, so it comes before the locks.
    base, limits = (None, ()) if image is None else images.base_image(core, image, workdir)
    permissions = confine.resolve(core, given or Permissions(), Snapshot(base_image=base))
    unenforced = check_enforced(core.driver, permissions)
    with core.locked(name, wait=True) as lock, workspace.locked() as mended, store.pinned():
        if core.exists(name):
            return None
        store.check_quota()
        origin, unread = workspace.scan(core.driver.warm_up if core.driver else None)
        if base:
            images.keep(store, base)
            origin = replace(origin, tree=over_image(store, base, origin.tree))
        latest = Variable(store.database, "latest start", bytes)
        first = store.put_snapshot(
            Snapshot(
                origin.tree,
                origin=origin,
                parent=latest.get(),
                permissions=permissions,
                base_image=base,
            )
        )
        if store.path:
            with open(_marker(workspace.path), "wb") as marker:
                marker.write(os.fsencode(workspace.path))
        started = Started(
            workspace=base.reference if base else readable(workspace.path),
            permissions=given and permissions,
            notices=mended + unread + unenforced + limits,
        )
        with core.transaction(None, lock) as tx:
            latest.set(first)
            tx.append(started, (), first)
    return started.notices


def has_started(workspace: str) -> bool:
    """Whether a directory ever had a branch. Even `log` makes a store, so that is no proof."""
    return os.path.exists(_marker(workspace))


def _marker(workspace: str) -> str:
    return f"{store_path(workspace)}/workspace"
