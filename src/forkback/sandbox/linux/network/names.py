"""Which name an address stands for, so that a connection can be checked and logged by name."""

import os
import threading
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from ipaddress import IPv4Network, ip_address
from itertools import count

from forkback.store.database import Database
from forkback.store.tables import Table

_STAND_INS = IPv4Network("240.0.0.0/5")
"""These are reserved, so they hide no address on the internet."""


class Names:
    """Gives each name an address of its own, where many names may share a real one.

    A restored process may remember an address, so the store keeps them all, for all its branches.
    """

    def __init__(self, database: Database) -> None:
        self._by_address: Table[str, str] = Table(database, "host_names", str)
        self._lock = threading.Lock()

    def stand_in(self, name: str) -> str:
        """It comes from the name's hash, so that another store nearly always gives the same one."""
        start = int.from_bytes(sha256(name.encode()).digest())
        addresses = (str(_STAND_INS[number % _STAND_INS.num_addresses]) for number in count(start))
        with self._lock:
            free = next(each for each in addresses if self._by_address.get(each) in (None, name))
            if free not in self._by_address:
                self._by_address.update({free: name})
        return free

    def of(self, address: str) -> list[str]:
        """The ways to name an address. A program that finds it in /etc/hosts sends no query."""
        if name := self._by_address.get(address):
            return [name]
        return [*hosts_file().get(address, ()), address]


def hosts_file() -> dict[str, list[str]]:
    """The names of each address in the host's /etc/hosts."""
    with suppress(OSError):
        return _read_hosts(os.stat("/etc/hosts").st_mtime_ns)
    return {}


def search_domains() -> list[str]:
    """The endings that a resolver tries on each name."""
    with suppress(OSError):
        lines = _words("/etc/resolv.conf")
        return [word for key, *rest in lines if key in ("search", "domain") for word in rest]
    return []


@lru_cache(maxsize=1)
def _read_hosts(_version: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for address, *aliases in _words("/etc/hosts"):
        with suppress(ValueError):
            names.setdefault(str(ip_address(address)), []).extend(aliases)
    return names


def _words(path: str) -> list[list[str]]:
    with open(path, errors="replace") as file:
        return [words for line in file if (words := line.partition("#")[0].lower().split())]
