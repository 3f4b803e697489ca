"""The proxy that is a sandbox's only way out. It checks and logs each connection that it makes."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from forkback.notices import Notice, Notices
from forkback.sandbox.indexes import Address
from forkback.sandbox.network_policy import NetworkPolicy, RefusedError
from forkback.sandbox.relay import Connection, Outflow, relay, socket_of
from forkback.sandbox.upstream import Upstream, login_headers
from forkback.trace.hosts import is_loopback
from forkback.trace.permissions import how_to_allow

_MOST_NOTICES = 10
_MAX_HEAD = 1 << 16
_PATIENCE, _HANDSHAKE_SECONDS = 30.0, 0.25
_HOP_HEADERS = (b"connection:", b"keep-alive:", b"proxy-")


class UnreachableError(Exception):
    def __init__(self, status: str, why: str) -> None:
        body = f"Forkback's proxy: {why}\n".encode()
        head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        self.response = head.encode() + body
        """The answer for a client that speaks HTTP."""


class Server(NamedTuple):
    connection: Connection
    label: str | None
    """The `host:port` for the log, or None if the server is the sandbox's own."""
    forwarder: SplitResult | None = None
    """The host's proxy, if the connection ends there and takes a request for a full URL."""


class Proxy:
    """One for each sandbox."""

    def __init__(self, connect_inside: Callable[[str, int], socket.socket | None]) -> None:
        """`connect_inside` reaches a server on the sandbox's own loopback, if one is there."""
        self.is_open = True
        self.policy = NetworkPolicy()
        self.upstream = Upstream()
        self._connect_inside = connect_inside
        self._lock = threading.Condition()
        self._accepting = 0
        self._log: dict[str, None] = {}
        self._notices: dict[Notice, None] = {}
        self._outflows: dict[Outflow, str] = {}

    def take_log(self) -> tuple[str, ...]:
        """Each `host:port` that was connected to or sent data since the last call."""
        with self._lock:
            # A command can connect, send and exit before its connection has been accepted.
            self._lock.wait_for(lambda: not self._accepting, _HANDSHAKE_SECONDS)
            log, self._log = self._log, {}
            log |= {label: None for flow, label in self._outflows.items() if flow.has_grown()}
        return tuple(log)

    def take_refusals(self) -> Notices:
        """A notice for each place that was refused since the last call."""
        with self._lock:
            notices, self._notices = self._notices, {}
        return tuple(notices)

    def record(self, connections: Iterable[str]) -> None:
        with self._lock:
            self._log |= dict.fromkeys(connections)

    def refuse(self, host: str, port: int | None, reason: str) -> Notice:
        """Tell the user of a refused connection, or with no port, of a refused look-up."""
        place = _label(host[:255], port) if port else host[:255]
        what = "connection to" if port else "look-up of"
        text = f"The {what} {place} was refused, as {reason}. {how_to_allow('--network', place)}"
        return self._tell(Notice("connection-refused", text))

    @property
    def is_busy(self) -> bool:
        return bool(self._outflows)

    def serve(self, client: socket.socket, target: Address | None = None) -> None:
        """With a `target` on the host's loopback, the client speaks no HTTP and is joined to it."""
        with suppress(OSError), client:
            client.settimeout(_PATIENCE)
            try:
                server = self._reach(*target, None) if target else self._open(client)
            except UnreachableError as error:
                client.sendall(b"" if target else error.response)
            else:
                self.join(lambda: client, server)

    def connect(self, host: str, port: int) -> Server:
        """Connect for a client that knows of no proxy. Port 80 is taken to be HTTP."""
        is_http = port == 80
        via = self.upstream.choose(host, "http" if is_http else "https")
        return self._reach(host, port, via, tunnel=not is_http)

    def join(self, accept: Callable[[], socket.socket], server: Server) -> None:
        """Copy between a client and its server, and close both."""
        with socket_of(server.connection), ExitStack() as stack:
            with self._handshake():
                client = stack.enter_context(accept())
                outflow = Outflow(client)
                if server.label and self._is_logged(server.label):
                    with self._lock:
                        self._outflows[outflow] = server.label
                    stack.callback(self._retire, outflow)
            if not server.forwarder or _forward_request(outflow, server):
                relay(client, server.connection, outflow)

    @contextmanager
    def _handshake(self) -> Iterator[None]:
        with self._lock:
            self._accepting += 1
        try:
            yield
        finally:
            with self._lock:
                self._accepting -= 1
                self._lock.notify_all()

    def _retire(self, outflow: Outflow) -> None:
        with self._lock:
            label = self._outflows.pop(outflow)
            if outflow.has_grown():
                self._log[label] = None

    def _open(self, client: socket.socket) -> Server:
        """Connect to where the client's first request is going, and pass that request on."""
        lines, body = _read_head(client.recv)
        method, url, version = _parse_request(lines[0])
        is_tunnel = method == "CONNECT"
        host, port = url.hostname or "", url.port or 80
        if is_loopback(host) and (own := self._connect_inside(host, port)):
            server = Server(own, None)
        else:
            via = self.upstream.choose(host, "https" if is_tunnel else "http")
            server = self._reach(host, port, via, tunnel=is_tunnel)
        with ExitStack() as undo:
            undo.enter_context(socket_of(server.connection))
            if is_tunnel:
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                server.connection.sendall(body)
            else:
                if not server.forwarder:
                    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
                    lines[0] = f"{method} {path} {version}".encode("latin-1")
                _send_request(server, lines, body)
            undo.pop_all()
        return server._replace(forwarder=None)

    def _reach(self, host: str, port: int, via: SplitResult | None, tunnel: bool = True) -> Server:
        if not self.is_open:
            raise UnreachableError("403 Forbidden", "the network is off for this command.")
        label = _label(host, port)
        try:
            if via:
                with suppress(socket.gaierror):  # Behind a proxy, often only it can look names up.
                    self.policy.addresses(host, port)
                server = self._through(via, label, tunnel)
            else:
                server = Server(self.policy.connect(host, port), label)
        except RefusedError as error:
            raise UnreachableError("403 Forbidden", self.refuse(host, port, str(error))) from None
        except (OSError, ValueError) as error:
            raise UnreachableError("502 Bad Gateway", f"cannot reach {label}: {error}") from None
        self.record([label] * self._is_logged(label))
        return server

    def _is_logged(self, label: str) -> bool:
        host, _, port = label.rpartition(":")
        return not self.policy.is_model(host.strip("[]"), int(port))

    def _through(self, via: SplitResult, label: str, tunnel: bool) -> Server:
        try:
            with ExitStack() as undo:
                connection = self.upstream.connect(via)
                undo.enter_context(socket_of(connection))
                if tunnel:
                    _open_tunnel(connection, via, label)
                undo.pop_all()
        except (OSError, ValueError) as error:
            text = (
                f"This machine's proxy, {via.hostname}, gave no connection to {label}: {error}. "
                "Check your proxy variables, or add the host to no_proxy."
            )
            self._tell(Notice("proxy-failed", text))
            raise
        return Server(connection, label, None if tunnel else via)

    def _tell(self, notice: Notice) -> Notice:
        with self._lock:
            if len(self._notices) < _MOST_NOTICES:
                self._notices[notice] = None
        return notice


