"""A sandbox that is up: running jobs in it, and capturing it as a snapshot."""

import os
import re
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.sandbox.daemon import start
from forkback.sandbox.daemon.jobs import LocalChild
from forkback.sandbox.daemon.registry import ProcessRegistry
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.restart import Restarts, command_for
from forkback.sandbox.daemon.sighting import Sighting
from forkback.sandbox.daemon.tasks import wait_until
from forkback.sandbox.daemon.writers import Writers, relative_to, replaced_notices
from forkback.sandbox.indexes import configured_indexes
from forkback.sandbox.network_policy import NetworkPolicy
from forkback.sandbox.output import Output
from forkback.sandbox.portable import policy, seatbelt
from forkback.sandbox.portable.pool import WorkDirPool
from forkback.sandbox.portable.processes import MARK
from forkback.sandbox.portable.shell import Shell
from forkback.sandbox.portable.spawner import Spawner
from forkback.sandbox.portable.subreaper import Command, Confinement
from forkback.sandbox.portable.work_dir import WorkDir
from forkback.sandbox.preload import with_libraries
from forkback.sandbox.protocol import SCRATCH, Job
from forkback.sandbox.proxy import Proxy, proxy_variables
from forkback.sandbox.upstream import Upstream
from forkback.snapshot import files
from forkback.snapshot.checkpoints import Checkpoints
from forkback.snapshot.snapshot import ProcessRecord, Snapshot
from forkback.snapshot.tree import Entry
from forkback.trace.permissions import Access

NO_MEMORY = "the portable driver does not capture memory"

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LOST_CHECKPOINT = b"portable"
_REFUSED = re.compile(rb"Permission denied|Operation not permitted|EACCES|EPERM")
_WHERE_TO_WRITE = Notice(
    "write-refused",
    "Under the portable driver, commands can write only to the workspace and $TMPDIR, and a "
    "program finds the workspace by a relative path or one on its command line. If a file of the "
    "host was made since this sandbox began, `forkback stop BRANCH` lets commands read it.",
)


