"""One command as one step, while other commands may run in the same branch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notice
from forkback.repo.execute import Watch, failure
from forkback.repo.shared_writer import JobEndedError, SharedWriter
from forkback.repo.writer import action_of, run_and_digest
from forkback.sandbox.process import Completed, OnOutput, Process, Supervisor
from forkback.sandbox.protocol import Job
from forkback.trace.events import ExecOutcome, Outcome

Attach = Callable[[Process], AbstractContextManager[object]]
"""Feeds a process its input for as long as the context lasts."""


def execute_shared(
    shared: SharedWriter, job: Job, on_output: OnOutput, attach: Attach = nullcontext
) -> Completed:
    """Ctrl-C, or an error from `on_output`, ends the command, and is raised after the step."""
    supervisor = Supervisor()
    watch = Watch(supervisor.interrupt, on_output)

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
            step = shared.record(outcome, wait=True)
            assert step and isinstance(step.event, Outcome)
            notices = step.event.notices
        except JobEndedError as error:
            notices = (Notice("command-ended", f"{error} `forkback undo` brings back its writes."),)
    if watch.cause:
        raise watch.cause
    return done._replace(notices=notices)


def _outcome(job: Job, done: Completed, digest: bytes, *, interrupted: bool) -> ExecOutcome:
    """Input is not recorded, as it may be a password. So a command that took any has no action."""
    output, actions = done.text, [action_of(job, done, digest, streamed=True)]
    if job.terminal:
        from forkback.sandbox.screen import plain_text  # A plain `exec` has no use for it.

        output = plain_text(done.output)
    return ExecOutcome(
        command=job.line,
        exit_code=done.exit_code,
        output=output,
        timed_out=done.timed_out,
        interrupted=interrupted,
        actions=() if job.terminal or job.interactive else tuple(actions),
        notices=done.notices,
    )
