"""The Linux driver, as a Repo sees it."""

from forkback.sandbox.daemon.client import DaemonDriver
from forkback.trace.permissions import Permissions


class LinuxDriver(DaemonDriver):
    name = "linux"

    def unenforced(self, permissions: Permissions) -> tuple[str, ...]:
        return ("hiding /, as commands need the system's programs",) * ("/" in permissions.hidden)
