"""One shell line as one step, which is recorded however the command ends."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.repo.report import explained, readable
from forkback.repo.writer import Writer
from forkback.sandbox.process import NOT_STARTED_STATUS, Completed, OnOutput, Stream
from forkback.sandbox.protocol import NOT_STARTED, Job
from forkback.trace.commit import Commit
from forkback.trace.events import ExecIntent, ExecOutcome, Outcome


class ExecResult(Struct, frozen=True):
    exit_code: int
    output: str
    """Both streams."""
    timed_out: bool
    notices: Notices
    commit: Commit
    stdout: str
    """If the two streams shared one pipe, this is both, and `stderr` is empty."""
    stderr: str


def result_of(done: Completed, commit: Commit) -> ExecResult:
    assert isinstance(commit.event, Outcome)
    stdout, stderr = (each.decode(errors="replace") for each in done.streams or (done.output, b""))
    notices = commit.event.notices
    return ExecResult(done.exit_code, done.text, done.timed_out, notices, commit, stdout, stderr)


def execute(
    writer: Writer, job: Job, on_output: OnOutput | None
) -> tuple[ExecResult, BaseException | None]:
    """Run one command as a step. Return its result, and the exception that interrupted it, if any.

    That exception is Ctrl-C, or an error from `on_output`.
    """
    job.check()
    watch = Watch(writer.require_sandbox().interrupt, on_output)
    intent = writer.append(ExecIntent(command=job.line))
    with watch.catching_ctrl_c():
        try:
            done = writer.run(job, watch.pass_on if on_output or job.streamed else None)
        except ForkbackError as error:
            with suppress(ForkbackError):  # If this fails too, the next writer closes the intent.
                _close(writer, replace(failure(job, error), intent=intent.id), writer.settle)
            raise
        outcome = outcome_of(job, done, interrupted=watch.finish())
        commit = writer.settle(replace(outcome, intent=intent.id))
    return result_of(done, commit), watch.cause


def outcome_of(job: Job, done: Completed, *, interrupted: bool) -> ExecOutcome:
    return ExecOutcome(
        command=job.line,
        exit_code=done.exit_code,
        output=done.text,
        timed_out=done.timed_out,
        interrupted=interrupted,
    )


def failure(job: Job, error: ForkbackError) -> ExecOutcome:
    """The outcome of a command that Forkback failed to start, or to follow to its end."""
    cause = readable(str(error))
    if NOT_STARTED in getattr(error, "__notes__", ()):
        notice = Notice("not-started", f"{NOT_STARTED} {cause}")
        return ExecOutcome(command=job.line, exit_code=NOT_STARTED_STATUS, notices=(notice,))
    return ExecOutcome(command=job.line, notices=(Notice("result-unknown", cause),))


def close_intents(writer: Writer) -> None:
    """Give an outcome to each command that a crash or a failure left without one."""
    head, jobs = writer.head, writer.shared_jobs.all()
    if isinstance(head.event, ExecIntent) and all(job.intent != head.id for job in jobs.values()):
        outcome = ExecOutcome(intent=head.id, command=head.event.command)
        _close(writer, outcome, writer.settle)
    for key, job in jobs.items():
        if writer.shared_jobs.is_abandoned(key):
            if job.intent:
                outcome = ExecOutcome(intent=job.intent, command=job.command)
                _close(writer, outcome, partial(writer.settle_shared, key))
            writer.shared_jobs.remove([key])


def _close(writer: Writer, outcome: ExecOutcome, settle: Callable[[Outcome], Commit]) -> None:
    try:
        with explained():
            settle(outcome)
    except ForkbackError as error:
        # What it wrote may be too large to store, and only a next command can remove that.
        text = f"What it wrote is left for the next step to store. {readable(str(error))}"
        later = Notice("capture-postponed", text)
        writer.append(replace(outcome, notices=(*outcome.notices, later)))


class Watch:
    """Interrupts the job when its caller wants out, and keeps the reason."""

    def __init__(self, interrupt: Callable[[], None], on_output: OnOutput | None) -> None:
        self._interrupt_job = interrupt
        self._on_output = on_output
        self._finished = threading.Event()
        self.cause: BaseException | None = None

    def pass_on(self, stream: Stream, data: bytes) -> None:
        try:
            if self._on_output:
                self._on_output(stream, data)
        except BaseException as error:
            self._on_output = None
            self.stop(error)

    def finish(self) -> bool:
        """Call it once the job has ended. Return whether it was interrupted."""
        self._finished.set()
        return self.cause is not None

    @contextmanager
    def catching_ctrl_c(self) -> Iterator[None]:
        ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if ours:
            signal.signal(signal.SIGINT, self._on_ctrl_c)
        try:
            yield
        finally:
            self.finish()
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_ctrl_c(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C raises at once.
        self.stop(KeyboardInterrupt())

    def stop(self, cause: BaseException) -> None:
        self.cause = self.cause or cause
        threading.Thread(target=self._interrupt, daemon=True).start()

    def _interrupt(self) -> None:
        while not self._finished.is_set():  # The job may not have started yet.
            self._interrupt_job()
            self._finished.wait(0.05)
