"""Decides where a sandbox may connect to, and connects there and nowhere else."""

import socket
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from forkback.sandbox.indexes import Address
from forkback.trace import hosts

_PATIENCE = 30.0
_LOOPBACK = ("localhost", "127.0.0.1")


class RefusedError(Exception):
    pass


class NetworkPolicy(NamedTuple):
    rules: tuple[str, ...] = (hosts.PUBLIC,)
    indexes: Collection[Address] = ()
    """These count as public."""
    models: tuple[str, ...] = ()
    """Further rules, for the model of a wrapped agent. A call to it is no effect to be logged."""

    @property
    def why_not_named(self) -> str:
        if self.rules:
            return "it is not among the hosts that this branch may reach"
        return "this branch has no network"

    def may_look_up(self, host: str, port: int | None = None) -> bool:
        return hosts.may_look_up(self.rules + self.models, host, port)

    def is_model(self, host: str, port: int) -> bool:
        return hosts.may_look_up(self.models, host, port)

    def addresses(self, host: str, port: int) -> list[str]:
        """Those of a host's addresses that are allowed. With none, it raises `RefusedError`."""
        if not self.may_look_up(host, port):
            raise RefusedError(self.why_not_named)
        found = [str(each[4][0]) for each in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)]
        if allowed := [address for address in found if self.allows(host, port, address)]:
            return allowed
        raise RefusedError("private addresses and this machine's own are closed unless named")

    def connect(self, host: str, port: int) -> socket.socket:
        """By the address that was checked, as a second look-up could give another."""
        *others, last = self.addresses(host, port)
        for address in others:
            with suppress(OSError):
                return socket.create_connection((address, port), _PATIENCE)
        return socket.create_connection((last, port), _PATIENCE)

    def named(self) -> set[tuple[str, int | None]]:
        """The targets that may be private, each with its port if it has one."""
        rules = (
            rule for rule in map(hosts.parse, self.rules + self.models) if not rule.public_only
        )
        named = {(str(rule.target).removesuffix("/32"), rule.port) for rule in rules}
        return named | {index for index in self.indexes if self.may_look_up(*index)}

    def loopback_ports(self) -> set[Address]:
        """The allowed ports of the host's loopback that have been named one by one."""
        return {(host, port) for host, port in self.named() if port and host in _LOOPBACK}

    def allows(self, host: str, port: int, address: str) -> bool:
        is_index = (host, port) in self.indexes
        public = is_index or (hosts.is_public(address) and not _is_own(address))
        return hosts.allows(self.rules + self.models, host, port, address, public=public)


def _is_own(address: str) -> bool:
    """A public address of this machine leads past its firewall. Binding sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((address, 0))
        return True
    return False
