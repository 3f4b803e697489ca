"""One machine, from its start at a snapshot to its end."""

import os
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from forkback import settings
from forkback.errors import ForkbackError
from forkback.notices import Notice
from forkback.sandbox.daemon.writers import replaced_notices
from forkback.sandbox.protocol import SCRATCH, Captured, Job
from forkback.sandbox.remote.disks import Disks
from forkback.sandbox.remote.fleet import Fleet
from forkback.sandbox.remote.guest import wire
from forkback.sandbox.remote.link import Link
from forkback.sandbox.remote.mirror import Mirror, Scan
from forkback.sandbox.remote.process import RemoteProcess
from forkback.sandbox.remote.vendor import LIFETIME, Machine, Order
from forkback.snapshot import refusals
from forkback.snapshot.files import MAX_DEPTH
from forkback.snapshot.snapshot import Snapshot, refuse_base_image
from forkback.snapshot.store import Store

_TWIN_AFTER = 4 << 20
"""Once this many bytes have travelled, a snapshot is cheaper than sending them to each fork."""


class Site(Struct, frozen=True):
    """What the sandboxes of one store share."""

    fleet: Fleet
    disks: Disks
    store: Store
    workspace: str
    image: str

    def disk_of(self, snapshot: Snapshot) -> str:
        """The vendor's id of a snapshot's disk, if it has one here."""
        vendor, _, disk = snapshot.disk.partition(":")
        return disk if vendor == self.fleet.name else ""


class Rental:
    def __init__(self, site: Site, at: bytes, *, offline: bool) -> None:
        self._site = site
        self.at = at
        self.offline = offline
        state = refuse_base_image(site.store.snapshot(at))
        self.state = replace(state, processes=(), checkpoint=None)
        self.notices: list[Notice] = []
        if (state.disk and not site.disk_of(state)) or state.system or state.processes:
            self.notices.append(
                Notice(
                    "other-driver",
                    "Of what another driver recorded, only the workspace is here: no other files, "
                    "and no processes.",
                )
            )
        self.machine = self._rent()
        try:
            self.link = Link(site.fleet, self.machine)
            self.link.install()
            self._mirror = Mirror(self.link, site.store, site.workspace, state.permissions)
            self._outside = self._mirror.begin(state.workspace).outside
        except BaseException:
            self.end()
            raise
        self._held: list[tuple[int, bytes]] = []
        self._open_jobs: set[str] = set()
        self.pids: set[int] = set()
        """The background processes at the last capture."""

    def end(self) -> None:
        self._site.fleet.end(self.machine.id)

    def is_alive(self) -> bool:
        return self._site.fleet.call(self.machine.is_alive)

    def spawn(self, job: Job) -> RemoteProcess:
        named = self.state.permissions.env or ()
        env = {name: os.environ[name] for name in named if name in os.environ} | job.variables
        if job.scratch:
            env[SCRATCH] = "/dev/shm"
        # The file tools must still work after a command has removed the workspace.
        cwd = "/" if job.serves_files else os.path.join(self._site.workspace, job.cwd or "")
        return RemoteProcess(self.link, replace(job, cwd=cwd, env=env), self._open_jobs)

    def push(self, target: bytes) -> None:
        store, workspace = self._site.store, self._site.workspace
        state = store.snapshot(target)
        self._mirror.push(state.workspace)
        self.notices += replaced_notices(self._held, store.trees, workspace, self.state, state)
        self.at, self.state = target, state

    def capture(self) -> Captured:
        store = self._site.store
        tree, scan = self._mirror.pull(self.state.workspace)
        self.state = replace(self.state, workspace=tree)
        self._held = [(pid, wire.as_bytes(path)) for pid, path in scan.held]
        self._save_disk(scan)
        if self.state != store.snapshot(self.at):
            self.state = replace(self.state, parent=self.at)
            self.at = store.put_snapshot(self.state)
        self.notices += refusals.take_notices(self._mirror.refused)
        if scan.too_deep:
            text = f"Folders more than {MAX_DEPTH} deep were left out."
            self.notices.append(Notice("files-not-captured", text))
        known, self.pids = self.pids, {each.pid for each in scan.processes}
        if self.pids - known:
            self.notices.append(
                Notice(
                    "processes-not-saved",
                    f"Background processes are not saved under {self._site.fleet.name}. A fork has "
                    "none, and they end with this sandbox.",
                )
            )
        notices, self.notices = self.notices, []
        return Captured(self.at, tuple(notices))

    def _rent(self) -> Machine:
        site = self._site
        idle = min(max(int(settings.PARK_AFTER.read() or LIFETIME), 60), LIFETIME)
        order = Order(site.disk_of(self.state), site.image, self.offline, idle)
        if twin := site.disks.twin(order.disk or site.image):
            with suppress(ForkbackError):  # It is only a cache, and may have been deleted.
                return site.fleet.rent(order._replace(disk=twin))
        return site.fleet.rent(order)

    def _save_disk(self, scan: Scan) -> None:
        """A failure here must not cost the step its workspace."""
        site, has_changed = self._site, scan.outside != self._outside
        if not has_changed and self._mirror.moved < _TWIN_AFTER:
            return
        try:
            self.link.tell("files.unstage", open_jobs=list(self._open_jobs))
            disk = site.disks.save(self.machine)
        except ForkbackError as error:
            if has_changed:
                self.notices.append(
                    Notice(
                        "capture-postponed",
                        "What changed outside the workspace is not in this step. The next one "
                        f"tries again. {error}",
                    )
                )
            return
        if has_changed:
            self.state = replace(self.state, disk=f"{site.fleet.name}:{disk}")
        else:
            site.disks.set_twin(site.disk_of(self.state) or site.image, disk)
        self._outside, self._mirror.moved = scan.outside, 0
