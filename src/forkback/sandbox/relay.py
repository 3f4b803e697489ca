"""Copies between two connections, and counts what a sandbox sends."""

import fcntl
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from forkback.sandbox.child import unread_bytes
from forkback.sandbox.upstream import TlsConnection

Connection = socket.socket | TlsConnection
_CHUNK = 1 << 18


class Outflow:
    """What a program in a sandbox sends on one connection."""

    def __init__(self, client: socket.socket) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._received = self._reported = 0

    def receive(self, size: int) -> bytes:
        self._client.recv(1, socket.MSG_PEEK)  # This waits without the lock.
        with self._lock:
            data = self._client.recv(size)
            self._received += len(data)
        return data

    def has_grown(self) -> bool:
        """Whether it sent anything since the last call, even if that is not yet passed on."""
        with self._lock:
            sent = self._received + unread_bytes(self._client.fileno())
            before, self._reported = self._reported, sent
            return self._reported > before


def relay(client: socket.socket, server: Connection, outflow: Outflow | None = None) -> None:
    """Copy between two connections until both have ended."""
    beneath = socket_of(server)

    def pump(copy: Callable[[], None], target: socket.socket) -> None:
        try:
            copy()
            target.shutdown(socket.SHUT_WR)
        except OSError:
            for end in (client, beneath):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def upload() -> None:
        while data := outflow.receive(_CHUNK) if outflow else client.recv(_CHUNK):
            server.sendall(data)

    def download() -> None:
        while data := server.recv(_CHUNK):
            client.sendall(data)
            if len(data) == _CHUNK and server is beneath and hasattr(os, "splice"):
                _splice(beneath, client)

    for end in (client, beneath):
        end.settimeout(None)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    back = threading.Thread(target=pump, args=(download, client), daemon=True)
    back.start()
    pump(upload, beneath)
    back.join()


def socket_of(connection: Connection) -> socket.socket:
    return connection.plain if isinstance(connection, TlsConnection) else connection


def _splice(source: socket.socket, target: socket.socket) -> None:
    """Pass the rest on within the kernel. Only bulk transfers get a pipe, as a user has few."""
    assert sys.platform == "linux"
    reader, writer = os.pipe()
    try:
        with suppress(PermissionError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4 * _CHUNK)
        while size := os.splice(source.fileno(), writer, 4 * _CHUNK):
            while size:
                size -= os.splice(reader, target.fileno(), size)
    finally:
        os.close(reader)
        os.close(writer)
