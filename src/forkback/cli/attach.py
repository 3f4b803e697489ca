"""Connects the user's own terminal, or standard input, to a process in a sandbox."""

import os
import re
import select
import signal
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple, Self

from forkback.cli.terminal import safe
from forkback.errors import ForkbackError
from forkback.sandbox.child import READ_SIZE
from forkback.sandbox.process import Exit, Process, Size

_DEFAULT_SIZE = Size(24, 80)
_LONGEST_SEQUENCE = 32
CLEAR_SCREEN = b"\x1b[H\x1b[2J"
_TO_THE_BOTTOM = b"\x1b[999B\r\n"
_BANNER = "\x1b7\x1b[H\x1b[0;7m{}\x1b[m\x1b[K\x1b8"
"""It is drawn over the top of the screen, and leaves the cursor where the program has it."""
_BANNER_STAYS, _QUIET = 15.0, 0.02
_MODE = re.compile(rb"\x1b\[(?:\?([\d;]+)([hl])|([<>])\d*u|>4(?:;(\d))?m)")
_SECOND_SCREEN = b"1049"
_ON_BY_DEFAULT = (b"7", b"25")
"""Wrapping, and showing the cursor."""
_OFF_BY_DEFAULT = (
    *(b"1", b"1000", b"1002", b"1003", b"1006", b"1004", b"2031"),
    *(_SECOND_SCREEN, b"2004", b"2026"),
)
"""Cursor keys; mouse, focus and theme reports; bracketed paste; and held drawing."""

# It reads what would reset the terminal, and acts when its input closes, which means that Forkback
# was killed. The user's own shell may have set the terminal up by then, but never with -isig.
_GUARD = """trap '' INT TERM TTOU
exec 3>&1
while IFS= read -r line; do reset=$line; done
printf %s "$reset"
case $(stty -a <&3) in *-isig*) stty sane <&3 ;; esac"""


class _Change(NamedTuple):
    """The sequence that changed a mode from its default, and the one that changes it back."""

    make: bytes
    undo: bytes


