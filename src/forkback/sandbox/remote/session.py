"""One machine, from its start at a snapshot to its end."""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from forkback import settings
from forkback.errors import ForkbackError
from forkback.sandbox.daemon.writers import replaced_notices
from forkback.sandbox.output import Output
from forkback.sandbox.protocol import TIMEOUT_STATUS, Captured, Completed, Job, OnOutput
from forkback.sandbox.remote.disks import Disks
from forkback.sandbox.remote.fleet import Fleet
from forkback.sandbox.remote.guest import wire
from forkback.sandbox.remote.link import Link
from forkback.sandbox.remote.mirror import Mirror, Scan
from forkback.sandbox.remote.vendor import LIFETIME, Machine, Order
from forkback.snapshot import refusals
from forkback.snapshot.files import MAX_DEPTH
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store

KILLED_STATUS = 137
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


class _End(Struct):
    status: int
    timed_out: bool
    cut: int


class Session:
    def __init__(self, site: Site, at: bytes, *, offline: bool) -> None:
        self._site = site
        self.at = at
        self.offline = offline
        state = site.store.snapshot(at)
        self.state = replace(state, processes=(), checkpoint=None)
        self.notices = []
        if (state.disk and not site.disk_of(state)) or state.system or state.processes:
            self.notices.append(
                "Of what another driver recorded, only the workspace is here: no other files, "
                "and no processes."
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
        self.pids: set[int] = set()
        """The background processes at the last capture."""

    def end(self) -> None:
        self._site.fleet.end(self.machine.id)

    def is_alive(self) -> bool:
        return self._site.fleet.call(self.machine.is_alive)

    def run(self, job_id: str, job: Job, on_output: OnOutput | None) -> Completed:
        named = self.state.permissions.env or ()
        streamed, position, pending = on_output is not None, 0, b""
        output = Output(job.output_limit // 2, job.output_limit // 2)
        whole = bytearray()
        goes_on, data = self.link.ask(
            bool,
            "jobs.start",
            job.stdin or b"",
            job=job_id,
            streamed=streamed,
            line=wire.as_text(job.line.encode()),
            cwd=wire.as_text(os.fsencode(job.cwd or self._site.workspace)),
            env={name: os.environ[name] for name in named if name in os.environ} | job.env,
            limit=job.output_limit,
            timeout=job.timeout,
            terminal=job.terminal,
        )
        while goes_on:
            position += len(data)
            frames, pending = _frames(pending + data)
            for kind, piece in frames:
                if kind == wire.END:
                    return self._completed(job, piece, bytes(whole or output), output.cut)
                if not on_output:
                    whole += piece  # The guest has cut it already.
                elif piece:
                    output.add(piece)
                    on_output("stderr" if kind == wire.STDERR else "stdout", piece)
            goes_on, data = self.link.ask(
                bool, "jobs.follow", job=job_id, streamed=streamed, position=position
            )
        lost = "The process that watched the command was killed, so its result is unknown."
        return Completed(KILLED_STATUS, bytes(output), notices=(lost,))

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
            self.notices.append(f"Folders more than {MAX_DEPTH} deep were left out.")
        known, self.pids = self.pids, {each.pid for each in scan.processes}
        if self.pids - known:
            self.notices.append(
                f"Background processes are not saved under {self._site.fleet.name}. A fork has "
                "none, and they end with this sandbox."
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
            self.link.tell("files.unstage")
            disk = site.disks.save(self.machine)
        except ForkbackError as error:
            if has_changed:
                self.notices.append(
                    "What changed outside the workspace is not in this step. The next one tries "
                    f"again. {error}"
                )
            return
        if has_changed:
            self.state = replace(self.state, disk=f"{site.fleet.name}:{disk}")
        else:
            site.disks.set_twin(site.disk_of(self.state) or site.image, disk)
        self._outside, self._mirror.moved = scan.outside, 0

    def _completed(self, job: Job, report: bytes, output: bytes, cut: int) -> Completed:
        try:
            end = msgspec.json.decode(report, type=_End)
        except msgspec.DecodeError as error:
            raise self.link.garbled(error) from None
        if not end.timed_out:
            return Completed(end.status, output, cut=cut + end.cut)
        notice = f"The command timed out after {job.timeout:g} s, and was ended."
        return Completed(TIMEOUT_STATUS, output, True, cut + end.cut, (notice,))


def _frames(data: bytes) -> tuple[list[tuple[int, bytes]], bytes]:
    """The whole frames, and what is left."""
    frames, start = [], 0
    while (body := start + wire.FRAME.size) <= len(data):
        kind, size = wire.FRAME.unpack_from(data, start)
        if body + size > len(data):
            break
        frames.append((kind, data[body : body + size]))
        start = body + size
    return frames, data[start:]
