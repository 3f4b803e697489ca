"""Rules for the network: which hosts a sandbox may reach, and which of them may be private.

A rule is `public`, or a target with an optional `:port`. A target is a name, `*.name`, an address
or a range such as `10.0.0.0/8`. `public/RULE` allows the rule's public addresses only. It is what
remains of a name when `public` is narrowed to it, since narrowing must not open a private address.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from forkback.errors import UsageError

PUBLIC = "public"
_CLOSED = [
    ip_network(each)
    for each in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
        *("172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "224.0.0.0/3"),
        *("::/96", "64:ff9b:1::/48", "fc00::/7", "fe80::/9", "ff00::/8"),
    )
]
_TRANSLATED = IPv6Network("64:ff9b::/96")
_NAME = re.compile(r"(\*\.)?([a-z0-9_-]+\.)*[a-z0-9_-]*[a-z][a-z0-9_-]*")
_WITH_PORT = re.compile(r"(?:\[(.+)\]|([^:]+))(?::(\d{1,5}))?")

_Range = IPv4Network | IPv6Network


class Rule(NamedTuple):
    target: str | _Range
    port: int | None = None
    public_only: bool = False

    def covers(self, target: str | _Range, port: int | None) -> bool:
        if self.port not in (None, port):
            return False
        if isinstance(self.target, str):
            is_below = isinstance(target, str) and target.endswith(self.target[1:])
            return self.target in ("*", target) or (self.target.startswith("*") and is_below)
        return (
            not isinstance(target, str) and target[0] in self.target and target[-1] in self.target
        )


@lru_cache(maxsize=256)
def parse(text: str) -> Rule:
    if text == PUBLIC:
        return Rule("*", public_only=True)
    if text.startswith(f"{PUBLIC}/"):
        return parse(text.removeprefix(f"{PUBLIC}/"))._replace(public_only=True)
    match = _WITH_PORT.fullmatch(text)
    host, port = (match[1] or match[2], match[3]) if match else (text, None)
    target = _target(host)
    is_sound = not isinstance(target, str) or (_NAME.fullmatch(target) and target != "none")
    if not is_sound or (port and not 0 < int(port) < 1 << 16):
        raise UsageError(
            f'{text[:80]!r} is not a host. The network is "none", "public", or hosts such as '
            "example.com, *.example.com, localhost:5432 and 10.0.0.0/8."
        )
    return Rule(target, int(port) if port else None)


def is_public(address: str) -> bool:
    plain = _target(address)
    return not isinstance(plain, str) and not _is_closed(plain)


def is_loopback(host: str) -> bool:
    """Whether a name or an address means the machine that uses it."""
    if isinstance(target := _target(host), str):
        return target.rpartition(".")[2] == "localhost"
    return target[0].is_loopback or target[-1].is_unspecified


def may_look_up(rules: Iterable[str], host: str, port: int | None) -> bool:
    """Whether any address of a host could be allowed, on this port or with None on any.

    A look-up alone can carry data out.
    """
    target = _target(host)
    return any(rule.covers(target, port or rule.port) for rule in map(parse, rules))


def allows(rules: Iterable[str], host: str, port: int, address: str, *, public: bool) -> bool:
    """Whether a connection to a host may go to one of its addresses."""
    return any(
        (public or not rule.public_only)
        and (rule.covers(_target(host), port) or rule.covers(_target(address), port))
        for rule in map(parse, rules)
    )


def narrow(present: Iterable[str], wanted: str) -> str | None:
    """The wanted rule as far as the present ones allow it, or None if they do not."""
    rule = parse(wanted)
    covering = [each for each in map(parse, present) if each.covers(rule.target, rule.port)]
    if not covering:
        return None
    if rule.public_only or any(not each.public_only for each in covering):
        return wanted
    if isinstance(rule.target, str):
        return None if is_loopback(rule.target) else f"{PUBLIC}/{wanted}"
    return None if _is_closed(rule.target) else f"{PUBLIC}/{wanted}"


def _is_closed(addresses: _Range) -> bool:
    return any(addresses.overlaps(each) for each in _CLOSED if each.version == addresses.version)


@lru_cache(maxsize=256)
def _target(host: str) -> str | _Range:
    """An IPv6 address that only wraps an IPv4 one is read as that."""
    with suppress(ValueError):
        address = ip_address(host.partition("%")[0])
        if isinstance(address, IPv6Address):
            translated = ip_address(int(address) % 2**32) if address in _TRANSLATED else None
            address = address.ipv4_mapped or address.sixtofour or translated or address
        return ip_network(address)
    with suppress(ValueError):
        return ip_network(host, strict=False)
    return host.lower().removesuffix(".")
