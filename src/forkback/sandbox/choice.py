"""Which driver runs a store's sandboxes."""

import os

from forkback.errors import UsageError
from forkback.sandbox.protocol import Driver
from forkback.snapshot.store import Store


def choose_driver(store: Store, workspace: str, name: str | None) -> Driver:
    from forkback.sandbox.linux.driver import LinuxDriver

    name = name or os.environ.get("FORKBACK_DRIVER") or "linux"
    if name != "linux":
        raise UsageError(f"There is no driver {name!r}. Use linux.")
    return LinuxDriver(store, workspace)
