"""Messages with open descriptors, between the daemon and the processes that it forks.

All of them run one interpreter, so `marshal` serves, and it keeps the forked processes small.
"""

import marshal
import os
import socket
from collections.abc import Sequence
from typing import Any

_MAX_SIZE = 1 << 17
_MAX_DESCRIPTORS = 16


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(link: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(link, [marshal.dumps(message)], descriptors)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(link, _MAX_SIZE, _MAX_DESCRIPTORS)
    if not data:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return marshal.loads(data), descriptors
