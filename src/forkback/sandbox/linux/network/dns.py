"""Answers a sandbox's DNS queries. None is passed on as it came, as it could carry data out."""

import re
import socket
import struct

from forkback.sandbox.linux.network.names import Names, search_domains
from forkback.sandbox.proxy import Proxy

_HEADER_SIZE = 12
_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_IPV4_ADDRESS = b"\0\1\0\1"
"""The type A in the class IN."""
_RECURSIVE_REPLY, _NAME_OF_QUESTION = 0x8180, b"\xc0\x0c"
_FOUND, _SERVER_FAILURE, _NO_SUCH_NAME = 0, 2, 3
_SECONDS_TO_LIVE = 60


class Resolver:
    def __init__(self, proxy: Proxy, names: Names) -> None:
        self._proxy = proxy
        self._names = names
        self._last_refused = ""

    def answer(self, query: bytes) -> bytes:
        """A name has one IPv4 address and no other records. A broken query is a `ValueError`."""
        name, end = _question(query)
        code, address = _FOUND, None
        if query[end - 4 : end] == _IPV4_ADDRESS:
            try:
                address = self._address(name)
                code = _FOUND if address else _NO_SUCH_NAME
            except socket.gaierror as error:
                code = _SERVER_FAILURE if error.errno == socket.EAI_AGAIN else _NO_SUCH_NAME
        header = struct.pack(">2sHHH4x", query, _RECURSIVE_REPLY | code, 1, bool(address))
        reply = header + query[_HEADER_SIZE:end]
        if address:
            data = struct.pack(">IH4s", _SECONDS_TO_LIVE, 4, socket.inet_aton(address))
            reply += _NAME_OF_QUESTION + _IPV4_ADDRESS + data
        return reply

    def _address(self, name: str) -> str | None:
        proxy = self._proxy
        if name.rpartition(".")[2] == "localhost" or name == socket.gethostname().lower():
            return "127.0.0.1"
        if not (_HOST_NAME.fullmatch(name) and proxy.is_open):
            return None
        stem = _without_search_domain(name)
        if not proxy.policy.may_look_up(name):
            # A resolver tries one name with several endings, which is worth one notice at most.
            is_a_guess = stem != name and (
                stem == self._last_refused or proxy.policy.may_look_up(stem)
            )
            if not is_a_guess:
                self._last_refused = name
                proxy.refuse(name, None, proxy.policy.why_not_named)
            return None
        # Behind a proxy, often only it can look names up. Then each is taken to exist, except
        # for those in a search domain, as a wrong guess would hide the name that was meant.
        if stem != name or not proxy.upstream.serves(name):
            socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return self._names.stand_in(name)


def _question(query: bytes) -> tuple[str, int]:
    """The name that a query asks about, and where the question ends."""
    labels, at = [], _HEADER_SIZE
    while at < len(query) and (size := query[at]):
        labels.append(query[at + 1 : at + 1 + size])
        at += 1 + size
    if (end := at + 5) > len(query):
        raise ValueError("the query is cut short")
    return b".".join(labels).lower().decode("latin-1"), end


def _without_search_domain(name: str) -> str:
    stems = (name.removesuffix(f".{domain.rstrip('.')}") for domain in search_domains())
    return min(stems, key=len, default=name)
