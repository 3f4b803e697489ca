"""Reads the IP packets that the rules take away, and makes the packets that answer them."""

import socket
import struct
from collections.abc import Iterator
from socket import AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP
from typing import NamedTuple

from forkback.sandbox.indexes import Address
from forkback.sandbox.linux.network import netlink

_LOGGED_PACKET, _PAYLOAD = 0x400, 9
_HEADER_SIZES = {IPPROTO_TCP: 20, IPPROTO_UDP: 8}
_CHECKSUM_AT = {IPPROTO_TCP: 16, IPPROTO_UDP: 6}
_RESET_AND_ACK, _HOPS = 0x14, 64


class Packet(NamedTuple):
    source: bytes
    destination: bytes
    protocol: int
    segment: bytes
    """The TCP or UDP header, and the data."""

    @property
    def family(self) -> socket.AddressFamily:
        return AF_INET if len(self.source) == 4 else AF_INET6

    @property
    def ends(self) -> tuple[Address, Address]:
        """Where it comes from, and where it is going."""
        source_port, port = struct.unpack_from(">HH", self.segment)
        source, address = (socket.inet_ntop(self.family, raw) for raw in self[:2])
        return (source, source_port), (address, port)

    @property
    def datagram(self) -> bytes:
        return self.segment[_HEADER_SIZES[IPPROTO_UDP] :]

    def reply(self, datagram: bytes) -> "Packet":
        return self._back(
            struct.pack(">H2x", _HEADER_SIZES[IPPROTO_UDP] + len(datagram)) + datagram
        )

    def reset(self) -> "Packet":
        """The answer to a SYN that makes `connect` fail with "Connection refused"."""
        acknowledged = (int.from_bytes(self.segment[4:8]) + 1) % 2**32
        header_words = _HEADER_SIZES[IPPROTO_TCP] // 4
        return self._back(struct.pack(">4xIBB6x", acknowledged, header_words << 4, _RESET_AND_ACK))

    def encode(self) -> bytes:
        """The checksum is always made anew, as the loopback device leaves it unfinished."""
        addresses, size, at = self.source + self.destination, len(self.segment), self._checksum_at
        before, after = self.segment[:at], self.segment[at + 2 :]
        checksum = _checksum(addresses + struct.pack(">HH", self.protocol, size) + before + after)
        if self.family == AF_INET:  # The kernel fills in this header's length and checksum.
            header = struct.pack(">B7xBB2x", 0x45, _HOPS, self.protocol)
        else:
            header = struct.pack(">B3xHBB", 0x60, size, self.protocol, _HOPS)
        return header + addresses + before + checksum + after

    @property
    def _checksum_at(self) -> int:
        return _CHECKSUM_AT[self.protocol]

    def _back(self, after_ports: bytes) -> "Packet":
        ports = self.segment[2:4] + self.segment[:2]
        return Packet(self.destination, self.source, self.protocol, ports + after_ports)


def logged(data: bytes) -> Iterator[Packet]:
    """The TCP and UDP packets in a datagram from netfilter's log."""
    for kind, body in netlink.bodies(data):
        if kind == _LOGGED_PACKET and (raw := dict(netlink.attributes(body[4:])).get(_PAYLOAD)):
            if raw[0] >> 4 == 4:
                packet = Packet(raw[12:16], raw[16:20], raw[9], raw[4 * (raw[0] & 15) :])
            else:
                packet = Packet(raw[8:24], raw[24:40], raw[6], raw[40:])
            if packet.protocol in _HEADER_SIZES:
                yield packet


def _checksum(data: bytes) -> bytes:
    """The sum of 16-bit words with the carries added back is their remainder by 0xFFFF."""
    return (0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF).to_bytes(2)
