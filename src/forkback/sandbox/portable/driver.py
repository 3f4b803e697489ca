"""The portable driver, as a Repo sees it."""

from forkback.sandbox.keeper.client import KeeperDriver
from forkback.snapshot.store import Store
from forkback.trace.permissions import Permissions


class PortableDriver(KeeperDriver):
    name = "portable"
    packages = (*KeeperDriver.packages, "psutil")

    def __init__(self, store: Store, workspace: str) -> None:
        super().__init__(store, workspace)
        self.workspace = workspace

    def unenforced(self, permissions: Permissions) -> tuple[str, ...]:
        from forkback.sandbox.portable.policy import this_system, unenforced

        return unenforced(this_system(), permissions, self.workspace)
