"""One container's network, as the daemon holds it."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

from forkback.errors import ForkbackError
from forkback.sandbox.indexes import Address
from forkback.sandbox.linux.network import packets
from forkback.sandbox.linux.network.gateway import Gateway, OpenSocket
from forkback.sandbox.linux.network.names import Names, hosts_file
from forkback.sandbox.linux.network.rules import LOOPBACKS, PROXY_PORT
from forkback.sandbox.linux.reactor import Reactor
from forkback.sandbox.network_policy import NetworkPolicy
from forkback.sandbox.proxy import Proxy, proxy_variables
from forkback.trace.hosts import is_loopback

_PACKETS_IN_A_TURN = 64
_VARIABLES = proxy_variables(PROXY_PORT)


class Network:
    def __init__(
        self, sockets: list[socket.socket], open_socket: OpenSocket, reactor: Reactor, names: Names
    ) -> None:
        """`sockets` are the proxy's listeners, and the source of packets if the kernel has one."""
        self._open_socket = open_socket
        self._reactor = reactor
        self._names = names
        self._sockets: list[socket.socket] = []
        self.has_gateway = sockets[0].family == socket.AF_NETLINK
        self.host_ports: set[int] = set()
        """The ports of its loopback that stand for the host's."""
        self._has_proxy_only_rules = False
        self._start_afresh()
        for each in sockets:
            is_listener = each.family != socket.AF_NETLINK
            self._watch(each, self._accept if is_listener else self._read_packets)

    def reset(self) -> None:
        """Forget the last branch, and drop its packets, which the next policy must not judge."""
        with self._reactor.lock, suppress(BlockingIOError):
            while self.has_gateway:
                self._sockets[0].recv(1)
        self._start_afresh()

    def enforce(self, policy: NetworkPolicy) -> None:
        self.proxy.policy = policy
        ports = policy.loopback_ports()
        for host, port in ports:
            self._lead_to_host(host, port)
        self._has_proxy_only_rules = any(
            is_loopback(host) or host in _loopback_aliases() for host, _ in policy.named() - ports
        )

    @property
    def variables(self) -> dict[str, str]:
        """With a gateway, programs are told of the proxy in only two cases.

        The host's own proxy may take HTTP on a port that it will not tunnel to. And a rule may open
        the host's whole loopback, which cannot take the place of the branch's.
        """
        has_upstream = self.proxy.upstream.urls.keys() - {"no"}
        is_needed = not self.has_gateway or self._has_proxy_only_rules or has_upstream
        return _VARIABLES if is_needed else {}

    def connect(self, port: int) -> socket.socket:
        if connection := self._connect_inside("localhost", port):
            return connection
        raise ForkbackError(
            f"Nothing listens on port {port} in that branch. Start its server first."
        )

    def close(self) -> None:
        for each in self._sockets:
            self._reactor.forget(each.fileno())
            each.close()

    def _start_afresh(self) -> None:
        self.proxy = Proxy(self._connect_inside)
        self._gateway = Gateway(self.proxy, self._names, self._open_socket)

    def _connect_inside(self, host: str, port: int) -> socket.socket | None:
        """Connect to a name or an address of the sandbox's own loopback."""
        if port in self.host_ports:
            return None
        try:
            addresses = [str(ip_address(host))]
        except ValueError:
            addresses = [*LOOPBACKS.values()]
        for address in addresses:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with (
                suppress(OSError, ForkbackError),
                self._open_socket(family, socket.SOCK_STREAM, 0) as connection,
            ):
                connection.connect((address, port))
                return connection.dup()
        return None

    def _lead_to_host(self, host: str, port: int) -> None:
        """Make a port of the sandbox's loopback stand for the same one on the host's."""
        self.host_ports.add(port)
        listener = self._open_socket(socket.AF_INET, socket.SOCK_STREAM, 0)
        try:
            listener.bind((LOOPBACKS[socket.AF_INET], port))
            listener.listen(256)
        except OSError:  # Two of the branch's rules name this port.
            listener.close()
        else:
            self._watch(listener, lambda _: self._serve(listener.accept()[0], (host, port)))

    def _watch(self, source: socket.socket, handler: Callable[[socket.socket], None]) -> None:
        source.setblocking(False)
        self._sockets.append(source)
        self._reactor.watch(source.fileno(), lambda: handler(source))

    def _accept(self, listener: socket.socket) -> None:
        client, peer = listener.accept()
        if client.getsockname() == listener.getsockname():
            self._serve(client, None)
        else:
            self._gateway.claim(client, peer[:2])

    def _serve(self, client: socket.socket, target: Address | None) -> None:
        threading.Thread(target=self.proxy.serve, args=(client, target), daemon=True).start()

    def _read_packets(self, source: socket.socket) -> None:
        with suppress(BlockingIOError):
            for _ in range(_PACKETS_IN_A_TURN):
                for packet in packets.logged(source.recv(1 << 16)):
                    self._gateway.take(packet)


def _loopback_aliases() -> list[str]:
    return [name for at, names in hosts_file().items() if is_loopback(at) for name in names]
