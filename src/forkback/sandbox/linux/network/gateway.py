"""Carries the traffic of programs that know nothing of a proxy. See `rules` for how it gets here.

A program's `connect` waits while the real connection is made. So it succeeds or fails as it would
on the host, and the connection is in the log before its command can end.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from forkback.errors import ForkbackError
from forkback.sandbox.indexes import Address
from forkback.sandbox.linux.network.dns import Resolver
from forkback.sandbox.linux.network.names import Names
from forkback.sandbox.linux.network.packets import Packet
from forkback.sandbox.linux.network.rules import ADMITTED
from forkback.sandbox.proxy import Proxy, UnreachableError

_MOST_AT_ONCE = 256
"""Further packets are dropped, and their senders try again."""
_HANDSHAKE_SECONDS = 5.0

OpenSocket = Callable[[int, int, int], socket.socket]


class Gateway:
    def __init__(self, proxy: Proxy, names: Names, open_socket: OpenSocket) -> None:
        self._proxy = proxy
        self._names = names
        self._open_socket = open_socket
        self._resolver = Resolver(proxy, names)
        self._connecting: dict[tuple[Address, Address], SimpleQueue[socket.socket]] = {}
        self._queries: set[Packet] = set()

    def take(self, packet: Packet) -> None:
        """Deal with a DNS query or a SYN, in a thread. A repeat of one is ignored meanwhile."""
        if len(self._connecting) + len(self._queries) >= _MOST_AT_ONCE:
            return
        if packet.protocol == socket.IPPROTO_UDP:
            if packet not in self._queries:
                self._queries.add(packet)
                threading.Thread(target=self._answer, args=(packet,), daemon=True).start()
        elif packet.ends not in self._connecting:
            self._connecting[packet.ends] = SimpleQueue()
            threading.Thread(target=self._connect, args=(packet,), daemon=True).start()

    def claim(self, client: socket.socket, peer: Address) -> None:
        """Take a connection that the listener has accepted for another address than its own."""
        if waiting := self._connecting.get((peer, client.getsockname()[:2])):
            waiting.put(client)
        else:
            client.close()

    def _answer(self, query: Packet) -> None:
        try:
            with suppress(ValueError, OSError, ForkbackError):
                reply = query.reply(self._resolver.answer(query.datagram))
                self._send(reply)
        finally:
            self._queries.discard(query)

    def _connect(self, syn: Packet) -> None:
        _, (address, port) = syn.ends
        with suppress(OSError, ForkbackError):  # The sandbox may end at any time.
            try:
                names = self._names.of(address)
                allowed = (name for name in names if self._proxy.policy.allows(name, port, address))
                server = self._proxy.connect(next(allowed, names[0]), port)
            except (UnreachableError, ForkbackError):
                del self._connecting[syn.ends]
                self._send(syn.reset())
            else:
                self._proxy.join(partial(self._admit, syn), server)

    def _admit(self, syn: Packet) -> socket.socket:
        try:
            self._send(syn, ADMITTED)
            return self._connecting[syn.ends].get(timeout=_HANDSHAKE_SECONDS)
        except Empty:
            raise ConnectionAbortedError("the program gave up meanwhile") from None
        finally:
            del self._connecting[syn.ends]

    def _send(self, packet: Packet, mark: int = 0) -> None:
        _, (address, _) = packet.ends
        with self._open_socket(packet.family, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            raw.sendto(packet.encode(), (address, 0))
