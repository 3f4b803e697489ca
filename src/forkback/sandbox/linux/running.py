"""A container that a branch is using: running jobs in it, and capturing it as a snapshot."""

import os
import socket
from contextlib import suppress

from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.notices import Notice, Notices
from forkback.sandbox.checkout import patch_directory
from forkback.sandbox.daemon.jobs import LocalChild
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.tasks import Task
from forkback.sandbox.daemon.writers import Writers, relative_to, replaced_notices
from forkback.sandbox.indexes import configured_indexes
from forkback.sandbox.linux.checkpoints.cache import CheckpointCache
from forkback.sandbox.linux.files.layers import WORKSPACE
from forkback.sandbox.linux.kernel import IS_ROOT
from forkback.sandbox.linux.mounts import rename
from forkback.sandbox.linux.pool import Pool
from forkback.sandbox.linux.processes.accounts import account_in
from forkback.sandbox.linux.processes.background import BackgroundProcesses
from forkback.sandbox.linux.processes.file_server import FileServer
from forkback.sandbox.linux.processes.limits import Watchdog, has_limits
from forkback.sandbox.network_policy import NetworkPolicy
from forkback.sandbox.preload import with_libraries
from forkback.sandbox.protocol import SCRATCH, Job
from forkback.sandbox.upstream import Upstream
from forkback.snapshot import files, owners, refusals, snapshot
from forkback.snapshot.checkpoints import KEY_SIZE, NoCheckpointError
from forkback.snapshot.snapshot import ProcessRecord, Snapshot, User
from forkback.snapshot.tree import Entry, node_of

_CATCH_UP_WEIGHT = 64
_IMAGE_UMASK = 0o022
_IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OF_A_TERMINAL = ("TERM", "COLORTERM")


