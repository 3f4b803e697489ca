"""What the driver and the daemon share, besides the protocol's own types."""

import msgspec
from msgspec import Struct

from forkback.notices import as_text
from forkback.sandbox.protocol import Captured
from forkback.snapshot.store import Store
from forkback.store.database import Notes

_decode = msgspec.msgpack.Decoder(tuple[bytes, Captured]).decode


class Context(Struct, frozen=True):
    """The caller's settings. They come with each request, as a daemon outlives its callers."""

    pid: int
    variables: dict[str, str]
    proxies: dict[str, str]
    umask: int
    criu: str | None
    checkpoint_budget: float
    park_after: float
    strict: bool


class Unsaved:
    """What a sandbox captured when it went away with no caller there. The next step commits it."""

    def __init__(self, store: Store) -> None:
        self._notes = Notes(store.database, "unsaved")

    def get(self, name: str, at: bytes) -> Captured | None:
        record = self._notes.get(name.encode())
        since, captured = _decode(record) if record else (None, None)
        return captured if since == at else None

    def put(self, name: str, at: bytes, captured: Captured) -> None:
        self._notes.update(
            {name.encode(): msgspec.msgpack.encode((at, captured), enc_hook=as_text)}
        )

    def remove(self, name: str) -> None:
        if self._notes.get(name.encode()):
            self._notes.remove([name.encode()])

    def snapshots(self) -> set[bytes]:
        return {_decode(record)[1].snapshot for record in self._notes.all().values()}
