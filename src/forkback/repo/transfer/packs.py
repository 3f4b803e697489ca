"""The items of a remote, in files of many. Each begins with an index, which its name hashes.

An item is written after all that it names. So whoever finds one need not look beneath it.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from forkback.errors import ForkbackError
from forkback.repo.transfer.places import Place
from forkback.snapshot.walk import Key, Kind
from forkback.store.compression import compress, expand
from forkback.store.database import Database
from forkback.store.tables import Table

PARALLEL = 8
PACK_SIZE = 16 << 20
MAX_ITEM = 256 << 20
_MAX_ITEMS = 50_000
_NAME = r"\A[0-9a-f]{64}-[1-9][0-9]{0,6}\Z"

Id = Annotated[bytes, Meta(min_length=32, max_length=32)]
PackName = Annotated[str, Meta(pattern=_NAME)]
"""A pack is named by the hash of its index and the length of that index."""


def cached_indexes(database: Database) -> Table[str, bytes]:
    """The indexes that were fetched before, by the names of their packs."""
    return Table(database, "remote_indexes", bytes)


class Item(NamedTuple):
    key: Key
    data: bytes
    writer: str = ""
    """For a commit, the branch on which it was written."""


class BadRemoteError(ForkbackError):
    """Raised with the remote's URL and what is wrong there."""

    def __str__(self) -> str:
        url, problem = self.args
        return (
            f"Cannot use what is at {url}: {problem}. No branch was changed. "
            "Remove any file that is named here, and push again from where the branch is whole."
        )


class _Index(Struct, array_like=True):
    needs: list[PackName]
    items: list[tuple[Kind, Id, Annotated[int, Meta(ge=1, le=MAX_ITEM + 1)], str]]
    """The kind, the id, the stored length and the writer of each item."""


class _Spot(NamedTuple):
    pack: str
    start: int
    end: int
    writer: str


