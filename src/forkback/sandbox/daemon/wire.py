"""The connection between a driver and the daemon of its store.

A caller first sends a key from the store, which no sandbox can read, because some systems cannot
keep a command from the socket itself. Its `origin` follows. A message is then its length, its
type's name and its fields. They are written with `marshal`, as msgpack cannot hold variables or
paths that are not UTF-8.
"""

import marshal
import os
import select
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args

import msgspec

from forkback.errors import BusyError, ForkbackError, UsageError
from forkback.notices import Notice, pack
from forkback.sandbox.daemon.freshness import ORIGIN_SIZE
from forkback.sandbox.daemon.messages import Failure, Reply, Request
from forkback.store.objects import DamagedError

SOCKET, KEY = "keeper.sock", "keeper.key"
KEY_SIZE = 16
OTHER_VERSION = "Another version of Forkback runs this store's sandboxes. Run its `forkback stop`."
_LENGTH = struct.Struct("Q")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_MARSHAL_FORMAT = 4
_NOTICE = b"notice"
_ERRORS = {kind.__name__: kind for kind in (UsageError, BusyError, DamagedError)}

_T = TypeVar("_T")


def read_key(store_path: str) -> bytes:
    with open(f"{store_path}/{KEY}", "rb", 0) as file:
        return file.read(KEY_SIZE)


@contextmanager
def socket_address(store_path: str) -> Iterator[str]:
    """A name for the socket that fits in about 100 bytes, however long the store's path is."""
    if sys.platform != "linux":
        from tempfile import TemporaryDirectory

        with TemporaryDirectory(dir="/tmp") as short:
            os.symlink(store_path, f"{short}/store")
            yield f"{short}/store/{SOCKET}"
        return
    directory = os.open(store_path, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{directory}/{SOCKET}"
    finally:
        os.close(directory)


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.driver = ""
        """The name of the driver whose daemon is at the other end."""

    def send_key(self, key: bytes, origin: bytes) -> None:
        self.socket.sendall(key + origin, _NO_SIGNAL)

    def receive_key(self) -> bytes:
        return self._exactly(KEY_SIZE)

    def receive_origin(self) -> bytes:
        return self._exactly(ORIGIN_SIZE)

    def send(self, message: object) -> None:
        fields = msgspec.to_builtins(
            message, builtin_types=(bytes,), enc_hook=lambda notice: {_NOTICE: pack(notice)}
        )
        data = marshal.dumps((type(message).__name__, fields), _MARSHAL_FORMAT)
        self.socket.sendall(_LENGTH.pack(len(data)) + data, _NO_SIGNAL)

    def receive(self, expected: type[_T] | UnionType) -> _T:
        """The next message, which must be of this type, or in this union. A `Failure` is raised."""
        (length,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
        data = self._exactly(length)
        try:
            name, fields = marshal.loads(data)
            kind = _kinds(cast(Any, expected))[name]
            message = msgspec.convert(_with_notices(fields) if _NOTICE in data else fields, kind)
        except (KeyError, ValueError, msgspec.ValidationError) as error:
            raise ForkbackError(OTHER_VERSION) from error
        if isinstance(message, Failure):
            raise _ERRORS.get(message.kind, ForkbackError)(message.text)
        return cast(_T, message)

    def ask(self, request: Request[_T]) -> _T:
        self.send(request)
        result: _T = msgspec.convert(self.receive(Reply).result, _result_type(type(request)))
        return result

    def has_more(self, within: float) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return any(events == select.POLLIN for _, events in poller.poll(within * 1000))

    def send_descriptor(self, descriptor: int) -> None:
        socket.send_fds(self.socket, [b"s"], [descriptor])
        self._exactly(1)  # macOS loses a socket that its sender closes while it is on its way.

    def receive_descriptor(self) -> int:
        _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise EOFError
        os.set_inheritable(descriptors[0], False)
        self.socket.sendall(b"r", _NO_SIGNAL)
        return descriptors[0]

    def _exactly(self, size: int) -> bytes:
        data = self.socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data


@cache
def _kinds(expected: Any) -> dict[str, Any]:
    return {kind.__name__: kind for kind in (Failure, *(get_args(expected) or [expected]))}


@cache
def _result_type(request: Any) -> Any:
    return get_args(request.__orig_bases__[0])[0]


def _with_notices(value: Any) -> Any:
    """Rebuild the notices among a message's fields, so that they keep their codes."""
    if isinstance(value, dict):
        if _NOTICE in value:
            return Notice(*value[_NOTICE])
        return {key: _with_notices(item) for key, item in value.items()}
    return list(map(_with_notices, value)) if isinstance(value, list | tuple) else value
