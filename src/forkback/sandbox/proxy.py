"""The HTTP proxy that is a sandbox's only way out. It logs each connection that it makes."""

import base64
import socket
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from urllib.parse import SplitResult, unquote, urlsplit

from forkback.notices import Notice, Notices
from forkback.sandbox.indexes import Address
from forkback.sandbox.network_policy import NetworkPolicy, RefusedError

_MOST_REFUSALS = 10
_REMEDY = "A new branch can be given it with --network."
_MAX_HEAD = 1 << 16
_PATIENCE = 30.0
_HOP_HEADERS = (b"connection:", b"keep-alive:", b"proxy-")


class _Refusal(Exception):
    def __init__(self, status: str, why: str) -> None:
        body = f"Forkback's proxy: {why}\n".encode()
        head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        self.response = head.encode() + body


class Proxy:
    """One for each sandbox."""

    def __init__(self) -> None:
        self.is_open = True
        self.policy = NetworkPolicy()
        self.upstream: dict[str, str] = {}
        """The host's own proxies, as `host_proxies` gives them."""
        self._lock = threading.Lock()
        self._log: dict[str, None] = {}
        self._refusals: dict[Notice, None] = {}
        self._clients: set[socket.socket] = set()

    def take_log(self) -> tuple[str, ...]:
        """Each `host:port` reached since the last call."""
        with self._lock:
            log, self._log = self._log, {}
        return tuple(log)

    def take_refusals(self) -> Notices:
        """A notice for each place that the policy refused since the last call."""
        with self._lock:
            refusals, self._refusals = self._refusals, {}
        return tuple(refusals)

    def record(self, connections: Iterable[str]) -> None:
        with self._lock:
            self._log |= dict.fromkeys(connections)

    @property
    def is_busy(self) -> bool:
        return bool(self._clients)

    def serve(self, client: socket.socket, target: Address | None = None) -> None:
        """With a `target`, the client speaks no HTTP and is simply joined to it."""
        self._clients.add(client)
        with suppress(OSError), client, ExitStack() as stack:
            stack.callback(self._clients.discard, client)
            client.settimeout(_PATIENCE)
            try:
                server = self._connect(*target, None) if target else self._open(client)
            except _Refusal as refusal:
                client.sendall(b"" if target else refusal.response)
                return
            with server:
                relay(client, server)

    def _open(self, client: socket.socket) -> socket.socket:
        """Connect to where the client's first request is going, and pass that request on."""
        lines, body = _read_head(client)
        method, url, version = _parse_request(lines[0])
        is_tunnel = method == "CONNECT"
        host, port = url.hostname or "", url.port or 80
        via = self._upstream_for(host, "https" if is_tunnel else "http")
        server = self._connect(host, port, via)
        if is_tunnel and not via:
            client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            server.sendall(body)
            return server
        path = (url.path or "/") + (f"?{url.query}" if url.query else "")
        head = [lines[0] if via else f"{method} {path} {version}".encode("latin-1")]
        head += (line for line in lines[1:] if not line.lower().startswith(_HOP_HEADERS))
        if not is_tunnel:
            # The next request on this connection could be for another host.
            upgrades = any(line.lower().startswith(b"upgrade:") for line in head)
            head.append(b"Connection: upgrade" if upgrades else b"Connection: close")
        if via and via.username:
            login = f"{unquote(via.username)}:{unquote(via.password or '')}".encode()
            head.append(b"Proxy-Authorization: Basic " + base64.b64encode(login))
        server.sendall(b"\r\n".join(head) + b"\r\n\r\n" + body)
        return server

    def _connect(self, host: str, port: int, via: SplitResult | None) -> socket.socket:
        if not self.is_open:
            raise _Refusal("403 Forbidden", "the network is off for this command.")
        try:
            if via:
                with suppress(socket.gaierror):  # Behind a proxy, often only it can look names up.
                    self.policy.addresses(host, port)
                server = socket.create_connection((via.hostname, via.port or 80), _PATIENCE)
            else:
                server = self.policy.connect(host, port)
        except RefusedError as error:
            why = f"The connection to {host[:255]}:{port} was refused, as {error}. {_REMEDY}"
            with self._lock:
                if len(self._refusals) < _MOST_REFUSALS:
                    self._refusals[Notice("connection-refused", why)] = None
            raise _Refusal("403 Forbidden", why) from None
        except (OSError, ValueError) as error:
            raise _Refusal("502 Bad Gateway", f"cannot reach {host}:{port}: {error}") from None
        self.record([f"{host}:{port}"])
        return server

    def _upstream_for(self, host: str, scheme: str) -> SplitResult | None:
        url = self.upstream.get(scheme)
        exempt = [name.strip().lstrip(".") for name in self.upstream.get("no", "").split(",")]
        if not url or any(name in ("*", host) or host.endswith(f".{name}") for name in exempt):
            return None
        return urlsplit(url if "://" in url else f"http://{url}")


def proxy_variables(port: int) -> dict[str, str]:
    """What leads a sandbox's programs to its proxy."""
    url, own = f"http://127.0.0.1:{port}", "localhost,127.0.0.1,::1,0.0.0.0"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": own}
    return variables | {name.upper(): value for name, value in variables.items()}


def _read_head(client: socket.socket) -> tuple[list[bytes], bytes]:
    received = b""
    while b"\r\n\r\n" not in received:
        more = client.recv(_MAX_HEAD)
        if not more or len(received) > _MAX_HEAD:
            raise _Refusal(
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
    raise _Refusal("400 Bad Request", "expected CONNECT, or a request for a full http:// URL.")


def relay(first: socket.socket, second: socket.socket) -> None:
    """Copy between two connections until both have ended."""

    def copy(source: socket.socket, target: socket.socket) -> None:
        try:
            while data := source.recv(1 << 18):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        except OSError:
            for each in (source, target):
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    for each in (first, second):
        each.settimeout(None)
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    back = threading.Thread(target=copy, args=(second, first), daemon=True)
    back.start()
    copy(first, second)
    back.join()
