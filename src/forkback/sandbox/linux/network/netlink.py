"""Netlink, the messages in which `ip` and `nft` talk to the kernel."""

import os
import socket
import struct
from collections.abc import Iterator

REQUEST, CREATE, APPEND = 0x1, 0x400, 0x800
_HEADER, _ATTRIBUTE = struct.Struct("IHH8x"), struct.Struct("HH")


def message(kind: int, flags: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEADER.pack(_HEADER.size + len(body), kind, REQUEST | flags) + body


def attribute(kind: int, *parts: bytes) -> bytes:
    value = b"".join(parts)
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        size, kind = _ATTRIBUTE.unpack_from(data)
        yield kind, data[_ATTRIBUTE.size : size]
        data = data[size + -size % 4 :]


def bodies(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and the body of each message in a datagram."""
    while data:
        size, kind, _ = _HEADER.unpack_from(data)
        yield kind, data[_HEADER.size : size]
        data = data[size + -size % 4 :]


def request(link: socket.socket, messages: bytes) -> None:
    """The kernel carries the messages out before `send` returns, and answers only to refuse one."""
    link.send(messages)
    try:
        reply = link.recv(1 << 16, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return
    code = -struct.unpack_from("i", reply, _HEADER.size)[0]
    raise OSError(code, os.strerror(code))
