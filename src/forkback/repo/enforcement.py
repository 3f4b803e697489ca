"""Refusing permissions that the driver would not enforce."""

from forkback.errors import UsageError
from forkback.notices import Notice, Notices
from forkback.sandbox.protocol import Driver
from forkback.trace.permissions import Permissions


def check_enforced(driver: Driver | None, permissions: Permissions) -> Notices:
    """Refuse what the driver cannot enforce, or only return a notice if the user allows that."""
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
        return (Notice("permission-unenforced", problem),)
    raise UsageError(f"{problem} {remedy}, or go on with --allow-unenforced.")
