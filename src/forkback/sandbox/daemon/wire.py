"""The connection between a driver and the daemon of its store.

A caller first sends a key from the store, which no sandbox can read. So pickle is safe here, even
where the system cannot keep a command from the socket itself.
"""

import os
import pickle
import select
import socket
import struct
from typing import Any

GREETING = b"forkback daemon 3"
SOCKET, KEY = "keeper.sock", "keeper.key"
KEY_SIZE = 16
_LENGTH = struct.Struct("Q")
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


def read_key(store_path: str) -> bytes:
    with open(f"{store_path}/{KEY}", "rb", 0) as file:
        return file.read(KEY_SIZE)


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.driver = ""
        """The name of the driver whose daemon is at the other end."""

    def send_key(self, key: bytes) -> None:
        self.socket.sendall(key, _NO_SIGNAL)

    def receive_key(self) -> bytes:
        return self._exactly(KEY_SIZE)

    def send(self, *message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data, _NO_SIGNAL)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
        return pickle.loads(self._exactly(length))

    def has_more(self, within: float) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return any(events == select.POLLIN for _, events in poller.poll(within * 1000))

    def send_descriptor(self, descriptor: int) -> None:
        socket.send_fds(self.socket, [b"s"], [descriptor])

    def receive_descriptor(self) -> int:
        _, (descriptor,), _, _ = socket.recv_fds(self.socket, 1, 1)
        os.set_inheritable(descriptor, False)
        return descriptor

    def _exactly(self, size: int) -> bytes:
        data = self.socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data
