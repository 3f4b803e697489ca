"""The operations that the trials of `kill -9` and of power loss cut short.

Each is made ready on an open Repo. Its `act` runs in another process, and calls `tell` with each
commit that it is given. Its `check` must pass wherever that was cut, and finishes the job.
"""

import multiprocessing
import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path

from forkback import ForkbackError, Repo, create_deep_agent
from forkback.repo.repo import core_of
from forkback.testing import ScriptedModel
from tests.support.agents import DONE, use
from tests.support.files import sh, state
from tests.trials.world import CHECKSUM, change, check_step, checksum_at, on_host, promised, step

_EXPLAINED = 3
_spans = defaultdict(lambda: 0.1)
"""Where each kind's moments are drawn from. A span grows until one falls past the end."""


class Exec:
    def __init__(self, repo, number):
        self.number = number

    def act(self, repo, tell):
        for more in range(3):
            tell(repo.branch().exec(change(self.number + more)).commit)

    def check(self, repo, finished):
        for commit in filter(promised, repo.log()[:2]):
            check_step(repo, commit)
        step(repo.branch(), self.number + 3)


class Run:
    def __init__(self, repo, number):
        self.name = repo.fork("main", f"agent{number}").name
        calls = [f"echo {n} >> a/ran; {change(number + n)}" for n in range(3)]
        script = [*(use("execute", command=line) for line in calls), DONE]
        self.agent = create_deep_agent(ScriptedModel(script))
        self.agent.run("Change the files", branch=repo.branch(self.name), max_steps=1)

    def act(self, repo, tell):
        for chunk in self.agent.stream(branch=repo.branch(self.name), stream_mode="updates"):
            for update in chunk["data"].values():
                tell(update["commit"])

    def check(self, repo, finished):
        branch = repo.branch(self.name)
        assert self.agent.run(branch=branch).output == "done"
        for commit in filter(promised, branch.log()[:6]):
            check_step(repo, commit)
        ran = sh(branch, "cat a/ran").split()
        assert len(ran) == len(set(ran)), "A command ran twice."
        repo.discard(branch)


class AllOrNothing:
    """An operation after which `look` must give `before` or `after`, and nothing in between."""

    def look(self, repo):
        return sh(repo.branch(), CHECKSUM)

    def check(self, repo, finished):
        if not finished and self.look(repo) == self.before:
            self.act(repo, tell=lambda commit: None)
        assert self.look(repo) == self.after


class Fork(AllOrNothing):
    def __init__(self, repo, number):
        self.name, self.before, self.after = f"fork{number}", None, step(repo.branch(), number)

    def act(self, repo, tell):
        tell(repo.fork("main", self.name).exec("true").commit)

    def look(self, repo):
        return (
            sh(repo.branch(self.name), CHECKSUM) if core_of(repo).history.tip(self.name) else None
        )

    def check(self, repo, finished):
        super().check(repo, finished)
        repo.discard(self.name)


class Revert(AllOrNothing):
    def __init__(self, repo, number):
        main = repo.branch()
        self.after, self.target = step(main, number), main.head.id
        self.before = step(main, number + 1)

    def act(self, repo, tell):
        repo.branch().revert(self.target)


class Merge(AllOrNothing):
    def __init__(self, repo, number):
        side = repo.fork("main", "side")
        step(side, number, "b")
        self.source, self.before = side.head.id, step(repo.branch(), number + 1)
        self.after = step(side, number + 1)
        repo.discard(side)

    def act(self, repo, tell):
        repo.merge(self.source, "main")
        tell(repo.resolve("main"))


class Apply(AllOrNothing):
    def __init__(self, repo, number):
        self.before, self.after = self.look(repo), step(repo.branch(), number)

    def act(self, repo, tell):
        repo.apply("main")

    def look(self, repo):
        return on_host(repo.workspace)

    def check(self, repo, finished):
        super().check(repo, finished)
        assert repo.apply("main").paths == ()


class Gc:
    def __init__(self, repo, number):
        waste = repo.fork("main", "waste")
        sh(waste, "head -c 3M /dev/urandom > a/dead")
        step(waste, number | 1, "b")
        repo.discard(waste)
        self.after = step(repo.branch(), number | 1, "b")

    def act(self, repo, tell):
        repo.gc(keep_days=0)

    def check(self, repo, finished):
        self.act(repo, None)
        assert checksum_at(repo, "main") == self.after


class Pull(Fork):
    def __init__(self, repo, number):
        super().__init__(repo, number)
        self.remote = Path(repo.workspace).with_name("remote")
        shutil.rmtree(self.remote, ignore_errors=True)
        theirs = repo.fork("main", self.name)
        self.after = step(theirs, number + 1, "b")
        repo.push(self.remote, theirs, yes=True)
        repo.discard(theirs)
        repo.stop()
        repo.gc(keep_days=0)

    def act(self, repo, tell):
        repo.pull(self.remote, self.name)
        tell(repo.resolve(self.name))


OPERATIONS = (Run, Exec, Fork, Revert, Merge, Apply, Gc, Pull)


class Attempt:
    """An operation under way in a process of its own. The caller has no Repo open."""

    def __init__(self, operation, workspace, once_open=lambda: None):
        self._operation = operation
        self._workspace = workspace
        self._files = state(workspace)
        context = multiprocessing.get_context("fork")
        self._told, self._go = context.SimpleQueue(), context.Event()
        self.process = context.Process(target=self._act, args=[once_open])
        self.process.start()

    def run_to_a_random_moment(self, chance) -> bool:
        """Gives False if the operation ended before it."""
        kind, started = type(self._operation), time.monotonic()
        self._go.set()
        self.process.join(chance.uniform(0, _spans[kind]))
        if self.process.is_alive():
            _spans[kind] *= 1.1
            return True
        _spans[kind] = time.monotonic() - started
        return False

    def _act(self, once_open):
        self._go.wait()
        try:
            with Repo.open(self._workspace) as repo:
                once_open()
                self._operation.act(repo, lambda commit: self._told.put(commit.id))
        except ForkbackError as error:
            print(error, file=sys.stderr)
            sys.exit(_EXPLAINED)

    def acknowledged(self) -> list[str]:
        """Wait for its end, and give the ids of the commits that it told of."""
        self._go.set()
        self.process.join(60)
        assert self.process.exitcode in (0, _EXPLAINED, -9), "It hung, or gave a traceback."
        told = []
        while not self._told.empty():
            told.append(self._told.get())
        return told

    def check(self, repo, *, finished):
        assert repo.fsck().problems == ()
        self._operation.check(repo, finished)
        assert isinstance(self._operation, Apply) or state(self._workspace) == self._files
