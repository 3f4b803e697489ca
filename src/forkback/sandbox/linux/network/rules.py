"""The routes and nftables rules that bring outward traffic to the daemon. This runs in init.

A sandbox has only a loopback device, and every address is routed to it. The rules take DNS queries
and the first packet (SYN) of each outward connection away, and give the daemon a copy. If the
daemon sends a SYN again with `ADMITTED` as its mark, the connection goes to the proxy's listener,
whatever its address. In the syntax of `nft`:

    chain arriving {
        type filter hook prerouting priority 0
        ip daddr OWN goto own
        meta l4proto tcp mark ADMITTED tproxy to 127.0.0.1:PROXY_PORT accept
        tcp flags & (syn | ack) == syn log group 1 drop
        udp dport 53 log group 1 drop
    }
    chain own {
        udp dport 53 socket transparent 0 accept    # The branch runs a name server of its own.
        udp dport 53 log group 1 drop               # resolv.conf names the host's local one.
    }
"""

import fcntl
import socket
import struct
from contextlib import ExitStack, suppress
from socket import AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, AddressFamily, inet_pton

from forkback.sandbox.linux.network.netlink import APPEND, CREATE, attribute, message, request

PROXY_PORT = 61080
"""On each sandbox's own loopback, above the ports that the kernel hands out."""
ADMITTED = 1
LOOPBACKS = {AF_INET: "127.0.0.1", AF_INET6: "::1"}
_SOURCES = {AF_INET: "192.0.0.2", AF_INET6: "fd66:6f72:6b62::2"}
"""Where outward connections come from. With no such address, `getaddrinfo` may find no others."""

_SET_INTERFACE_FLAGS, _UP, _NETFILTER = 0x8914, 1, 12
_TRANSPARENT = {AF_INET: (socket.IPPROTO_IP, 19), AF_INET6: (socket.IPPROTO_IPV6, 75)}
_NEW_ADDRESS, _NEW_ROUTE, _LOOPBACK_DEVICE, _NO_PROBING = 20, 24, 1, 2
_MAIN_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE = 254, 4, 254, 2
_BATCH_BEGIN, _BATCH_END, _NFTABLES, _BOTH_FAMILIES = 16, 17, 10, 1
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE, _CONFIGURE_LOG = 0xA00, 0xA03, 0xA06, 0x401
_LOG_GROUP, _BIND, _COPY_PACKETS, _LONGEST_PACKET = 1, 1, 2, 2048
_MARK, _FAMILY, _PROTOCOL = 3, 15, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_DROP, _ACCEPT, _GOTO = 0, 1, -4
_SYN, _ACK = 0x02, 0x10


def open_network(intercept: bool) -> list[socket.socket]:
    """Return the socket that receives the packets, and a listener for each address family.

    Without the rules, which need parts that a kernel may lack, there is only one listener.
    """
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if intercept:
        with suppress(OSError):
            return _intercept()
    return [_listen(AF_INET)]


def _intercept() -> list[socket.socket]:
    with ExitStack() as undo, socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as routing:
        packets = undo.enter_context(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER))
        request(packets, _SUBSCRIPTION)
        request(packets, _RULES)
        sockets = [packets, _route(routing, AF_INET)]
        with suppress(OSError):  # IPv6 may be turned off.
            sockets.append(_route(routing, AF_INET6))
        undo.pop_all()
    return sockets


def _listen(family: AddressFamily) -> socket.socket:
    return socket.create_server((LOOPBACKS[family], PROXY_PORT), family=family, backlog=256)


def _route(routing: socket.socket, family: AddressFamily) -> socket.socket:
    """Lead all addresses of a family to the loopback device, and return a listener for them."""
    request(routing, _ROUTES[family])
    listener = _listen(family)
    listener.setsockopt(*_TRANSPARENT[family], 1)
    return listener


def _routes(family: AddressFamily) -> bytes:
    source = inet_pton(family, _SOURCES[family])
    address = struct.pack("BBBBI", family, 8 * len(source), _NO_PROBING, 0, _LOOPBACK_DEVICE)
    route = struct.pack("B3xBBBB4x", family, _MAIN_TABLE, _STATIC, _HOST_SCOPE, _LOCAL_ROUTE)
    device, preferred_source = (
        attribute(4, struct.pack("I", _LOOPBACK_DEVICE)),
        attribute(7, source),
    )
    return message(_NEW_ADDRESS, CREATE, address, attribute(2, source)) + message(
        _NEW_ROUTE, CREATE, route, device, preferred_source
    )


