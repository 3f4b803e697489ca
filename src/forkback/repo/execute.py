"""One shell line as one step, which is recorded however the command ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct
from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.repo.report import explained, readable
from forkback.repo.writer import Writer
from forkback.sandbox.process import NOT_STARTED_STATUS, OnOutput, Stream
from forkback.sandbox.protocol import NOT_STARTED, Job, Sandbox
from forkback.trace.commit import Commit
from forkback.trace.events import ExecIntent, ExecOutcome, Outcome


class ExecResult(Struct, frozen=True):
    exit_code: int
    output: str
    """Both streams."""
    timed_out: bool
    notices: Notices
    commit: Commit


def execute(
    writer: Writer, job: Job, on_output: OnOutput | None
) -> tuple[ExecResult, BaseException | None]:
    """Run one command as a step. Return its result, and the exception that interrupted it, if any.

    That exception is Ctrl-C, or an error from `on_output`.
    """
    job.check()
    watch = _Watch(writer.require_sandbox(), on_output)
    intent = writer.append(ExecIntent(command=job.line))
    with watch.catching_ctrl_c():
        try:
            done = writer.run(job, watch.pass_on if on_output else None)
        except ForkbackError as error:
            with suppress(ForkbackError):  # If this fails too, the next writer closes the intent.
                _record_failure(writer, error)
            raise
        interrupted = watch.finish()
        commit = writer.settle(
            ExecOutcome(
                intent=intent.id,
                command=job.line,
                exit_code=done.exit_code,
                output=done.text,
                timed_out=done.timed_out,
                interrupted=interrupted,
            )
        )
    assert isinstance(commit.event, Outcome)
    result = ExecResult(done.exit_code, done.text, done.timed_out, commit.event.notices, commit)
    return result, watch.cause


def _record_failure(writer: Writer, error: ForkbackError) -> None:
    cause = readable(str(error))
    if NOT_STARTED in getattr(error, "__notes__", ()):
        notice = Notice("not-started", f"{NOT_STARTED} {cause}")
        close_intent(writer, notice, exit_code=NOT_STARTED_STATUS)
    else:
        close_intent(writer, Notice("result-unknown", cause))


def close_intent(writer: Writer, *reasons: Notice, exit_code: int | None = None) -> None:
    """Give an outcome to a command that a crash or a failure left without one."""
    if not isinstance(intent := writer.head.event, ExecIntent):
        return
    outcome = ExecOutcome(
        intent=writer.head.id, command=intent.command, exit_code=exit_code, notices=reasons
    )
    try:
        with explained():
            writer.settle(outcome)
    except ForkbackError as error:
        # What it wrote may be too large to store, and only a next command can remove that.
        text = f"What it wrote is left for the next step to store. {readable(str(error))}"
        later = Notice("capture-postponed", text)
        writer.append(replace(outcome, notices=(*reasons, later)))


class _Watch:
    """Interrupts the job when its caller wants out, and keeps the reason."""

    def __init__(self, sandbox: Sandbox, on_output: OnOutput | None) -> None:
        self._sandbox = sandbox
        self._on_output = on_output
        self._finished = threading.Event()
        self.cause: BaseException | None = None

    def pass_on(self, stream: Stream, data: bytes) -> None:
        try:
            if self._on_output:
                self._on_output(stream, data)
        except BaseException as error:
            self._on_output = None
            self._stop(error)

    def finish(self) -> bool:
        """Note that the job has ended. Return whether it was interrupted."""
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
        self._stop(KeyboardInterrupt())

    def _stop(self, cause: BaseException) -> None:
        self.cause = self.cause or cause
        threading.Thread(target=self._interrupt, daemon=True).start()

    def _interrupt(self) -> None:
        while not self._finished.is_set():  # The job may not have started yet.
            self._sandbox.interrupt()
            self._finished.wait(0.05)
