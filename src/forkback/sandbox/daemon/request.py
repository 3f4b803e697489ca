"""What the driver and the daemon share, besides the protocol's own types."""

from msgspec import Struct

from forkback.sandbox.protocol import Captured
from forkback.snapshot.store import Store
from forkback.store.tables import Table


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
        self._captures: Table[str, tuple[bytes, Captured]] = Table(
            store.database, "unsaved_captures", tuple[bytes, Captured]
        )

    def get(self, name: str, at: bytes) -> Captured | None:
        since, captured = self._captures.get(name) or (None, None)
        return captured if since == at else None

    def put(self, name: str, at: bytes, captured: Captured) -> None:
        self._captures.update({name: (at, captured)})

    def remove(self, name: str) -> None:
        if name in self._captures:  # Every step comes here, and a read is cheaper than a write.
            self._captures.remove([name])

    def snapshots(self) -> set[bytes]:
        return {captured.snapshot for _, captured in self._captures.all().values()}
