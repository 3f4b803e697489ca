"""The portable driver, as a Repo sees it."""

from forkback.sandbox.daemon.client import DaemonDriver
from forkback.sandbox.protocol import Capabilities
from forkback.snapshot.store import Store
from forkback.trace.permissions import Permissions


class PortableDriver(DaemonDriver):
    name = "portable"
    capabilities = Capabilities(
        memory=False,
        records_processes=True,
        own_ports=False,
        own_paths=False,
        forwards_ports=True,
        shared=True,
        logs_connections=False,
    )
    packages = (*DaemonDriver.packages, "psutil")

    def __init__(self, store: Store, workspace: str) -> None:
        super().__init__(store, workspace)
        self.workspace = workspace

    def unenforced(self, permissions: Permissions) -> tuple[str, ...]:
        from forkback.sandbox.portable.policy import this_system, unenforced

        return unenforced(this_system(), permissions, self.workspace)
