"""One branch's sandbox in the daemon. It borrows a work directory from the pool."""

from forkback.notices import Notice, Notices
from forkback.sandbox.daemon.managed import ManagedSandbox, not_restored
from forkback.sandbox.daemon.request import Context
from forkback.sandbox.daemon.tasks import Task
from forkback.sandbox.portable import policy
from forkback.sandbox.portable.console import Console
from forkback.sandbox.portable.pool import WorkDirPool
from forkback.sandbox.portable.running import NO_MEMORY, Running
from forkback.sandbox.protocol import Captured

_UNCONFINED = Notice(
    "not-confined",
    f"Commands are not confined, as {policy.NO_CONFINEMENT}. What they write outside the "
    "workspace changes the host, and cannot be reverted.",
)
_LEFT_OUT = Notice(
    "other-driver",
    "The portable driver does not show what another driver captured outside the workspace.",
)


class PortableSandbox(ManagedSandbox[Running]):
    empty_seconds = 30.0

    def __init__(self, name: str, pool: WorkDirPool) -> None:
        super().__init__(name, pool.store)
        self._pool = pool

    def update(self, at: bytes, context: Context, target: bytes) -> Captured:
        with self._using(at):
            running, new = self._start(at, context), self._store.snapshot(target)
            self._notices += running.write(self._store.snapshot(at), new)
            self._notices += running.capture(new)
            return self._deliver(running)

    def wake(self, at: bytes, context: Context, strict: bool) -> Notices:
        with self._using(at):
            self._start(at, context, strict)
            return tuple(self._notices)

    def park(self) -> Notices:
        had_processes = bool(self.live_processes())
        self.drop()
        text = f"The next command will restart the background processes, as {NO_MEMORY}."
        notice = Notice("memory-not-kept", text)
        return (notice,) if had_processes else ()

    def _end(self) -> None:
        running, self.running = self.running, None
        if running:
            running.close()
            self._pool.give_back(running.work_dir)

    def _console(self, running: Running, pid: int) -> Console:
        return Console(running, pid)

    def _tasks(self, running: Running) -> dict[int, Task]:
        tasks = running.table.tasks()
        running.spawner.tell_sessions()
        return tasks

    def _start(self, at: bytes, context: Context, strict: bool = False) -> Running:
        if self.running and not self.running.spawner.is_alive:
            self._leave(self.running)
        if self.running:
            self.running.use(context)
            return self.running
        left_over = self._left_over(at)
        snapshot = self._store.snapshot(left_over.snapshot)
        if snapshot.processes and (strict or context.strict):
            raise not_restored(NO_MEMORY)
        work_dir = self._pool.take(self._name, snapshot)
        try:
            running = Running(self._pool, work_dir, left_over.snapshot, context)
        except BaseException:
            self._pool.give_back(work_dir)
            raise
        self.running, self._known = running, {at}
        running.proxy.record(left_over.connections)
        self._notices += left_over.notices
        if snapshot.processes:
            self._notices.append(running.restart())
        if work_dir.leaves_out(snapshot):
            self._notices.append(_LEFT_OUT)
        if not policy.this_system().confines:
            self._notices.append(_UNCONFINED)
        return running

    def _leave(self, running: Running) -> None:
        with self._store.pinned(queue=False):
            self._notices += running.capture()
            self._put_by(running)
        self.end()