class Running:
    def __init__(
        self, pool: Pool, checkpoints: CheckpointCache, at: bytes, context: Context
    ) -> None:
        self._store = store = pool.store
        pool.host.show_programs(context.variables.get("PATH", ""))
        container = pool.take(store.snapshot(at))
        self.is_touched = False
        """Whether a job has run since the last capture."""
        self.container, self.proxy, self.table = container, container.network.proxy, container.table
        self.snapshot_id, self.snapshot = at, store.snapshot(at)
        """What the container held when it was last captured."""
        self.background = BackgroundProcesses(
            container, store, checkpoints, self.snapshot.processes
        )
        permissions = self.snapshot.permissions
        indexes = configured_indexes(context.variables)
        container.network.enforce(NetworkPolicy(permissions.hosts, indexes))
        self._watchdog = None
        if has_limits(permissions):
            self._watchdog = Watchdog(container, store.trees, self.snapshot)
        self.use(context)

    @property
    def scratch(self) -> str:
        return self.container.overlays.root + self.container.scratch

    def close(self) -> None:
        """Stop watching its limits. This must come before the container is given up."""
        if self._watchdog:
            self._watchdog.stop()

    def use(self, context: Context) -> None:
        self.context = context
        self.proxy.upstream = Upstream(context.proxies, context.variables)
        self.background.variables = context.variables
        self.background.registry.withhold(self.snapshot.permissions.env or (), context.variables)

    def spawn(self, job: Job) -> LocalChild:
        container = self.container
        umask = _IMAGE_UMASK if container.image else self.context.umask
        user, inherited = self._identity(job)
        if not job.serves_files and container.shell.was_killed_idle():
            container.end_all()
        container.refresh(self.context.pid)
        self.is_touched = True
        largest_file = self._watchdog.begin_job() if self._watchdog else None
        if job.serves_files:
            return FileServer(container, job.stdin, umask, largest_file, user)
        variables = {**inherited, **container.network.variables, **job.variables}
        if job.scratch:
            variables[SCRATCH] = container.scratch
        variables = with_libraries(variables, container.libraries)
        workspace = container.overlays.by_mount_point[WORKSPACE].path
        cwd = os.path.join(workspace, job.cwd) if job.cwd else workspace
        self.proxy.is_open = job.network
        self.background.registry.record_job(job.line, variables)
        return container.shell.start(job, cwd, variables, umask, largest_file, user)

    def review(self, status: int, output: bytes) -> Notices:
        self.is_touched = True  # A capture may have come while the job ran.
        if self._watchdog:
            self._watchdog.end_job(status, output)
        preloaded = self.container.has_preload
        hints = rename.explain_failure(output, preloaded=preloaded) if status else ()
        return hints + self._refusals()

    def read_workspace(self) -> Entry:
        table, overlays = self.table, self.container.overlays
        with overlays.editing() as editor:
            return overlays.read(editor, table.writers(table.tasks()))[0]

    def enforce(self, policy: NetworkPolicy) -> None:
        self.container.network.enforce(policy)

    def connect(self, port: int) -> socket.socket:
        self.background.hears_from_host = True
        return self.container.network.connect(port)

    def live_processes(self) -> tuple[ProcessRecord, ...]:
        return self.background.registry.live()

    def files_in_use(self) -> tuple[bytes, ...]:
        workspace = self.container.overlays.by_mount_point[WORKSPACE].path
        return relative_to(workspace, self.table.writers(self.table.tasks()).in_use())

    def write(self, old: Snapshot, new: Snapshot) -> list[Notice]:
        """Change the files under the running processes, as an editor would."""
        self.is_touched = True
        table = self.container.table
        workspace = self.container.overlays.by_mount_point[WORKSPACE].path
        held = table.writers(table.tasks()).paths()
        places = {workspace: (old.workspace, new.workspace), "/": (old.system, new.system)}
        for path, trees in places.items():
            with (
                refusals.collecting(self.container.overlays.refused),
                files.directory_below(self.container.root, os.fsencode(path)) as directory,
            ):
                patch_directory(self._store, directory, *map(node_of, trees))
        return replaced_notices(held, self._store.trees, workspace, old, new)

    def capture(self, template: Snapshot | None = None, *, stay_frozen: bool = False) -> Notices:
        """Bring `snapshot` up to date, and give the notices. A template supplies its origin."""
        background, template = self.background, template or self.snapshot
        tasks = self.table.tasks()
        if not tasks:
            if self.is_touched or self.snapshot.processes:
                self._record(template, tasks, None)
            return self.container.overlays.notices() + self._refusals()
        problem_before = background.problem
        if stay_frozen or not self._capture_files_alone(template, tasks):
            background.freeze()
            try:
                tasks = self.table.tasks()
                key = os.urandom(KEY_SIZE) if self.table.background(tasks) else None
                self._record(template, tasks, key)
                background.capture(
                    self.snapshot, tasks, self.context, None if stay_frozen else self._files_differ
                )
            except BaseException:
                background.thaw()
                raise
        notices = self.container.overlays.notices() + self._refusals()
        return notices + background.take_notices(problem_before)

    def _identity(self, job: Job) -> tuple[User | None, dict[str, str]]:
        """The user that a job must change to, if any, and the variables that it starts from."""
        image, callers = self.container.image, self.context.variables
        if not image and job.user is None:
            return None, callers
        default = image.user if image else ""
        account = account_in(self.container.root, default if job.user is None else job.user)
        own = (0, 0) if image else (os.geteuid(), os.getegid())
        user = None if (account.uid, account.gid) == own else account.user
        if not image:
            if user and not IS_ROOT:
                raise UsageError("Without root, only a branch from an image can change its user.")
            names = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
            return user, callers | names if user else callers
        can_change = IS_ROOT or owners.are_real() or self.container.shell.programs.become
        if job.user is None and not can_change:
            user = None  # The branch's first step has said that commands run as the image's root.
        wanted = [*(self.snapshot.permissions.env or ()), *(_OF_A_TERMINAL if job.terminal else ())]
        passed = {name: callers[name] for name in wanted if name in callers}
        return user, {"PATH": _IMAGE_PATH, "HOME": account.home, **image.variables, **passed}

    def _refusals(self) -> Notices:
        limits = self._watchdog.take_notices() if self._watchdog else ()
        return self.proxy.take_refusals() + limits + self.background.restarts.take_failures()

    def _capture_files_alone(self, template: Snapshot, tasks: dict[int, Task]) -> bool:
        """Try to capture without a freeze, and return whether that gave a state that did exist."""
        if not (self.snapshot.processes or self.table.background(tasks)):
            # Jobs have no memory to keep, so it is enough that the files read the same twice.
            with suppress(OSError):
                if not any(task.state in "RD" for task in tasks.values()):
                    writers = self._record(template, tasks, None)
                    return not (self.snapshot.processes or self._files_differ(writers))
            return False
        # If no process runs before or during it, the last checkpoint serves this snapshot too.
        if not self.background.are_as_captured(tasks):
            return False
        with suppress(FileNotFoundError, NotADirectoryError):
            self._record(template, tasks, self.snapshot.checkpoint, self.snapshot.processes)
        return self.background.are_as_captured(self.table.tasks())

    def _record(
        self,
        template: Snapshot,
        tasks: dict[int, Task],
        checkpoint: bytes | None,
        processes: tuple[ProcessRecord, ...] = (),
    ) -> Writers:
        """`processes` are the records of those that have not run, and so need no new look."""
        overlays, writers = self.container.overlays, self.table.writers(tasks)
        with overlays.editing() as editor:
            workspace, system = overlays.read(editor, writers)
            processes = processes or self.background.registry.take(tasks, editor.batch)
            old, new_id = self.snapshot, self.snapshot_id
            state = {"workspace": workspace, "system": system, "processes": processes}
            new = replace(old, **state, origin=template.origin, checkpoint=checkpoint)
            if new != old:
                new = replace(new, parent=self.snapshot_id)
                new_id = editor.batch.put(snapshot.encode(new), inline=True)
        self.snapshot_id, self.snapshot, self.is_touched = new_id, new, False
        if self._watchdog:
            self._watchdog.record_capture(new)
        if tasks:
            overlays.catch_up(_CATCH_UP_WEIGHT)
        return writers

    def _files_differ(self, writers: Writers | None = None) -> bool:
        table, overlays = self.table, self.container.overlays
        with self._store.pinned(queue=False), overlays.editing() as editor:
            now = overlays.read(editor, writers or table.writers(table.tasks()))
        return now != (self.snapshot.workspace, self.snapshot.system)


def restored(
    pool: Pool, checkpoints: CheckpointCache, at: bytes, context: Context, strict: bool
) -> Running:
    """A container with a snapshot's files and its processes, which stay frozen until a `thaw`."""
    with checkpoints.schedule.restoring():
        running = Running(pool, checkpoints, at, context)
        try:
            pool.criu = running.background.restore(running.snapshot, context, strict)
        except BaseException as error:
            running.close()
            pool.discard(running.container)
            if isinstance(error, OSError):
                raise NoCheckpointError(str(error)) from error
            raise
    return running
