"""The connection between a driver and the keeper of its store.

Both ends belong to one user and the socket is in that user's private store, so pickle is safe here.
"""

import os
import pickle
import select
import socket
import struct
from typing import Any

GREETING = b"forkback keeper 1"
SOCKET = "keeper.sock"
_LENGTH = struct.Struct("Q")


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, *message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
        return pickle.loads(self._exactly(length))

    def has_more(self, within: float) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(within * 1000))

    def send_socket(self, other: socket.socket) -> None:
        socket.send_fds(self.socket, [b"s"], [other.fileno()])

    def receive_socket(self) -> socket.socket:
        _, (descriptor,), _, _ = socket.recv_fds(self.socket, 1, 1)
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    def _exactly(self, size: int) -> bytes:
        data = self.socket.recv(size, socket.MSG_WAITALL)
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data
