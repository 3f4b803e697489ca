"""Messages with open descriptors, between the daemon and the processes that it forks.

Both ends are forks of one process, so they cannot differ in version. `marshal` is used because it
needs no import, which keeps the forked processes small and quick to fork again.
"""

import marshal
import os
import socket
from typing import Any

_MAX_SIZE = 1 << 17
_MAX_DESCRIPTORS = 16


class Descriptors(list[int]):
    """Open descriptors. The process that receives them gets its own, under other numbers."""


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(link: socket.socket, *fields: Any) -> None:
    """Send plain values. The last one may be `Descriptors`."""
    descriptors = fields[-1] if isinstance(fields[-1], Descriptors) else None
    values = fields if descriptors is None else fields[:-1]
    socket.send_fds(link, [marshal.dumps((values, descriptors is not None))], descriptors or ())


def receive(link: socket.socket) -> tuple[Any, ...]:
    data, descriptors, _, _ = socket.recv_fds(link, _MAX_SIZE, _MAX_DESCRIPTORS)
    if not data:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    values, has_descriptors = marshal.loads(data)
    return (*values, Descriptors(descriptors)) if has_descriptors else tuple(values)
