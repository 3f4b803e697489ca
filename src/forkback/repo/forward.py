"""A port of a branch's own loopback, made reachable on the host's."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from forkback.errors import BusyError, ForkbackError, UsageError
from forkback.repo.core import Core
from forkback.sandbox.protocol import Sandbox
from forkback.trace.commit import Commit

OnError = Callable[[ForkbackError], None]


@contextmanager
def forward(
    core: Core, name: str, port: int, host_port: int, on_error: OnError | None
) -> Iterator[int]:
    if not (0 < port < 65536 and 0 <= host_port < 65536):
        raise UsageError("A port is a number from 1 to 65535. A host port of 0 picks a free one.")
    if core.driver is None:
        raise UsageError("A branch in memory has no ports. Use a branch of Repo.open(path).")
    if not core.driver.capabilities.forwards_ports:
        raise UsageError(f"The {core.driver.name} driver cannot forward ports. Use a local driver.")
    listener = listen(host_port, "Name another host port, or 0 for a free one.")
    bridge = _Bridge(partial(core.head, name), core.driver.sandbox(name), port, on_error)
    acceptor = threading.Thread(target=bridge.accept, args=(listener,), daemon=True)
    acceptor.start()
    try:
        yield listener.getsockname()[1]
    finally:
        with suppress(OSError):  # macOS refuses, and there closing wakes the acceptor.
            listener.shutdown(socket.SHUT_RDWR)
        listener.close()
        acceptor.join()
        bridge.hang_up()


def listen(port: int, remedy: str) -> socket.socket:
    """Listen on the host's loopback. `remedy` ends the error if the port cannot be had."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise BusyError(f"Cannot listen on port {port}: {reason}. {remedy}") from error


class _Bridge:
    """It holds no lock and looks up the head for each connection, so it follows a revert."""

    def __init__(
        self, head: Callable[[], Commit], sandbox: Sandbox, port: int, on_error: OnError | None
    ) -> None:
        self._head = head
        self._sandbox = sandbox
        self._port = port
        self._on_error = on_error
        self._clients: set[socket.socket] = set()

    def accept(self, listener: socket.socket) -> None:
        with suppress(OSError):  # The listener was shut down.
            while True:
                client, _ = listener.accept()
                self._clients.add(client)
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def hang_up(self) -> None:
        for client in list(self._clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _serve(self, client: socket.socket) -> None:
        from forkback.sandbox.relay import relay  # It is slow to import, so `exec` avoids it.

        with client, suppress(OSError):
            try:
                with self._sandbox.connect(self._head().snapshot, self._port) as server:
                    relay(client, server)
            except ForkbackError as error:
                if self._on_error:
                    self._on_error(error)
            finally:
                self._clients.discard(client)
