"""Showing a run again from its trace, and checking that its commands still do the same."""

from functools import partial
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from forkback.notices import Notice, Notices
from forkback.repo.core import Core
from forkback.repo.processes import scratch_sandbox
from forkback.repo.report import listed
from forkback.repo.writer import run_and_digest
from forkback.sandbox.process import INTERRUPTED_STATUS
from forkback.sandbox.protocol import Job, Sandbox
from forkback.trace.commit import Commit
from forkback.trace.events import Action, ExecOutcome, Outcome

_PATIENCE = 60.0
"""Seconds beyond ten times the recorded duration, for a command that had no timeout."""


class Replay(Struct, frozen=True):
    steps: tuple[Commit, ...]
    """Oldest first."""
    differs: Commit | None = None
    """The first step that went differently when it was verified."""
    difference: str = ""
    notices: Notices = ()


def replay(core: Core, head: Commit, *, verify: bool) -> Replay:
    commits = list(core.history.ancestry(head))[::-1]
    steps = tuple(commit for commit in commits if commit.event.is_step)
    if not verify or core.driver is None:
        return Replay(steps)
    with scratch_sandbox(core.driver) as sandbox:
        scratch = _Scratch(core, sandbox, commits[0].snapshot)
        for previous, commit in pairwise(commits):
            if difference := scratch.repeat(previous, commit):
                return Replay(steps, commit, difference, tuple(scratch.notices))
    return Replay(steps, notices=tuple(scratch.notices))


class _Scratch:
    """A fork with no name and no commits."""

    def __init__(self, core: Core, sandbox: Sandbox, at: bytes) -> None:
        self._core = core
        self._store = core.store
        self._sandbox = sandbox
        self._at = at
        self.notices: list[Notice] = []

    def repeat(self, previous: Commit, commit: Commit) -> str:
        """Run a step again, and return how it went differently, if it did."""
        outcome = commit.event
        if not isinstance(outcome, Outcome):
            return ""
        if isinstance(outcome, ExecOutcome):
            unfinished = outcome.interrupted or outcome.exit_code is None
        else:
            unfinished = any(action.exit_code == INTERRUPTED_STATUS for action in outcome.actions)
        if unfinished:
            text = f"{commit.short_id} never finished, so it was not run again."
            self.notices.append(Notice("step-not-verified", text))
        elif isinstance(outcome, ExecOutcome) and not outcome.actions:
            text = f"{commit.short_id} took input or ran beside others, so it was not run again."
            self.notices.append(Notice("step-not-verified", text))
        if unfinished or not outcome.actions:
            self._take_files(previous, commit)
            return ""
        began = self._core.history.commit(outcome.intent) if outcome.intent else previous
        patience = _PATIENCE + 10 * max(commit.time - began.time, 0)
        differences = (self._run(action, patience) for action in outcome.actions)
        difference = next(filter(None, differences), "") or self._compare_files(commit)
        if difference and outcome.connections:
            text = "That step used the network, which a verification does not have."
            self.notices.append(Notice("verified-offline", text))
        return difference

    def _run(self, action: Action, patience: float) -> str:
        stdin = action.stdin and self._store.objects.content(action.stdin, action.stdin_size)
        if action.path:
            return self._put_file(action, action.path, stdin)
        timeout = action.timeout or patience
        job = Job(
            action.line,
            action.cwd,
            action.env,
            stdin,
            timeout,
            network=False,
            detached=action.terminal,
            user=action.user,
        )
        on_output = (lambda stream, data: None) if action.streamed else None
        done, digest = run_and_digest(partial(self._sandbox.run, self._at), job, on_output)
        if done.exit_code != action.exit_code:
            return f"Its exit status was {action.exit_code} and is now {done.exit_code}."
        # All that a job on a terminal prints is its process id.
        return "" if action.terminal or digest == action.output_digest else "Its output differs."

    def _put_file(self, action: Action, path: str, data: bytes | None) -> str:
        try:
            self._sandbox.files(self._at).put(path, data)
        except OSError as error:
            return "" if action.exit_code else f"It could not change {path}: {error.strerror}."
        return f"It failed to change {path}, and now succeeds." if action.exit_code else ""

    def _compare_files(self, commit: Commit) -> str:
        with self._store.pinned():
            self._at = self._sandbox.capture(self._at).snapshot
            trees = (self._store.snapshot(each).workspace for each in (commit.snapshot, self._at))
            paths = self._core.workspace.edits(*trees)
        return f"These files differ: {listed(paths)}." if paths else ""

    def _take_files(self, previous: Commit, commit: Commit) -> None:
        """A merge, a sync and the like have nothing to run, so their result is copied in."""
        if commit.snapshot == previous.snapshot:
            return
        with self._store.pinned():
            self._at = self._sandbox.capture(self._at).snapshot
            present, recorded = map(self._store.snapshot, (self._at, commit.snapshot))
            files = {name: getattr(recorded, name) for name in ("workspace", "system", "disk")}
            target = replace(present, parent=self._at, **files)
            if present.permissions != recorded.permissions:
                self._sandbox.drop()
                self._at = commit.snapshot
            else:
                target_id = self._store.put_snapshot(target)
                self._at = self._sandbox.update(self._at, target_id).snapshot
