"""Finding all that some commits name, which is what `gc` must keep and what a push must send."""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY
from forkback.store.blocks import BLOCK_SIZE
from forkback.store.objects import split_listing
from forkback.trace.commit import Commit, inputs_of
from forkback.trace.history import History


class Kind(IntEnum):
    """It is part of a key, as a file may hold the very bytes of a directory or a commit.

    Remotes store these numbers, so they never change.
    """

    data = 0
    memory = 1
    listing = 2
    node = 3
    snapshot = 4
    commit = 5
    checkpoint = 6
    chunk_list = 7
    """On a remote it stands in for the `data` of the same id, and names the chunks of that."""

    @property
    def is_bulk(self) -> bool:
        """Whether it names nothing else."""
        return self <= Kind.memory


Key = tuple[Kind, bytes]


class Walk:
    """It leaves out any key for which `skips` is true, and does not look beneath that."""

    def __init__(
        self, store: Store, history: History, skips: Callable[[Key], bool] = lambda _: False
    ) -> None:
        self._store = store
        self._history = history
        self._skips = skips
        self.found: dict[Key, None] = {}
        """Each key comes after all that it names."""

    def add(self, keys: Iterable[Key]) -> None:
        pending = [(key, False) for key in keys]
        while pending:
            key, is_explored = pending.pop()
            if is_explored:
                self.found[key] = None
            elif not (key in self.found or key == (Kind.node, EMPTY) or self._skips(key)):
                pending.append((key, True))
                pending += ((each, False) for each in self._named_by(*key))

    def ids(self, kind: Kind) -> list[bytes]:
        return [key[1] for key in self.found if key[0] is kind]

    def _named_by(self, kind: Kind, key: bytes) -> Iterable[Key]:
        match kind:
            case Kind.listing:
                return ((Kind.data, each) for each in split_listing(self._store.objects.get(key)))
            case Kind.node:
                return self._in_node(key)
            case Kind.snapshot:
                return self._in_snapshot(key, self._store.as_recorded(key))
            case Kind.commit:
                return self._in_commit(self._history.commit(key.hex()))
        return ()

    def _in_commit(self, commit: Commit) -> Iterator[Key]:
        yield Kind.snapshot, commit.snapshot
        yield from (_content(*each) for each in inputs_of(commit))
        yield from ((Kind.commit, bytes.fromhex(parent)) for parent in commit.parents)

    def _in_snapshot(self, snapshot_id: bytes, snapshot: Snapshot) -> Iterator[Key]:
        for root in filter(None, (snapshot.workspace, snapshot.system, snapshot.origin.tree)):
            yield Kind.node, root.content
        for environment in filter(None, (each.environment for each in snapshot.processes)):
            yield Kind.data, environment

    def _in_node(self, node_id: bytes) -> Iterator[Key]:
        node = self._store.trees.node(node_id)
        if isinstance(node, tuple):
            yield from ((Kind.node, bucket) for bucket in node)
            return
        for entry in node.values():
            if entry.is_file:
                yield _content(entry.content, entry.size)
            elif entry.is_dir:
                yield Kind.node, entry.content


def _content(content_id: bytes, size: int) -> Key:
    return (Kind.data if size <= BLOCK_SIZE else Kind.listing), content_id