class Packs:
    """The packs of a remote that have been surveyed, followed or written. Threads may share it."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._indexes: dict[str, _Index] = {}
        self._spots: dict[Key, _Spot] = {}
        self._lock = threading.Lock()

    def has(self, name: str) -> bool:
        return name in self._indexes

    def holder(self, key: Key) -> str | None:
        spot = self._spots.get(key)
        return spot.pack if spot else None

    def survey(self, database: Database) -> None:
        """Learn of every pack that is whole, unless it needs a pack that is not."""
        sizes = {
            name: size for name, size in self._place.sizes("packs").items() if re.match(_NAME, name)
        }
        cache = cached_indexes(database)
        heads = cache.all()
        new = self._fetch_indexes(sizes.keys() - heads.keys())
        cache.update(new)
        heads |= new
        indexes = {name: self._decode(name, heads[name]) for name in sizes.keys() & heads.keys()}
        whole = {name: each for name, each in indexes.items() if _end(name, each) == sizes[name]}
        users = defaultdict(list)
        for name, index in whole.items():
            for need in index.needs:
                users[need].append(name)
        broken = list(users.keys() - whole.keys())
        while broken:
            broken += (user for user in users[broken.pop()] if whole.pop(user, None))
        self._learn(whole)

    def follow(self, names: Iterable[str]) -> None:
        """Learn of these packs and of all that they need, whatever else the remote holds."""
        found: dict[str, _Index] = {}
        while wanted := {name for name in names if not (name in self._indexes or name in found)}:
            heads = self._fetch_indexes(wanted)
            if lost := wanted - heads.keys():
                raise BadRemoteError(self._place.url, f"packs/{min(lost)} is missing or damaged")
            found |= {name: self._decode(name, data) for name, data in heads.items()}
            names = [need for name in wanted for need in found[name].needs]
        self._learn(found)

    def write(self, items: Iterable[Item], needs: Collection[str]) -> int:
        """Send items in order, and give the bytes sent. `needs` holds all else that they name."""
        needs, sent = set(needs), 0
        for group in _grouped(items):
            is_bulk = all(item.key[0].is_bulk for item in group)
            entries = [(*item.key, len(item.data), item.writer) for item in group]
            index = _Index([] if is_bulk else sorted(needs), entries)
            head = msgspec.msgpack.encode(index)
            name = f"{sha256(head).hexdigest()}-{len(head)}"
            data = b"".join([head, *(item.data for item in group)])
            self._place.write(f"packs/{name}", data, replace=True)
            self._learn({name: index})
            needs, sent = needs | {name} if is_bulk else {name}, sent + len(data)
        return sent

    def read(self, keys: Iterable[Key]) -> Iterator[Item]:
        """Fetch items in no particular order, and check each against its hash."""
        by_pack = defaultdict(list)
        for key in keys:
            by_pack[self._spot(key).pack].append(key)
        groups = list(by_pack.values())
        with ThreadPoolExecutor(PARALLEL) as pool:
            for first in range(0, len(groups), PARALLEL):
                for stored in pool.map(self._stored, groups[first : first + PARALLEL]):
                    yield from map(self.unpack, stored.items())

    def structure_near(self, key: Key) -> dict[Key, bytes]:
        """Fetch an item for `unpack`, with all others of its pack that are not bulk data."""
        with self._lock:
            items = self._indexes[self._spot(key).pack].items
        keys = [(kind, item_id) for kind, item_id, _, _ in items if not kind.is_bulk]
        return self._stored([key, *keys])

    def unpack(self, stored: tuple[Key, bytes]) -> Item:
        key, data = stored
        spot = self._spots[key]
        data = expand(data[:1], data[1:], MAX_ITEM)
        # A chunk list has its block's id, which can only be checked once the chunks are here.
        if key[0] is not Kind.chunk_list and sha256(data).digest() != key[1]:
            raise BadRemoteError(self._place.url, f"packs/{spot.pack} does not match its hashes")
        return Item(key, data, spot.writer)

    def _stored(self, keys: list[Key]) -> dict[Key, bytes]:
        """Fetch, with one request, the items that lie in the same pack as the first."""
        pack = self._spots[keys[0]].pack
        spots = {key: spot for key in keys if (spot := self._spots[key]).pack == pack}
        start = min(spot.start for spot in spots.values())
        length = max(spot.end for spot in spots.values()) - start
        data = self._place.read(f"packs/{pack}", start, length) or b""
        return {key: data[spot.start - start : spot.end - start] for key, spot in spots.items()}

    def _spot(self, key: Key) -> _Spot:
        if key not in self._spots:
            raise BadRemoteError(self._place.url, f"{key[0].name} {key[1].hex()[:10]} is missing")
        return self._spots[key]

    def _fetch_indexes(self, names: Collection[str]) -> dict[str, bytes]:
        """Fetch indexes, leaving out any that is missing or does not match its name."""

        def fetch(name: str) -> bytes:
            return self._place.read(f"packs/{name}", 0, _start(name)) or b""

        with ThreadPoolExecutor(PARALLEL) as pool:
            heads = zip(names, pool.map(fetch, names), strict=True)
            return {name: data for name, data in heads if sha256(data).hexdigest() == name[:64]}

    def _decode(self, name: str, data: bytes) -> _Index:
        try:
            index = msgspec.msgpack.decode(data, type=_Index)
        except ValueError as error:
            raise BadRemoteError(self._place.url, f"packs/{name} is malformed ({error})") from None
        if _end(name, index) > _start(name) + PACK_SIZE + MAX_ITEM + 1:
            raise BadRemoteError(self._place.url, f"packs/{name} is larger than any pack can be")
        return index

    def _learn(self, indexes: dict[str, _Index]) -> None:
        spots = {}
        for name, index in indexes.items():
            start = _start(name)
            for kind, item_id, length, writer in index.items:
                spots[kind, item_id] = _Spot(name, start, start := start + length, writer)
        with self._lock:
            self._spots.update({key: each for key, each in spots.items() if key not in self._spots})
            self._indexes |= indexes


def _start(name: str) -> int:
    return int(name[65:])


def _end(name: str, index: _Index) -> int:
    return _start(name) + sum(item[2] for item in index.items)


def _grouped(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Compress items, and give them a pack's worth at a time."""
    group: list[Item] = []
    size = 0
    for item in items:
        if len(item.data) > MAX_ITEM:
            raise ForkbackError(f"A step of over {MAX_ITEM >> 20} MB cannot be pushed. Revert it.")
        group.append(item._replace(data=b"".join(compress(item.data))))
        size += len(group[-1].data)
        if size >= PACK_SIZE or len(group) == _MAX_ITEMS:
            yield group
            group, size = [], 0
    if group:
        yield group
