"""`forkback wrap`: another program's agent in a branch, on the user's terminal."""

import os
import re
import shlex
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial

from forkback.cli.attach import CLEAR_SCREEN, UserTerminal, attached
from forkback.cli.execute import callers_directory
from forkback.cli.terminal import notify
from forkback.errors import ConflictError, ForkbackError
from forkback.repo import merge
from forkback.repo.changes import changes
from forkback.repo.repo import Branch, core_of
from forkback.repo.report import listed
from forkback.repo.shared_writer import SharedWriter
from forkback.sandbox.process import Chunk, Exit, Process, Size
from forkback.wrap.recorder import Listener
from forkback.wrap.run import Ended, WrappedProgram

_REWIND_KEY = re.compile(rb"\x1d|\x1b\[93;5(?::1)?u|\x1b\[27;5;93~")
"""Ctrl-], also as it is sent to programs that have asked for one of the newer key encodings."""
_SUSPEND_KEY = re.compile(rb"\x1a|\x1b\[122;5(?::1)?u|\x1b\[27;5;122~")
_PAUSE = 0.1


def run_wrapped(branch: Branch, command: Sequence[str], *, applies: bool) -> int:
    """Return the command's exit status."""
    user = _User(branch, applies)
    listener = Listener(user.tell, user.sync, user.apply)
    program = WrappedProgram(branch, command, listener, callers_directory(branch))
    with program.alone():
        with suppress(ForkbackError), SharedWriter(core_of(branch), branch.name, notify) as shared:
            notify(user.sync(shared))
        while (ended := user.attend(program)).ending == "moved":
            notify([f"{branch.name} is now at {branch.head.short_id}. Starting {program.name}."])
    if ended.ending:
        notify([f"{branch.name} was stopped or discarded, which ended {program.name}."])
    if core_of(branch).exists(branch.name):
        if not program.is_in_turn:  # Half of a turn may not even build.
            notify(user.apply())
        if paths := _unapplied(branch):
            commands = f"`forkback diff {branch.name}`, then `forkback apply {branch.name}`"
            notify([f"Not applied to your files: {listed(paths)}. See {commands}."])
        if program.adapter and program.has_conversation and os.isatty(1):
            # The command that the agent has just suggested would look outside the branch.
            again = ["forkback", "wrap", *["-b", branch.name] * (branch.name != "main")]
            again += ["--apply"] * applies + ["--", *program.adapter.program]
            notify([f"To go on with this conversation, run `{shlex.join(again)}`."])
    return ended.status


def _unapplied(branch: Branch) -> list[bytes]:
    with changes(core_of(branch), branch) as found:
        return [*found.paths, *(b"your own edits" for _ in found.owed[:1])]


class _User:
    """The user's side of a run: their terminal and their files."""

    def __init__(self, branch: Branch, applies: bool) -> None:
        self._branch = branch
        self._applies = applies
        self._terminal: UserTerminal | None = None
        self._told: set[str] = set()

    def tell(self, notices: Iterable[str]) -> None:
        (self._terminal.notify if self._terminal else notify)(notices)

    def sync(self, shared: SharedWriter) -> list[str]:
        try:
            with shared.writer(1, briefly=False) as writer:
                saved = writer.save_background()  # The sync would drop these notices.
                report = merge.sync(core_of(self._branch), writer)
        except ConflictError as error:
            return [f"Your edits were not brought in. {self._remedy(error, 'sync')}"]
        brought = [f"Brought in your edits of {listed(report.paths)}."] if report.paths else []
        return [*saved, *brought, *report.notices]

    def apply(self) -> list[str]:
        if not (self._applies and _unapplied(self._branch)):
            return []
        try:
            report = self._branch.repo.apply(self._branch)
        except ConflictError as error:
            return [f"The changes were not applied. {self._remedy(error, 'apply')}"]
        except ForkbackError as error:
            return [f"The changes were not applied. {error}"]
        news = [notice for notice in report.notices if notice not in self._told]
        self._told.update(news)
        return [report.summary, *news]

    def _remedy(self, error: ConflictError, command: str) -> str:
        """The error's own text offers flags that `wrap` does not take."""
        if not error.paths:
            return str(error)
        return (
            f"Your files and the agent's conflict in {listed([*map(os.fsencode, error.paths)])}. "
            f"Run `forkback {command} {self._branch.name}` to see the ways to settle that."
        )

    def attend(self, program: WrappedProgram) -> Ended:
        """Run the program once."""
        if not (os.isatty(0) and os.isatty(1)):
            return program.run(_on_pipes)
        pressed = threading.Event()

        def suspend() -> Size:
            with program.paused():
                terminal.suspend()
            return terminal.size

        def on_terminal(process: Process) -> Exit:
            # An unknown program may need the keys, and could not resume after the picker.
            return terminal.run(
                _WithKeys(process, pressed, suspend) if program.adapter else process
            )

        with UserTerminal() as terminal:
            self._terminal = terminal
            ended = program.run(on_terminal, terminal.size)
            self._terminal = None
        if ended.ending == "moved" or pressed.is_set():
            # An agent draws its conversation again, and the abandoned steps should not show.
            terminal.show(CLEAR_SCREEN if program.adapter else b"\r\n")
        if ended.ending or not pressed.is_set():
            return ended
        from forkback.cli.rewind import pick_and_rewind

        report = pick_and_rewind(self._branch)
        notify([report.summary, *report.notices])
        return ended._replace(ending="moved")


def _on_pipes(process: Process) -> Exit:
    def interrupt(*_: object) -> None:
        threading.Thread(target=partial(process.signal, signal.SIGINT), daemon=True).start()

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with closing(process), attached(process, reads_input=not os.isatty(0)):
            while not isinstance(event := process.read(), Exit):
                if event and not _pass_on(event):
                    process.kill()
        return event
    finally:
        signal.signal(signal.SIGINT, before)


def _pass_on(chunk: Chunk) -> bool:
    """Return whether anyone is still reading."""
    with suppress(OSError):
        with open(1 if chunk.stream == "stdout" else 2, "wb", closefd=False) as stream:
            stream.write(chunk.data)
        return True
    return False


class _WithKeys(Process):
    """Ctrl-] ends the agent, so that the picker can have the terminal.

    Ctrl-Z stops the agent from outside, and then Forkback, which is the job that the user's shell
    knows. An agent that stopped itself would be woken by the end of any capture.
    """

    def __init__(
        self, process: Process, pressed: threading.Event, suspend: Callable[[], Size]
    ) -> None:
        """`suspend` returns the terminal's size after `fg`."""
        self._process = process
        self._pressed = pressed
        self._suspend = suspend
        self._is_stopped = False
        self._size: Size | None = None

    def write(self, data: bytes) -> None:
        if _REWIND_KEY.fullmatch(data):
            self._pressed.set()
            self._process.kill()
        elif _SUSPEND_KEY.fullmatch(data):
            self._process.signal(signal.SIGSTOP)
            self._is_stopped = True
        else:
            self._process.write(data)

    def read(self, timeout: float | None = None) -> Chunk | Exit | None:
        event = self._process.read(timeout or _PAUSE)
        if self._is_stopped and not event:
            self._is_stopped, size = False, self._suspend()
            # Only a change of width makes every agent draw its whole screen again.
            self.resize(size if size != self._size else Size(size.rows, size.columns - 1))
            self._process.signal(signal.SIGCONT)
        return event

    def resize(self, size: Size) -> None:
        self._size = size
        self._process.resize(size)

    def signal(self, number: int) -> None:
        self._process.signal(number)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.close()
