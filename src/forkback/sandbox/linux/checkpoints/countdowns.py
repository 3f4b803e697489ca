"""Finds what the kernel would count down for restored processes, even while they are stopped.

This reads CRIU's files, which hold Protocol Buffers messages with numbered fields.
"""

import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from forkback.snapshot.checkpoints import NoCheckpointError

_MAGIC_SIZE, _LONGEST_NUMBER = 8, 10
_TASK, _TIMERS, _ALARM, _POSIX_TIMER = 3, 7, 1, 4
_TIMERFD, _INTERNET_SOCKET, _STATE, _SYN_SENT = 12, 4, 6, 2
_SECONDS_LEFT = {_ALARM: 3, _POSIX_TIMER: 9, _TIMERFD: 7}
"""The field after each of these has the fraction of a second."""

_Values = list[int | bytes]


@lru_cache(maxsize=1)
def has_countdown(directory: str) -> bool:
    """Whether a checkpoint holds a timer that is set, or a connection that is being attempted."""
    threads: _Values = [
        entry for path in Path(directory).glob("core-*.img") for entry in _entries(path)
    ]
    timers = _field(_field(threads, _TASK), _TIMERS)
    files: _Values = list(_entries(Path(directory, "files.img")))
    for kind, holders in ((_ALARM, timers), (_POSIX_TIMER, timers), (_TIMERFD, files)):
        found, seconds = _field(holders, kind), _SECONDS_LEFT[kind]
        if any(_field(found, seconds) + _field(found, seconds + 1)):
            return True
    return _SYN_SENT in _field(_field(files, _INTERNET_SOCKET), _STATE)


def _entries(path: Path) -> Iterator[bytes]:
    data, at = path.read_bytes(), _MAGIC_SIZE
    while at < len(data):
        size = int.from_bytes(data[at : at + 4], sys.byteorder)
        at += 4 + size
        yield data[at - size : at]


def _field(messages: _Values, number: int) -> _Values:
    """The values that a field has in all of the messages."""
    fields = (field for each in messages if isinstance(each, bytes) for field in _fields(each))
    return [value for key, value in fields if key == number]


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """These messages have only two kinds of field: a number, and bytes that follow their size."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        value, at = _varint(message, at)
        if key & 7:
            at += value
            yield key >> 3, message[at - value : at]
        else:
            yield key >> 3, value


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    number = 0
    for index, byte in enumerate(data[at : at + _LONGEST_NUMBER]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise NoCheckpointError("their saved memory is damaged")
