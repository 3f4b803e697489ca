"""Retiring a daemon of the first release, which must leave before its store can be upgraded.

That release is frozen, and so is what this module knows of its messages. Each sandbox is captured,
processes and all, and recorded as that daemon would record an idle one. The next command on the
branch commits the capture and wakes the processes.
"""

import pickle
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from io import BytesIO
from typing import Any

import msgspec

from forkback.sandbox.daemon.wire import socket_address
from forkback.store.location import database_path
from forkback.store.locks import OPENING, Locks, branch_lock
from forkback.store.upgrade import Format1
from forkback.trace import commit

_GREETING = b"forkback keeper 2"
_LENGTH = struct.Struct("Q")
_CAPTURED = ("snapshot", "notices", "connections")


def retire(store_path: str) -> None:
    """Park every sandbox and end the daemon, unless there is none or any branch is at work."""
    locks = Locks(store_path)
    with (
        suppress(ConnectionError, FileNotFoundError, BlockingIOError),
        locks.pinned(),
        locks.hold(OPENING),
        socket.socket(socket.AF_UNIX) as connection,
        closing(Format1(database_path(store_path))) as database,
        ExitStack() as branches,
    ):
        if not database.is_still_old():  # Another process got here first.
            return
        daemon = _Daemon(store_path, connection)
        if any(locks.is_held(branch_lock(name)) for name in database.heads()):
            return
        daemon.call(None, "is_idle")  # This makes it park the sandboxes that have no process.
        for name in daemon.call(None, "running").keys() & database.heads().keys():
            branches.enter_context(locks.hold(branch_lock(name), wait=False))
            at = commit.decode(*database.heads()[name]).snapshot
            captured = dict(zip(_CAPTURED, daemon.call(name, "capture", at), strict=True))
            database.put_unsaved(name, msgspec.msgpack.encode((at, captured)))
        daemon.call(None, "shut_down")  # It answers by closing the connection, once it is done.


class _Daemon:
    """Whatever goes wrong is a `ConnectionError`."""

    def __init__(self, store_path: str, connection: socket.socket) -> None:
        self._connection = connection
        with socket_address(store_path) as address:
            connection.connect(address)
        with open(f"{store_path}/keeper.key", "rb") as key:
            connection.sendall(key.read())
        self._receive(_GREETING)

    def call(self, sandbox: str | None, method: str, *arguments: object) -> Any:
        data = pickle.dumps((sandbox, method, arguments))
        self._connection.sendall(_LENGTH.pack(len(data)) + data)
        return self._receive("result")

    def _receive(self, expected: object) -> Any:
        with (
            self._connection.makefile("rb") as stream,
            suppress(struct.error, pickle.UnpicklingError),
        ):
            data = stream.read(*_LENGTH.unpack(stream.read(_LENGTH.size)))
            kind, value, *_ = _Unpickler(BytesIO(data)).load()
            if kind == expected:
                return value
        raise ConnectionError


class _Unpickler(pickle.Unpickler):
    """The classes that the old daemon names may be gone, so each object is read as its fields."""

    def find_class(self, module: str, name: str) -> Callable[..., tuple[object, ...]]:
        return lambda *fields: fields