def _rules() -> bytes:
    """The numbers of the attributes are those in <linux/netfilter/nf_tables.h>."""
    table, arriving, own = attribute(1, b"forkback\0"), b"arriving\0", b"own\0"
    prerouting = attribute(4, _number(1, 0), _number(2, 0)) + attribute(7, b"filter\0")

    def rule(chain: bytes, *expressions: bytes) -> bytes:
        return _change(_NEW_RULE, table, attribute(2, chain), attribute(4, *expressions))

    is_tcp = _meta(_PROTOCOL, bytes([IPPROTO_TCP]))
    is_dns = _meta(_PROTOCOL, bytes([IPPROTO_UDP])) + _field(_TRANSPORT_HEADER, 2, b"\0\x35")
    is_syn = is_tcp + _field(_TRANSPORT_HEADER, 13, bytes([_SYN]), mask=bytes([_SYN | _ACK]))
    is_admitted = is_tcp + _meta(_MARK, struct.pack("I", ADMITTED))
    has_socket = _expression("socket", _number(1, 0), _number(2, 1))
    log = _expression("log", attribute(1, struct.pack(">H", _LOG_GROUP)))
    to_daemon = log + _verdict(_DROP)
    own_prefixes = [
        (AF_INET, b"\x7f"),
        (AF_INET6, inet_pton(AF_INET6, "::1")),
        *((family, inet_pton(family, address)) for family, address in _SOURCES.items()),
    ]
    changes = [
        _change(_NEW_TABLE, table),
        _change(_NEW_CHAIN, table, attribute(3, own)),
        _change(_NEW_CHAIN, table, attribute(3, arriving), prerouting),
        *(rule(arriving, _goes_to(*prefix), _verdict(_GOTO, own)) for prefix in own_prefixes),
        *(rule(arriving, is_admitted, _to_listener(family)) for family in LOOPBACKS),
        rule(arriving, is_syn, to_daemon),
        rule(arriving, is_dns, to_daemon),
        rule(own, is_dns, has_socket, _verdict(_ACCEPT)),
        rule(own, is_dns, to_daemon),
    ]
    batch = struct.pack(">xxH", _NFTABLES)
    return b"".join([message(_BATCH_BEGIN, 0, batch), *changes, message(_BATCH_END, 0, batch)])


def _change(kind: int, *parts: bytes) -> bytes:
    return message(kind, CREATE | APPEND, struct.pack("B3x", _BOTH_FAMILIES), *parts)


def _goes_to(family: AddressFamily, prefix: bytes) -> bytes:
    destination = 16 if family == AF_INET else 24
    return _meta(_FAMILY, bytes([family])) + _field(_NETWORK_HEADER, destination, prefix)


def _to_listener(family: AddressFamily) -> bytes:
    address = _load(1, attribute(1, inet_pton(family, LOOPBACKS[family])))
    port = _load(2, attribute(1, struct.pack(">H", PROXY_PORT)))
    divert = _expression("tproxy", _number(1, family), _number(2, 1), _number(3, 2))
    return _meta(_FAMILY, bytes([family])) + address + port + divert + _verdict(_ACCEPT)


def _meta(key: int, value: bytes) -> bytes:
    """Match a fact about the packet."""
    return _expression("meta", _number(1, 1), _number(2, key)) + _equals(value)


def _field(header: int, offset: int, value: bytes, mask: bytes = b"") -> bytes:
    """Match bytes of one of the packet's headers."""
    place = _number(2, header), _number(3, offset), _number(4, len(value))
    read = _expression("payload", _number(1, 1), *place)
    if mask:
        operands = attribute(4, attribute(1, mask)), attribute(5, attribute(1, bytes(len(mask))))
        read += _expression(
            "bitwise", _number(1, 1), _number(2, 1), _number(3, len(mask)), *operands
        )
    return read + _equals(value)


def _equals(value: bytes) -> bytes:
    return _expression("cmp", _number(1, 1), _number(2, 0), attribute(3, attribute(1, value)))


def _verdict(code: int, chain: bytes = b"") -> bytes:
    return _load(0, attribute(2, _number(1, code), attribute(2, chain) if chain else b""))


def _load(register: int, data: bytes) -> bytes:
    return _expression("immediate", _number(1, register), attribute(2, data))


def _expression(name: str, *parts: bytes) -> bytes:
    return attribute(1, attribute(1, name.encode(), b"\0"), attribute(2, *parts))


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack(">i", value))


# These are built once, in the parent of all inits.
_RULES = _rules()
_ROUTES = {family: _routes(family) for family in LOOPBACKS}
_SUBSCRIPTION = message(
    _CONFIGURE_LOG,
    0,
    struct.pack(">xxH", _LOG_GROUP),
    attribute(1, bytes([_BIND])),
    attribute(2, struct.pack(">IBx", _LONGEST_PACKET, _COPY_PACKETS)),
    _number(5, 1),  # Each packet is sent at once, and not in a batch.
)
