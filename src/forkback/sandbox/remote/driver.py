"""All the remote sandboxes of one store."""

import os
from collections.abc import Collection

from forkback.errors import ForkbackError
from forkback.sandbox.protocol import Check
from forkback.sandbox.remote.disks import Disks
from forkback.sandbox.remote.fleet import Fleet
from forkback.sandbox.remote.rental import Site
from forkback.sandbox.remote.sandbox import CAPABILITIES, RemoteSandbox
from forkback.snapshot.snapshot import ProcessRecord
from forkback.snapshot.store import Store
from forkback.trace.history import History
from forkback.trace.permissions import LIMITS, Access, Permissions

_CAPTURED = (
    "The workspace, in the store. Other files, in {} snapshots at {}. Background processes are "
    "not saved, and end when Forkback does."
)
_ENFORCED = (
    "No access to this host, hidden paths, variables, and no network. Not read-only paths in the "
    "workspace, lists of hosts or limits. Connections are not logged."
)


class RemoteDriver:
    """It loads no SDK and needs no key until a command has to run."""

    capabilities = CAPABILITIES

    def __init__(self, name: str, store: Store, workspace: str) -> None:
        self.name = name
        fleet, image = Fleet(name), os.environ.get("FORKBACK_REMOTE_IMAGE", "").strip()
        self._site = Site(fleet, Disks(fleet, store), store, workspace, image)
        self._sandboxes: dict[str, RemoteSandbox] = {}

    def unenforced(self, permissions: Permissions) -> tuple[str, ...]:
        workspace, gaps = self._site.workspace, []
        if permissions.access(workspace) != Access.read_write:
            gaps.append("the rule over the whole workspace, as the sandbox has a writable copy")
        for path in permissions.read_only:
            if path.startswith(f"{workspace}/"):
                gaps.append(f"read-only {path}, as commands run as root")
        if permissions.hosts not in ((), ("public",)):
            gaps.append("the list of hosts, as the network is either open or closed")
        limits = filter(permissions.limit, LIMITS)
        return (*gaps, *(f"{name}, as {self.name} sizes the machine" for name in limits))

    def sandbox(self, name: str) -> RemoteSandbox:
        return self._sandboxes.setdefault(name, RemoteSandbox(self._site))

    def warm_up(self) -> None:
        """A machine costs money, so none is rented ahead."""

    def running(self) -> dict[str, tuple[ProcessRecord, ...]]:
        found = {
            name: sandbox.processes(rental.at)
            for name, sandbox in list(self._sandboxes.items())
            if (rental := sandbox.rental)
        }
        return {name: processes for name, processes in found.items() if processes}

    def snapshots_in_use(self) -> set[bytes]:
        return {rental.at for each in list(self._sandboxes.values()) if (rental := each.rental)}

    def trim(self, keep: Collection[bytes]) -> None:
        """A disk is no cache, so that of every commit stays."""
        site = self._site
        recorded = History(site.store.database).snapshots()
        snapshots = map(site.store.snapshot, {*keep, *recorded, *self.snapshots_in_use()})
        site.disks.retain({site.disk_of(each) or site.image for each in snapshots})

    def diagnose(self) -> list[Check]:
        try:
            self._site.fleet.ask(lambda vendor: vendor.check())
            account = Check("account", "ok", f"{self.name} accepts the key.")
        except ForkbackError as error:
            account = Check("account", "failed", str(error).splitlines()[0])
        return [
            account,
            Check("captured", "warning", _CAPTURED.format(len(self._site.disks), self.name)),
            Check("enforced", "warning", _ENFORCED),
        ]

    def shut_down(self) -> None:
        for sandbox in list(self._sandboxes.values()):
            sandbox.drop()

    def close(self) -> None:
        """A machine costs money, so unlike a local sandbox it does not carry on."""
        try:
            self.shut_down()
        finally:
            self._site.fleet.close()
