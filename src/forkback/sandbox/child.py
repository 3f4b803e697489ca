"""A command whose input and output are descriptors that this process holds.

This module also runs in a vendor's machine, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import fcntl
import os
import re
import select
import struct
import sys
import termios
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Set
from contextlib import suppress

from forkback.sandbox.output import Output
from forkback.sandbox.process import Chunk, Exit, Process, Size, Stream

READ_SIZE = 1 << 16
KEPT_OUTPUT = 1 << 15
"""How much of a background process's latest output can be read."""

_READS_TO_EMPTY = 17
"""A pipe can be made to hold 1 MB. One more read learns whether it still has a writer."""
_LONGEST_POLL = 3600
_END_OF_INPUT = b"\x04"
_LINE_ENDS = b"\r\n" + _END_OF_INPUT
_AFTER_A_LINE = re.compile(b"(?<=[%s])" % _LINE_ENDS)
_LONGEST_LINE = 4000 if sys.platform == "linux" else 1000


class TypedLines:
    """Keeps a terminal from cutting long lines.

    In canonical mode it holds a line until its end, and drops what does not fit. Ctrl-D in the
    middle of a line hands over what it holds so far, and is not passed on itself.
    """

    def __init__(self) -> None:
        self.column = 0

    def split(self, data: bytes, is_canonical: Callable[[], bool]) -> bytes:
        typed = bytearray()
        for line in filter(None, _AFTER_A_LINE.split(data)):
            text = line.rstrip(_LINE_ENDS)
            end = line[len(text) :]
            while text and self.column + len(text) > _LONGEST_LINE and is_canonical():
                room = max(1, _LONGEST_LINE - self.column)
                typed += text[:room] + _END_OF_INPUT
                text, self.column = text[room:], 0
            typed += text + end
            self.column = 0 if end else self.column + len(text)
        return bytes(typed)


class Input:
    """The writing end of a command's input, which is a pipe or a terminal. It may have none."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = descriptor
        self._lock = threading.Lock()
        self._lines = TypedLines() if descriptor is not None and os.isatty(descriptor) else None
        if descriptor is not None:
            os.set_blocking(descriptor, False)

    def write(self, data: bytes) -> None:
        """Wait until the command takes the data, or has stopped reading."""
        if self._lines:
            # After an unfinished line, the first Ctrl-D only hands that over.
            end = _END_OF_INPUT * (2 if self._lines.column else 1)
            data = self._lines.split(data or end, self._is_canonical)
        elif not data:
            self.close()
        rest = memoryview(data)
        while rest:
            with self._lock:  # It is held only briefly, so that another thread can close.
                if (descriptor := self.descriptor) is None:
                    return
                try:
                    rest = rest[os.write(descriptor, rest) :]
                except BlockingIOError:
                    poller = select.poll()
                    poller.register(descriptor, select.POLLOUT)
                    poller.poll(20)
                except OSError:
                    return

    def resize(self, size: Size) -> None:
        with self._lock:
            if (descriptor := self.descriptor) is not None and os.isatty(descriptor):
                set_size(descriptor, size)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            with self._lock:  # A write that is under way may still be using the number.
                os.close(descriptor)

    def _is_canonical(self) -> bool:
        with self._lock:
            return (descriptor := self.descriptor) is not None and is_canonical(descriptor)


class Child(ABC, Process):
    """A command is over when its status arrives, as what it leaves running may hold its pipes."""

    def __init__(self, readers: dict[int, Stream], ended: int, keys: int | None = None) -> None:
        """`ended` becomes readable when the command has exited. `keys` leads to its input."""
        self.input = Input(keys)
        self.latest = Output(0, KEPT_OUTPUT)
        self.status: int | None = None
        self._readers = readers
        self._ended = ended
        self._held = set(readers)
        """The readers whose pipes still have a writer."""
        self._events: deque[Chunk | Exit] = deque()
        self._reading = threading.Lock()
        self._is_closed = False

    def read(self, timeout: float | None = None, wake: int | None = None) -> Chunk | Exit | None:
        """It may give None early, and does so as soon as the descriptor `wake` is readable."""
        with self._reading:
            if not self._events:
                self._wait(timeout, wake)
            return self._events.popleft() if self._events else None

    def write(self, data: bytes) -> None:
        self.input.write(data)

    def resize(self, size: Size) -> None:
        self.input.resize(size)

    def close(self) -> None:
        """Any thread may call it. The reader then still gets the last output and the exit."""
        self.kill()
        with self._reading:
            while self.status is None:
                self._wait(None, None)
            if not self._is_closed:
                self._is_closed = True
                self.input.close()
                self._release(self._held)

    @abstractmethod
    def _read_status(self) -> int:
        """The exit status, once `ended` is readable."""

    @abstractmethod
    def _release(self, held: set[int]) -> None:
        """Close the descriptors, but see to it that the `held` ones go on being read."""

    def _emit(self, stream: Stream, data: bytes) -> None:
        if data:
            self.latest.add(data)
            self._events.append(Chunk(stream, data))

    def _wait(self, timeout: float | None, wake: int | None) -> None:
        ready = readable([*self._held, self._ended, *([] if wake is None else [wake])], timeout)
        if self._ended in ready:
            self._finish(self._read_status())
        elif wake not in ready:
            for descriptor in ready:
                self._receive(descriptor)

    def _finish(self, status: int) -> None:
        for descriptor in list(self._held):
            for _ in range(_READS_TO_EMPTY):
                if not self._receive(descriptor):
                    break
        self._flush()
        self.status = status
        self._events.append(Exit(status))

    def _flush(self) -> None:
        """Emit any output that was held back. Only a child that translates its output has some."""

    def _receive(self, descriptor: int) -> bool:
        """Read once, and say whether there was anything."""
        try:
            data = os.read(descriptor, READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:  # This is how a terminal says that nobody holds its other end.
            data = b""
        if not data:
            self._held.discard(descriptor)
        self._emit(self._readers[descriptor], data)
        return bool(data)


def is_canonical(terminal: int) -> bool:
    """Whether a terminal edits lines itself, and so holds each until its end."""
    with suppress(termios.error):
        return bool(termios.tcgetattr(terminal)[3] & termios.ICANON)
    return False


def unread_bytes(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


def set_size(terminal: int, size: Size) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def release_pipes(descriptors: Set[int], held: set[int], output: Output) -> None:
    """Close a command's descriptors, but go on reading those that something still writes to."""
    for descriptor in descriptors - held:
        os.close(descriptor)
    for reader in held:
        keep_reading(reader, output)


def keep_reading(reader: int, output: Output) -> None:
    """Read a pipe until its last writer has gone, as a write to a closed pipe would kill that."""

    def drain() -> None:
        os.set_blocking(reader, True)
        pause = threading.Event()
        with suppress(OSError):
            while data := os.read(reader, 1 << 20):
                output.add(data)
                pause.wait(0.001)  # This keeps a background `yes` from taking over the process.
        os.close(reader)

    threading.Thread(target=drain, daemon=True).start()


def readable(descriptors: Iterable[int], timeout: float | None) -> list[int]:
    """Wait until any has data or has been closed. Unlike `select`, this takes high numbers."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    milliseconds = None if timeout is None else 1000 * min(max(timeout, 0), _LONGEST_POLL)
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]