def proxy_variables(port: int) -> dict[str, str]:
    """What leads a sandbox's programs to its proxy."""
    url, own = f"http://127.0.0.1:{port}", "localhost,127.0.0.1,::1,0.0.0.0,127.0.0.0/8"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": own}
    return variables | {name.upper(): value for name, value in variables.items()}


def _label(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _open_tunnel(connection: Connection, via: SplitResult, label: str) -> None:
    head = [f"CONNECT {label} HTTP/1.1".encode(), f"Host: {label}".encode(), *login_headers(via)]
    connection.sendall(b"\r\n".join(head) + b"\r\n\r\n")
    reply = b""
    while not reply.endswith(b"\r\n\r\n") and len(reply) < _MAX_HEAD:
        if not (byte := connection.recv(1)):  # What follows the head is the server's.
            break
        reply += byte
    status = reply.partition(b"\r\n")[0].partition(b" ")[2].decode("latin-1")
    if not status.startswith("2"):
        raise ConnectionError(f"it answered {status[:80]!r}")


def _forward_request(outflow: Outflow, server: Server) -> bool:
    """Send the host's proxy a request that was meant for the server itself, if it is one."""
    with suppress(UnreachableError):
        lines, body = _read_head(outflow.receive)
        method, _, rest = lines[0].partition(b" ")
        if rest.startswith(b"/"):  # A full URL could name another host than was allowed.
            lines[0] = b"%s http://%s%s" % (method, str(server.label).encode(), rest)
            _send_request(server, lines, body)
            return True
    return False


def _send_request(server: Server, lines: list[bytes], body: bytes) -> None:
    head = [line for line in lines if not line.lower().startswith(_HOP_HEADERS)]
    # The next request on this connection could be for another host.
    upgrades = any(line.lower().startswith(b"upgrade:") for line in head)
    head.append(b"Connection: upgrade" if upgrades else b"Connection: close")
    if server.forwarder:
        head += login_headers(server.forwarder)
    server.connection.sendall(b"\r\n".join(head) + b"\r\n\r\n" + body)


def _read_head(receive: Callable[[int], bytes]) -> tuple[list[bytes], bytes]:
    received = b""
    while b"\r\n\r\n" not in received:
        more = receive(_MAX_HEAD)
        if not more or len(received) > _MAX_HEAD:
            raise UnreachableError(
                "400 Bad Request", f"a request's head must end within {_MAX_HEAD} bytes."
            )
        received += more
    head, _, body = received.partition(b"\r\n\r\n")
    return head.split(b"\r\n"), body


def _parse_request(line: bytes) -> tuple[str, SplitResult, str]:
    with suppress(ValueError):
        method, target, version = line.decode("latin-1").split(" ")
        url = urlsplit(f"http://{target}" if method == "CONNECT" else target)
        if url.scheme == "http" and url.hostname and url.port != 0 and target.isprintable():
            return method, url, version
    raise UnreachableError(
        "400 Bad Request", "expected CONNECT, or a request for a full http:// URL."
    )
