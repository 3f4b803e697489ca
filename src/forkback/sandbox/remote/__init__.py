"""Sandboxes in a vendor's machines: one implementation, and a thin adapter for each vendor."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The reaper starts from this package, and needs neither.
    from forkback.sandbox.protocol import Driver
    from forkback.snapshot.store import Store


def open_driver(name: str, store: "Store", workspace: str) -> "Driver":
    """It loads no SDK and needs no key until a command has to run."""
    from forkback.sandbox.remote.driver import RemoteDriver

    return RemoteDriver(name, store, workspace)
