"""The proxies that the host itself must use."""

import base64
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

_PATIENCE = 30.0
_PORTS = {"http": 80, "https": 443}
_T = TypeVar("_T")


class Upstream(NamedTuple):
    urls: Mapping[str, str] = {}
    """As `host_proxies` gives them."""
    variables: Mapping[str, str] = {}
    """The caller's variables, which may name the certificates to trust."""

    def choose(self, host: str, scheme: str) -> SplitResult | None:
        url = self.urls.get(scheme)
        exempt = [name.strip().lstrip(".") for name in self.urls.get("no", "").split(",")]
        if not url or any(name in ("*", host) or host.endswith(f".{name}") for name in exempt):
            return None
        return urlsplit(url if "://" in url else f"http://{url}")

    def serves(self, host: str) -> bool:
        return any(self.choose(host, scheme) for scheme in _PORTS)

    def connect(self, proxy: SplitResult) -> "socket.socket | TlsConnection":
        if proxy.scheme not in _PORTS:
            raise ValueError(f"only http:// and https:// proxies work, not {proxy.scheme}://")
        address = proxy.hostname, proxy.port or _PORTS[proxy.scheme]
        with ExitStack() as undo:
            plain = undo.enter_context(socket.create_connection(address, _PATIENCE))
            is_secure = proxy.scheme == "https"
            secure = TlsConnection(plain, proxy.hostname, self.variables) if is_secure else None
            undo.pop_all()
        return secure or plain


def login_headers(proxy: SplitResult) -> list[bytes]:
    if not proxy.username:
        return []
    login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode()
    return [b"Proxy-Authorization: Basic " + base64.b64encode(login)]


class TlsConnection:
    """TLS on which one thread can send while another receives, which `ssl.SSLSocket` forbids."""

    def __init__(
        self, plain: socket.socket, host: str | None, variables: Mapping[str, str]
    ) -> None:
        import ssl  # It is slow to import, and seldom needed.

        trusted = variables.get("SSL_CERT_FILE"), variables.get("SSL_CERT_DIR")
        context = ssl.create_default_context(cafile=trusted[0], capath=trusted[1])
        self.plain = plain
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._needs_more = ssl.SSLWantReadError
        self._lock = threading.Lock()
        self._read(self._session.do_handshake, before_waiting=lambda: self.sendall(b""))

    def recv(self, size: int) -> bytes:
        return self._read(lambda: self._session.read(size))

    def sendall(self, data: bytes) -> None:
        with self._lock:
            if data:
                self._session.write(data)
            records = self._outgoing.read()
        self.plain.sendall(records)

    def _read(self, step: Callable[[], _T], before_waiting: Callable[[], None] | None = None) -> _T:
        while True:
            with suppress(self._needs_more), self._lock:
                return step()
            if before_waiting:
                before_waiting()
            if not (records := self.plain.recv(1 << 18)):
                raise ConnectionResetError("it closed the connection")
            with self._lock:
                self._incoming.write(records)
