"""Turns what a shell's hooks report, and what it prints, into steps."""

import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from forkback.errors import BusyError, ForkbackError
from forkback.notices import Notices
from forkback.repo.shared_writer import JobEndedError, SharedWriter
from forkback.sandbox.channel import ARGUMENT_END
from forkback.sandbox.output import Output
from forkback.sandbox.process import KILLED_STATUS, OUTPUT_LIMIT, Exit
from forkback.sandbox.protocol import Job
from forkback.sandbox.screen import plain_text
from forkback.trace.events import ExecOutcome, Outcome

_MARK = re.compile(rb"\x1b\]7771;(\d{1,20})\a")
_START_OF_MARK = re.compile(rb"\x1b(?:\][\d;]{0,25})?\Z")
_MARK_PATIENCE = 2.0
_HIDDEN = "[a line that began with a space]"


class ShellSteps:
    def __init__(
        self, shared: SharedWriter, notify: Callable[[Iterable[str]], None], directory: str
    ) -> None:
        self.directory = directory
        """Where the shell last was."""
        self._shared = shared
        self._notify = notify
        self._transcript = _Transcript()
        self._line: str | None = None
        """The line that is running."""

    def add_output(self, data: bytes) -> None:
        self._transcript.add(data)

    def answer(self, request: bytes) -> str:
        """Record what a hook reports. A failure is only told, so that the user can mend it."""
        match request.split(ARGUMENT_END, 4):
            case [verb, mark, status, directory, line] if re.fullmatch(rb"\d{1,3}", status):
                if directory.startswith(b"/"):
                    self.directory = os.fsdecode(directory)
                try:
                    # Lines that were pasted together follow one another with no prompt between.
                    self._end(int(status), self._transcript.take(mark))
                    if verb == b"begin":
                        text = line.removesuffix(ARGUMENT_END).decode(errors="replace")
                        self.begin(text.strip() or _HIDDEN)
                except JobEndedError:
                    pass  # The shell has been killed, and its exit is on its way.
                except ForkbackError as error:
                    self._notify([f"This step could not be recorded. {error}"])
        return ""

    def begin(self, line: str) -> None:
        self._line = line
        self._shared.begin(line)

    def finish(self, ended: Exit) -> None:
        """Record the line that the shell exited in, or else whatever was written since the last."""
        with suppress(JobEndedError):
            if self._line is not None:
                self._end(ended.status, self._transcript.take(), ended.notices)
                return
            # If there is another writer, its next step holds those writes.
            with suppress(BusyError), self._shared.writer(0) as writer:
                self._notify(ended.notices + writer.save_background())

    def _end(self, status: int, output: bytes, notices: Notices = ()) -> None:
        line, self._line = self._line, None
        if line is None:
            return
        text = plain_text(output)
        outcome = ExecOutcome(
            command=line,
            exit_code=status,
            output=text,
            interrupted=status == KILLED_STATUS,
            notices=notices + self._shared.refusals(Job(line, self.directory), status, text),
        )
        if (step := self._shared.record(outcome)) and isinstance(step.event, Outcome):
            self._notify(step.event.notices)


class _Transcript:
    """The shell's output, in the pieces between its hooks' marks."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._output = Output.within(OUTPUT_LIMIT)
        self._held = b""
        self._marked = (b"", b"")
        """The latest mark, and the output between it and the one before."""

    def add(self, data: bytes) -> None:
        with self._changed:
            data, start = self._held + data, 0
            for mark in _MARK.finditer(data):
                self._output.add(data[start : mark.start()])
                self._marked, start = (mark[1], self.take()), mark.end()
                self._changed.notify()
            unfinished = _START_OF_MARK.search(data, start)
            end = unfinished.start() if unfinished else len(data)
            self._output.add(data[start:end])
            self._held = data[end:]

    def take(self, mark: bytes | None = None) -> bytes:
        """The output before a mark, which may arrive after its hook's request, or else the rest."""
        with self._changed:
            if mark and self._changed.wait_for(lambda: self._marked[0] == mark, _MARK_PATIENCE):
                return self._marked[1]
            output, self._output = self._output, Output.within(OUTPUT_LIMIT)
            return bytes(output)
