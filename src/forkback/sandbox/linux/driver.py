"""The Linux driver, as a Repo sees it."""

from forkback.sandbox.daemon.client import DaemonDriver
from forkback.sandbox.protocol import Capabilities
from forkback.trace.permissions import Permissions


class LinuxDriver(DaemonDriver):
    name = "linux"
    capabilities = Capabilities(
        memory=True,
        records_processes=True,
        own_ports=True,
        own_paths=True,
        forwards_ports=True,
        shared=True,
        logs_connections=True,
        images=True,
    )

    def unenforced(self, permissions: Permissions) -> tuple[str, ...]:
        if "/" in permissions.hidden:
            return ("hiding /, as commands need the system's programs",)
        return ()
