"""Fetching what a ref names into the store. It moves no branch and runs nothing."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from hashlib import sha256
from itertools import filterfalse
from typing import NamedTuple

import msgspec

from forkback import settings
from forkback.errors import ForkbackError
from forkback.repo.core import Core
from forkback.repo.transfer.inspection import Inspection, RefusedError
from forkback.repo.transfer.moving import Mover
from forkback.repo.transfer.packs import Item
from forkback.repo.transfer.remote import Ref, Remote
from forkback.snapshot import snapshot
from forkback.snapshot.checkpoints import KEY_SIZE, Checkpoints, Manifest
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.walk import Key, Kind
from forkback.store import chunks
from forkback.store.objects import Batch
from forkback.trace.commit import Commit, decode
from forkback.trace.history import check_branch_name, subagent_prefix

_STRUCTURE_KEPT = 128 << 20
_FLUSH_SIZE = 32 << 20


class _Arrival(NamedTuple):
    commit: Commit
    item: Item


class Incoming:
    def __init__(self, core: Core, remote: Remote, *, trust: bool) -> None:
        self._core = core
        self._store = core.store
        self._history = core.history
        self._remote = remote
        self._trust = trust
        self._near: dict[Key, bytes] = {}
        self._near_size = 0

    def fetch(self, ref: Ref) -> int:
        """Give the number of new commits. The caller holds a pin until a branch names them."""
        try:
            if not all(name.startswith(subagent_prefix(ref.name)) for name in ref.subagents):
                raise RefusedError("it names branches that are not its own")
            arrivals = self._new_commits([*ref.subagents.values(), ref.head])
            with self._store.objects.batch() as batch:
                snapshots = self._inspect(arrivals, batch)
            self._admit(arrivals, snapshots)
            if ref.checkpoint and self._trust:
                self._fetch_checkpoint(self._history.commit(ref.head), ref.checkpoint)
        except (RefusedError, ValueError, RecursionError) as error:
            raise ForkbackError(
                f"Refused {ref.name} from {self._remote.url}: {str(error).rstrip('.')[:400]}. "
                "No branch was changed."
            ) from None
        return len(arrivals)

    def _new_commits(self, heads: list[str]) -> list[_Arrival]:
        """Read the commits that the store lacks, and give each after its parents."""
        seen: dict[str, _Arrival] = {}
        ordered: dict[str, _Arrival] = {}
        pending, room = heads, settings.MAX_BYTES.read()
        while pending:
            if (commit_id := pending[-1]) in seen:
                ordered.setdefault(commit_id, seen[pending.pop()])
            elif commit_id in self._history:
                pending.pop()
            else:
                item = self._read((Kind.commit, bytes.fromhex(commit_id)))
                if (room := room - len(item.data)) < 0:
                    raise RefusedError("its history is larger than FORKBACK_MAX_BYTES")
                check_branch_name(item.writer)
                seen[commit_id] = _Arrival(decode(item.key[1], item.data), item)
                pending += seen[commit_id].commit.parents
        return list(ordered.values())

    def _inspect(self, arrivals: list[_Arrival], batch: Batch) -> dict[bytes, bytes]:
        """Store what the new snapshots name, and give them as they were recorded."""
        objects = self._store.objects

        def load(key: Key) -> bytes:
            if key[1] in objects:
                return objects.get(key[1])
            batch.put(data := self._read(key).data)
            return data

        inspection = Inspection(load, trust=self._trust)
        bodies: dict[bytes, bytes] = {}
        snapshot_of = {commit.id: commit.snapshot for commit, _ in arrivals}
        for commit, _ in arrivals:
            inspection.commit(commit)
            before = [
                snapshot_of.get(each) or self._history.commit(each).snapshot
                for each in commit.parents
            ]
            if commit.snapshot in before or commit.snapshot in bodies:
                continue
            if commit.snapshot in objects and commit.snapshot in self._snapshots_here:
                continue
            passed = Snapshot()
            for old in before[:1]:
                passed = snapshot.decode(bodies.get(old) or objects.get(old))
            bodies[commit.snapshot] = self._read((Kind.snapshot, commit.snapshot)).data
            inspection.snapshot(snapshot.decode(bodies[commit.snapshot]), passed)
        self._fetch_data(inspection.data, batch)
        return bodies

    @cached_property
    def _snapshots_here(self) -> set[bytes]:
        """These have passed inspection. Another object may have come as the content of a file."""
        return self._history.snapshots()

    def _fetch_data(self, sizes: dict[bytes, int | None], batch: Batch) -> None:
        def check(object_id: bytes, size: int) -> None:
            if sizes[object_id] not in (None, size):
                raise RefusedError("a file has a wrong size")

        objects, whole, cut = self._store.objects, [], {}
        for object_id in sizes:
            if (size := objects.size(object_id)) is not None:
                check(object_id, size)
            elif self._remote.packs.holder(key := (Kind.chunk_list, object_id)):
                cut[object_id] = chunks.decode(self._read(key).data)
            else:
                whole.append(object_id)
        for object_id, size in self._download(whole, batch):
            check(object_id, size)
        chunk_ids = {extent.chunk_id for extents in cut.values() for extent in extents}
        for _, size in self._download(filterfalse(objects.is_whole, chunk_ids), batch):
            if size > chunks.LARGEST_CHUNK:
                raise RefusedError("a chunk of a file is too large")
        for block_id, extents in cut.items():
            check(block_id, len(block := objects.assemble(extents)))
            if not extents or sha256(block).digest() != block_id:
                raise RefusedError("the chunks of a file do not match its hash")
            batch.put_chunk_list(block_id, extents)

    def _download(self, object_ids: Iterable[bytes], batch: Batch) -> Iterator[tuple[bytes, int]]:
        """Store objects, and give the id and the size of each before it is stored."""
        unflushed = 0
        for (_, object_id), data, _ in self._remote.packs.read(
            (Kind.data, object_id) for object_id in object_ids
        ):
            yield object_id, len(data)
            batch.put(data)
            if (unflushed := unflushed + len(data)) >= _FLUSH_SIZE:
                batch.flush()  # A pull that is cut short then need not begin again.
                unflushed = 0
        batch.flush()

    def _admit(self, arrivals: list[_Arrival], snapshots: dict[bytes, bytes]) -> None:
        mover = Mover(self._core, trust=self._trust)
        known = {*snapshots, *(commit.snapshot for commit, _ in arrivals)}
        known |= {
            self._history.commit(parent).snapshot
            for commit, _ in arrivals
            for parent in commit.parents
            if parent in self._history
        }
        views = {key: mover.view(snapshot.decode(body), known) for key, body in snapshots.items()}
        with self._store.database.transaction(), self._store.objects.batch() as batch:
            self._store.set_views(views)
            for body in snapshots.values():
                batch.put(body, inline=True)
            for commit, item in arrivals:
                self._history.add_pulled(commit, item.data, item.writer)

    def _fetch_checkpoint(self, head: Commit, manifest_id: bytes) -> None:
        checkpoints, key = Checkpoints(self._store), self._store.snapshot(head.snapshot).checkpoint
        if key is None or len(key) < KEY_SIZE or key in checkpoints:
            return
        manifest = msgspec.msgpack.decode(
            self._read((Kind.checkpoint, manifest_id)).data, type=Manifest
        )
        if not all(name.strip(".") and "/" not in name and name.isprintable() for name in manifest):
            raise RefusedError("its checkpoint is malformed")
        lacking = [(Kind.memory, each) for each in checkpoints.lacking(manifest)]
        room = settings.CHECKPOINT_BUDGET.read()
        for item in self._remote.packs.read(lacking):
            if (room := room - len(item.data)) < 0:
                checkpoints.mark_lost(key, "it is larger than FORKBACK_IMAGE_BUDGET")
                return
            checkpoints.add_chunk(item.key[1], item.data)
        checkpoints.add(key, manifest)

    def _read(self, key: Key) -> Item:
        if key not in self._near:
            if self._near_size > _STRUCTURE_KEPT:
                self._near, self._near_size = {}, 0
            near = self._remote.packs.structure_near(key)
            self._near |= near
            self._near_size += sum(map(len, near.values()))
        return self._remote.packs.unpack((key, self._near[key]))
