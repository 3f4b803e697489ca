"""What a remote holds: packs that never change, and numbered records that say what is current."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta

from forkback.errors import ForkbackError
from forkback.repo.transfer.packs import PARALLEL, BadRemoteError, Id, PackName, Packs
from forkback.repo.transfer.places import Place, Url, open_place
from forkback.trace.events import Record
from forkback.trace.history import BRANCH_NAME

_MARKER = "forkback-remote"
_FORMAT_1, _FORMAT = b"1\n", b"2\n"
_MAX_RECORD = 16 << 20
_NUMBER = re.compile(r"[0-9]{12}")
_Value = TypeVar("_Value")

CommitId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
BranchName = Annotated[str, Meta(pattern=rf"\A{BRANCH_NAME.pattern}\Z")]


class Ref(Record, frozen=True):
    """Where a branch stands. Its subagents' branches travel with it."""

    name: BranchName
    head: CommitId
    packs: tuple[PackName, ...]
    """These packs, with those that they need, hold the whole branch."""
    subagents: dict[BranchName, CommitId] = {}  # noqa: RUF012
    checkpoint: Id | None = msgspec.field(default=None, name="image")
    """The id of the manifest of the head's process checkpoint."""
    progress: bytes = b""
    """What a worker needs to take over from another."""


class Register(Generic[_Value]):
    """A value that machines share. Each version is a new file, which only one writer can make."""

    def __init__(self, place: Place, folder: str, kind: type[_Value]) -> None:
        self._place = place
        self._folder = folder
        self._decoder = msgspec.msgpack.Decoder(tuple[bytes, kind])  # type: ignore[valid-type]
        self._version = 0
        self.value: _Value | None = None
        """The value as it was last read or written."""

    def read(self) -> _Value | None:
        if self._version:
            while self._load(self._version + 1):
                pass
        elif numbers := [*filter(_NUMBER.fullmatch, self._place.sizes(self._folder))]:
            self._load(int(max(numbers)))
        return self.value

    def swap(self, value: _Value) -> bool:
        """Set the value, unless someone else has set it since it was last read here."""
        # The random bytes let a retried write recognise that its first try succeeded.
        data = msgspec.msgpack.encode((os.urandom(8), value))
        key = self._key(self._version + 1)
        if not self._place.write(key, data, replace=False):
            if (found := self._place.read(key, 0, _MAX_RECORD)) is None:
                raise BadRemoteError(self._place.url, f"{key} cannot be read")
            if found != data:
                return False
        self._version, self.value = self._version + 1, value
        return True

    def _load(self, version: int) -> bool:
        if (data := self._place.read(key := self._key(version), 0, _MAX_RECORD)) is None:
            return False
        try:
            _, self.value = self._decoder.decode(data)
        except (ValueError, RecursionError):
            raise BadRemoteError(self._place.url, f"{key} is damaged") from None
        self._version = version
        return True

    def _key(self, version: int) -> str:
        return f"{self._folder}/{version:012}"


class Remote:
    def __init__(self, url: Url, *, create: bool) -> None:
        self._place = open_place(url)
        self.url = self._place.url
        self.packs = Packs(self._place)
        found = self._place.read(_MARKER, 0, 64)
        if found is None and not create:
            raise ForkbackError(f"Nothing was pushed to {self.url}. Check the URL.")
        if found not in (None, _FORMAT_1, _FORMAT):
            raise ForkbackError(f"{self.url} has a newer format. Upgrade Forkback.")
        self._format = found

    def prepare(self) -> None:
        """Call it before the first write. It upgrades a remote of format 1, by its marker alone."""
        if self._format == _FORMAT:
            return
        writes = (self._place.write("probe", _FORMAT, replace=False) for _ in range(2))
        if self._format is None and all(writes):
            raise ForkbackError(
                f"{self.url} ignores If-None-Match, so one push could overwrite another. "
                "Use a store that has conditional writes."
            )
        self._place.write(_MARKER, _FORMAT, replace=True)
        self._format = _FORMAT

    def register(self, topic: str, name: str, kind: type[_Value]) -> Register[_Value]:
        return Register(self._place, f"{topic}/{sha256(name.encode()).hexdigest()[:32]}", kind)

    def branch(self, name: str) -> Register[Ref]:
        return self.register("branches", name, Ref)

    def branches(self) -> list[Ref]:
        def read(folder: str) -> Ref | None:
            return Register(self._place, f"branches/{folder}", Ref).read()

        folders = {key.partition("/")[0] for key in self._place.sizes("branches") if "/" in key}
        with ThreadPoolExecutor(PARALLEL) as pool:
            return sorted(filter(None, pool.map(read, folders)), key=lambda ref: ref.name)
