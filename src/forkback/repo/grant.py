"""Widening a branch's permissions.

Only `forkback allow` and the chat's `/allow` call this, as only a person may decide it. That is why
`Branch`, which tools and servers hold, has no such method.
"""

import os

from msgspec.structs import replace

from forkback.notices import Notice
from forkback.repo.confine import resolve
from forkback.repo.core import Core
from forkback.repo.enforcement import check_enforced
from forkback.repo.processes import wake_moved
from forkback.repo.report import Report
from forkback.trace.events import Allowed
from forkback.trace.permissions import Permissions, widened


def allow(core: Core, name: str, wanted: Permissions) -> Report:
    """Add permissions in a step of their own. A sandbox's are fixed, so it is started anew."""
    with core.writer(name) as writer:
        snapshot = core.snapshot(writer.head)
        held = snapshot.permissions
        permissions = widened(held, resolve(core, wanted, snapshot))
        notices = tuple(
            Notice("variable-unset", f"{each} is not set here. Export it where you run Forkback.")
            for each in wanted.env or ()
            if each not in os.environ
        )
        if permissions == widened(held, Permissions()):
            return Report(f"{name} already allows that. It has {_told(held)}.", (), notices)
        unenforced = check_enforced(core.driver, permissions)
        notices += unenforced + writer.end_sandbox()
        with core.transaction(None, writer) as tx:
            # The checkpoint stays, as its processes hold no access that the branch now lacks.
            old = writer.head.snapshot
            new = replace(core.store.snapshot(old), permissions=permissions, parent=old)
            event = Allowed(permissions=permissions, notices=unenforced)
            head = tx.append(event, (writer.head.id,), core.store.put_snapshot(new))
        notices += wake_moved(core, name, head)
    return Report(f"{name} now has {_told(permissions)}.", (), notices)


def _told(permissions: Permissions) -> str:
    return f"these permissions: {permissions.describe()}"