class Running:
    def __init__(self, pool: WorkDirPool, work_dir: WorkDir, at: bytes, context: Context) -> None:
        self._store = pool.store
        self._workspace = pool.workspace
        self.work_dir = work_dir
        self.snapshot_id, self.snapshot = at, self._store.snapshot(at)
        """What the directory held when it was last captured."""
        self._libraries: list[str] = []
        if pool.start_library:
            Path(work_dir.root, start.LIBRARY).write_bytes(pool.start_library)
            self._libraries.append(f"{work_dir.paths.shortcut}/{start.LIBRARY}")
        self.proxy = Proxy(self._connect_inside)
        self.proxy.policy = NetworkPolicy(
            self.snapshot.permissions.hosts, configured_indexes(context.variables)
        )
        with ExitStack() as undo:
            self._listener = undo.enter_context(socket.create_server(("127.0.0.1", 0)))
            self._port: int = self._listener.getsockname()[1]
            self.spawner = Spawner(self._confinement(), self._store.path)
            undo.pop_all()
        self.table = self.spawner.table
        self._registry = ProcessRegistry(self.table, self._sight, self._store.objects)
        self._restarts = Restarts(self._launch, self._registry)
        self.shell = Shell(self.spawner, work_dir.paths)
        self.use(context)
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def scratch(self) -> str:
        return self.work_dir.paths.scratch

    def close(self) -> None:
        self.work_dir.is_touched |= bool(self.snapshot.processes or self.table.tasks())
        self.spawner.close()
        files.remove(self.scratch)
        self.shell.forget_ended()
        with suppress(OSError):  # This wakes `_accept` on Linux, and closing does on macOS.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def use(self, context: Context) -> None:
        self.context = context
        self.proxy.upstream = Upstream(context.proxies, context.variables)
        self._registry.withhold(self.snapshot.permissions.env or (), context.variables)

    def spawn(self, job: Job) -> LocalChild:
        inward = self.work_dir.paths.inward
        given = {name: inward.text(value) for name, value in self.context.variables.items()}
        own = {name: inward.text(value) for name, value in job.variables.items()}
        if job.scratch:
            os.makedirs(self.scratch, exist_ok=True)
            own[SCRATCH] = f"{self.work_dir.paths.shortcut}/cache/scratch"
        cwd = inward(os.fsencode(os.path.join(self._workspace, job.cwd or "")))
        if not job.serves_files:
            self._registry.record_job(job.line, self.context.variables | job.variables)
            self.proxy.is_open = job.network
        self.work_dir.keep_shortcut()
        self.work_dir.is_touched = True
        variables = with_libraries(given | self._variables() | own, self._libraries)
        return self.shell.start(job, cwd, variables, self.context.umask)

    def review(self, status: int, output: bytes) -> Notices:
        self.work_dir.is_touched = True  # A capture may have come while the job ran.
        hints = (_WHERE_TO_WRITE,) if status and _REFUSED.search(output) else ()
        return hints + self.proxy.take_refusals()

    def files_in_use(self) -> tuple[bytes, ...]:
        paths = Writers(self.table.tasks()).in_use()
        return relative_to(self._workspace, map(self.work_dir.paths.outward, paths))

    def write(self, old: Snapshot, new: Snapshot) -> list[Notice]:
        """Change the files under the running processes, as an editor would."""
        outward = self.work_dir.paths.outward
        held = [(pid, outward(path)) for pid, path in Writers(self.table.tasks()).paths()]
        self.work_dir.is_touched = True
        self.work_dir.show(new)
        return replaced_notices(held, self._store.trees, self._workspace, old, new)

    def capture(self, template: Snapshot | None = None) -> Notices:
        """Bring `snapshot` up to date, and give the notices. A template supplies all but files."""
        # A job that ends with `&` can return before its last fork has become its program.
        if not wait_until(lambda: not any(self._unlaunched()), 0.05):
            self.table.wait_for_starved_forks()
        tasks, old = self.table.tasks(), self.snapshot
        if tasks or old.processes or self.work_dir.is_touched:
            with self._store.objects.batch() as batch:
                processes = self._registry.take(tasks, batch)
            checkpoint = _LOST_CHECKPOINT if processes else None
            if checkpoint and not (checkpoints := Checkpoints(self._store)).why_lost(checkpoint):
                checkpoints.mark_lost(checkpoint, NO_MEMORY)
            new = self.work_dir.read(template or old, Writers(tasks))
            new = replace(new, processes=processes, checkpoint=checkpoint, parent=old.parent)
            if new != old:
                self.snapshot = replace(new, parent=self.snapshot_id)
                self.snapshot_id = self._store.put_snapshot(self.snapshot)
        if not tasks:
            self.shell.forget_ended()
        return self.work_dir.notices() + self.proxy.take_refusals() + self._restarts.take_failures()

    def read_workspace(self) -> Entry:
        now = self.work_dir.read(self.snapshot, Writers(self.table.tasks()))
        self.work_dir.is_touched = True  # It still differs from what was last captured.
        return now.workspace

    def enforce(self, policy: NetworkPolicy) -> None:
        self.proxy.policy = policy

    def connect(self, port: int) -> socket.socket:
        # The port is the host's, so ask whose it is.
        for address in (address for address, own in self.table.listeners() if own == port):
            with suppress(OSError):
                return socket.create_connection((_ANY_ADDRESS.get(address, address), port))
        raise ForkbackError(
            f"Nothing listens on port {port} in that branch. Start its server first."
        )

    def live_processes(self) -> tuple[ProcessRecord, ...]:
        return self._registry.live()

    def restart(self) -> Notice:
        """Start the snapshot's processes anew, and give the notice that says so."""
        return self._restarts.start(self.snapshot.processes, NO_MEMORY)

    def _sight(self, pid: int) -> Sighting:
        """With the paths that hold in every branch, and no variable of this sandbox's own."""
        seen, outward = self.table.sight(pid), self.work_dir.paths.outward
        return seen._replace(
            executable=outward(seen.executable),
            argv=tuple(map(outward, seen.argv)),
            environment=seen.environment and self._environment_outward(seen.environment),
            cwd=outward(seen.cwd),
            log=outward(seen.log),
            root=outward(seen.root),
        )

    def _launch(self, process: ProcessRecord) -> tuple[int, Output]:
        inward, own = self.work_dir.paths.inward, self._variables()
        libraries = () if process.user else self._libraries  # Another user cannot read them.
        argv = command_for(
            self._store.objects, process, libraries, self.context.variables, own, inward
        )
        command = Command(argv, inward(process.cwd), own, self.context.umask)
        pid = self.shell.launch(command, terminal=process.holds_terminal)
        return pid, self.shell.background[-1].output

    def _environment_outward(self, environment: bytes) -> bytes:
        own = self._variables()
        found = (os.fsdecode(pair).partition("=") for pair in environment.split(b"\0") if pair)
        variables = {name: value for name, _, value in found}
        pairs = (
            f"{name}={value}\0"
            for name, value in with_libraries(variables, ()).items()
            if name != MARK and own.get(name) != value
        )
        return self.work_dir.paths.outward(os.fsencode("".join(pairs)))

    def _unlaunched(self) -> list[int]:
        tasks = self.table.tasks().values()
        return [each.pid for each in tasks if each.is_copy and each.state != "sleeping"]

    def _variables(self) -> dict[str, str]:
        return proxy_variables(self._port) | self.work_dir.paths.variables | self.shell.new_mark()

    def _confinement(self) -> Confinement:
        system, permissions = policy.this_system(), self.snapshot.permissions
        found = policy.path_rules(
            system, permissions, self._workspace, self._store.stores, self.work_dir.paths
        )
        if self._libraries:
            found[f"{self.work_dir.root}/{start.LIBRARY}"] = Access.read_only
        rules = {path: int(access) for path, access in found.items()}
        ports = {self._port, *(port for _, port in self.proxy.policy.loopback_ports())}
        stated = None if permissions.network is None else ports
        profile = seatbelt.profile(rules, stated) if system.has_seatbelt else ""
        return Confinement(profile, rules, system.landlock, offline=not permissions.hosts)

    def _connect_inside(self, _host: str, port: int) -> socket.socket | None:
        with suppress(ForkbackError):
            return self.connect(port)
        return None

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self.proxy.serve, args=(client,), daemon=True).start()