class UserTerminal:
    """While in use, every key goes to the sandbox. However that ends, the terminal is left sane."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._guard: subprocess.Popen[bytes] | None = None
        self._changes: dict[bytes, _Change] = {}
        """The modes that a program has changed, in the order in which it did."""
        self._tail = b""
        self._is_raw = False
        self._overdrawn: list[str] = []
        """Notices on a program's full screen, which it may draw over before they are read."""
        self._banner, self._banner_until = b"", 0.0

    def __enter__(self) -> Self:
        if os.isatty(1):
            self._guard = self._undo.enter_context(
                subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD],
                    stdin=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                )
            )
            self._undo.callback(self._guard.kill)
        if os.isatty(0):
            self._usual_modes = termios.tcgetattr(0)
            self._undo.callback(self._restore)
            self._make_raw()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give the terminal back, so that Ctrl-C reaches Forkback itself again."""
        with self._undo:
            self.reset()
            self._guard = None

    def suspend(self) -> None:
        """Stop, as Ctrl-Z stops any program. After `fg` the modes are back, on an empty screen."""
        below = b"" if _SECOND_SCREEN in self._changes else _TO_THE_BOTTOM
        _write(1, self._reset_sequence() + below)
        self._restore()
        os.killpg(0, signal.SIGTSTP)
        with suppress(termios.error):  # The terminal may have been closed.
            self._make_raw()
        _write(1, b"".join(change.make for change in self._changes.values()) + CLEAR_SCREEN)

    @property
    def size(self) -> Size:
        for descriptor in (1, 0, 2):
            with suppress(OSError):
                columns, rows = os.get_terminal_size(descriptor)
                if rows and columns:
                    return Size(rows, columns)
        return _DEFAULT_SIZE

    def run(self, process: Process, on_output: Callable[[bytes], None] | None = None) -> Exit:
        """Give the terminal to a process until it exits, and close the process."""
        with closing(process), attached(process, self):
            patience = None
            while not isinstance(event := process.read(patience), Exit):
                if event:
                    self.show(event.data)
                    if on_output:
                        on_output(event.data)
                elif patience:  # The program has paused, so it is not within an escape sequence.
                    _write(2, self._banner)
                patience = _QUIET if event and time.monotonic() < self._banner_until else None
        return event

    def show(self, data: bytes) -> None:
        """Print what a program wrote. If the terminal has been closed, it is dropped."""
        self.watch(data)
        _write(1, data)

    def watch(self, data: bytes) -> None:
        """Take note of the modes that this output sets."""
        if not (self._guard and self._guard.stdin):
            return
        before, seen, text = dict(self._changes), len(self._tail), self._tail + data
        self._tail = text[-_LONGEST_SEQUENCE:]  # A sequence may be split between two reads.
        for found in _MODE.finditer(text):
            for mode, change in self._modes_in(found) if found.end() > seen else ():
                if change:
                    self._changes[mode] = change
                else:
                    self._changes.pop(mode, None)
        if self._changes != before:
            with suppress(OSError):
                self._guard.stdin.write(self._reset_sequence() + b"\n")

    def reset(self) -> None:
        """Undo what a program that was killed has left set, such as vim's full screen."""
        if self._guard:
            self.show(self._reset_sequence())
            overdrawn, self._overdrawn, self._banner_until = self._overdrawn, [], 0.0
            self.notify(overdrawn)

    def notify(self, notices: Iterable[str]) -> None:
        """Under a full-screen program they stay at its top a while, and are repeated at its end."""
        newline = "\r\n" if self._is_raw else "\n"
        for notice in notices:
            text = f"forkback: {safe(notice)}".replace("\n", newline)
            if _SECOND_SCREEN in self._changes and os.isatty(2):
                self._overdrawn.append(notice)
                self._banner = _BANNER.format(text).encode()
                self._banner_until = time.monotonic() + _BANNER_STAYS
                _write(2, self._banner)
            else:
                _write(2, (text + newline).encode())

    def _modes_in(self, sequence: re.Match[bytes]) -> Iterator[tuple[bytes, _Change | None]]:
        """Each mode that a sequence sets, with None if it is set to its default."""
        numbers, switch, keyboard, level = sequence.groups()
        if keyboard:  # Each screen has a setting of its own for kitty's encoding of keys.
            mode = b"kitty %d" % (_SECOND_SCREEN in self._changes)
            yield mode, _Change(sequence[0], b"\x1b[<u") if keyboard == b">" else None
        elif not numbers:
            is_on = level not in (None, b"0")
            yield b"xterm keys", _Change(sequence[0], b"\x1b[>4m") if is_on else None
        else:
            for number in numbers.split(b";"):
                on, off = b"\x1b[?%sh" % number, b"\x1b[?%sl" % number
                if number in _ON_BY_DEFAULT:
                    yield number, _Change(off, on) if switch == b"l" else None
                elif number in _OFF_BY_DEFAULT:
                    yield number, _Change(on, off) if switch == b"h" else None

    def _reset_sequence(self) -> bytes:
        return b"".join(change.undo for change in reversed(self._changes.values())) + b"\x1b[m"

    def _make_raw(self) -> None:
        tty.setraw(0, termios.TCSADRAIN)  # The default would discard what was typed ahead.
        self._is_raw = True

    def _restore(self) -> None:
        self._is_raw = False
        with suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(0, termios.TCSADRAIN, self._usual_modes)


@contextmanager
def attached(
    process: Process, terminal: UserTerminal | None = None, *, reads_input: bool = True
) -> Iterator[None]:
    """Pass standard input and changes of size to a process. A hang-up or SIGTERM kills it.

    Use it in the main thread. What is typed after the block is left for the next reader.
    """
    with ExitStack() as stack:
        actions: dict[int, Callable[[], None]] = dict.fromkeys(
            (signal.SIGHUP, signal.SIGTERM), process.kill
        )
        if terminal:
            actions[signal.SIGWINCH] = lambda: process.resize(terminal.size)
            process.resize(terminal.size)  # It may have changed while the sandbox came up.

        def act(number: int, _: object) -> None:
            # The interrupted code may hold a lock that the action needs.
            threading.Thread(target=actions[number], daemon=True).start()

        for number in actions:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under `nohup`.
                stack.callback(signal.signal, number, signal.signal(number, act))
        if reads_input:
            stopped, stop = os.pipe()
            stack.callback(os.close, stop)
            threading.Thread(target=_pass_input, args=(process, stopped), daemon=True).start()
        else:
            process.write(b"")
        yield


def _pass_input(process: Process, stopped: int) -> None:
    with suppress(ForkbackError), open(stopped, "rb", 0):
        data = b"?"
        while data:
            try:
                # On macOS, `poll` does not work on a terminal.
                if stopped in select.select([0, stopped], [], [])[0]:
                    return
                data = os.read(0, READ_SIZE)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            process.write(data)


def _write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
