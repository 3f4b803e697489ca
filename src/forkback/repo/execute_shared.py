"""One command as one step, while other commands may run in the same branch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notice
from forkback.repo.core import Core
from forkback.repo.execute import ExecResult, Watch, failure, outcome_of, result_of
from forkback.repo.report import explained
from forkback.repo.shared_writer import JobEndedError, SharedWriter
from forkback.repo.writer import action_of, run_and_digest
from forkback.sandbox.process import Completed, OnOutput, Process, Supervisor
from forkback.sandbox.protocol import Job
from forkback.trace.commit import Commit
from forkback.trace.events import ExecOutcome, Outcome

Attach = Callable[[Process], AbstractContextManager[object]]
"""Feeds a process its input for as long as the context lasts."""


class SharedCommand:
    """One command, which any thread may cancel, before or after it has started."""

    def __init__(self, job: Job, on_output: OnOutput | None) -> None:
        self._job = job
        self._supervisor = Supervisor()
        self._watch = Watch(self._supervisor.interrupt, on_output)

    def cancel(self) -> None:
        if not self._watch.cause:
            self._watch.stop(ForkbackError("The command was cancelled."))

    def interrupt(self) -> None:
        """End it if it is running. Unlike after a cancel, `run` then returns its result."""
        self._supervisor.interrupt()

    def run(self, core: Core, branch: str) -> ExecResult:
        try:
            with explained(), SharedWriter(core, branch, lambda _: None) as shared:
                done, step = _execute(shared, self._job, self._supervisor, self._watch, nullcontext)
        finally:
            self._watch.finish()
        if step is None:
            raise ForkbackError(done.notices[0])
        return result_of(done, step)


def execute_shared(
    shared: SharedWriter, job: Job, on_output: OnOutput, attach: Attach = nullcontext
) -> Completed:
    """Ctrl-C, or an error from `on_output`, ends the command, and is raised after the step."""
    supervisor = Supervisor()
    return _execute(shared, job, supervisor, Watch(supervisor.interrupt, on_output), attach)[0]


def _execute(
    shared: SharedWriter, job: Job, supervisor: Supervisor, watch: Watch, attach: Attach
) -> tuple[Completed, Commit | None]:
    """It gives no step if an operation on the branch ended the command, and recorded it."""

    def spawn(attached: ExitStack) -> Process:
        process = shared.spawn(replace(job, streamed=True), as_step=True)
        attached.enter_context(attach(process))
        return process

    def run(job: Job, keep: OnOutput | None) -> Completed:
        with ExitStack() as attached:
            return supervisor.run(partial(spawn, attached), job.timeout, job.output_limit, keep)

    with watch.catching_ctrl_c():
        try:
            done, digest = run_and_digest(run, job, watch.pass_on)
        except ForkbackError as error:
            if shared.is_in_step:
                with suppress(ForkbackError):  # If this fails too, the next writer closes the step.
                    shared.record(failure(job, error))
            raise
        done = done._replace(notices=done.notices + shared.refusals(job, done.exit_code, done.text))
        outcome = _outcome(job, done, digest, interrupted=watch.finish())
        try:
            step = shared.record(outcome, wait=True, stdin=job.stdin)
            assert step and isinstance(step.event, Outcome)
            notices = step.event.notices
        except JobEndedError as error:
            step = None
            notices = (Notice("command-ended", f"{error} `forkback undo` brings back its writes."),)
    if watch.cause:
        raise watch.cause
    return done._replace(notices=notices), step


def _outcome(job: Job, done: Completed, digest: bytes, *, interrupted: bool) -> ExecOutcome:
    """Typed input may be a password, and is not recorded. So its command has no action."""
    outcome = replace(outcome_of(job, done, interrupted=interrupted), notices=done.notices)
    if job.terminal:
        from forkback.sandbox.screen import plain_text  # A plain `exec` has no use for it.

        return replace(outcome, output=plain_text(done.output))
    actions = () if job.interactive else (action_of(job, done, digest, streamed=True),)
    return replace(outcome, actions=actions)
