"""The store's record of the snapshots that it has made at a vendor, so that `gc` can free them."""

from collections.abc import Collection
from contextlib import suppress

from forkback.errors import ForkbackError
from forkback.sandbox.remote.fleet import Fleet
from forkback.sandbox.remote.vendor import Machine
from forkback.snapshot.store import Store
from forkback.store.tables import Keys, Table


class Disks:
    """A disk's *twin* differs from it only by a newer workspace, which saves an upload."""

    def __init__(self, fleet: Fleet, store: Store) -> None:
        self._fleet = fleet
        self._made: Keys[str] = Keys(store.database, "vendor_disks", fleet.name)
        self._twins: Table[str, str] = Table(store.database, "vendor_twins", str, fleet.name)

    def __len__(self) -> int:
        return len(set(self._made))

    def save(self, machine: Machine) -> str:
        def snapshot() -> str:
            disk = machine.snapshot()
            self._made.add(disk)  # In here, so that Ctrl-C cannot skip it.
            return disk

        return self._fleet.call(snapshot)

    def twin(self, origin: str) -> str:
        """`origin` is a disk, or the name of an image."""
        return self._twins.get(origin) or ""

    def set_twin(self, origin: str, disk: str) -> None:
        self._twins.update({origin: disk})

    def retain(self, origins: Collection[str]) -> None:
        """Delete all but these and their twins. What the vendor refuses waits for the next call."""
        self._twins.retain(origins)
        kept = {*origins, *map(self.twin, origins)}
        for disk in set(self._made) - kept:
            with suppress(ForkbackError):
                self._delete(disk)

    def _delete(self, disk: str) -> None:
        self._fleet.ask(lambda vendor: vendor.delete_snapshot(disk))
        self._made.remove([disk])
