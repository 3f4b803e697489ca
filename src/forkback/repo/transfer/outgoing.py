"""What a remote lacks of some branches, and sending it."""

import time
from collections.abc import Iterator
from hashlib import sha256
from itertools import filterfalse, takewhile

import msgspec

from forkback.notices import Notice
from forkback.repo.core import Core
from forkback.repo.transfer.packs import Item
from forkback.repo.transfer.remote import Ref, Remote
from forkback.snapshot.checkpoints import Checkpoints, Manifest, chunks_in
from forkback.snapshot.walk import Key, Kind, Walk
from forkback.store import chunks
from forkback.trace.commit import Commit
from forkback.trace.conversation import ModelSaid, SubagentStarted, paused_subagents
from forkback.trace.history import History, subagent_prefix

_CHECKPOINT_PATIENCE = 30.0


def subagents_of(history: History, name: str) -> dict[str, str]:
    """The heads of the branches that a branch's `task` calls made."""
    beneath = history.tips(prefix=subagent_prefix(name))
    return {
        each: tip.head for each, tip in beneath.items() if _is_subagent(history, each, tip.head)
    }


def _is_subagent(history: History, name: str, head: str) -> bool:
    for commit in history.ancestry(history.commit(head)):
        if history.written_on(commit) != name:
            break
        if isinstance(commit.event, SubagentStarted):
            return True
    return False


def _waiting_elsewhere(history: History, head: Commit, carried: dict[str, str]) -> list[str]:
    """Find paused subagents that wait on other branches, as a fork's do on its origin's."""
    turn = takewhile(lambda each: not isinstance(each.event, ModelSaid), history.ancestry(head))
    return [
        each
        for commit in turn
        for each in paused_subagents(commit.event)
        if each in history and not any(history.descends(tip, each) for tip in carried.values())
    ]


def _commit_keys(head: str, subagents: dict[str, str]) -> list[Key]:
    return [(Kind.commit, bytes.fromhex(each)) for each in (head, *subagents.values())]


class Outgoing:
    """Plans and sends one push. Its user holds a pin from the first `add` until `send` ends."""

    def __init__(self, core: Core, remote: Remote) -> None:
        self._store = core.store
        self._history = core.history
        self._checkpoints = Checkpoints(core.store)
        self._remote = remote
        self._missing = Walk(core.store, core.history, skips=self._is_there)
        self._needs: set[str] = set()
        self._manifests: dict[bytes, bytes] = {}
        self.with_memory: list[Commit] = []
        self.notices: list[Notice] = []

    @property
    def commits(self) -> list[Commit]:
        """The commits that the remote lacks, each after its parents."""
        return [self._history.commit(key.hex()) for key in self._missing.ids(Kind.commit)]

    def add(self, name: str, head: Commit, *, memory: bool) -> Ref:
        """Plan to send a branch. `complete` then makes its ref fit to publish."""
        subagents = subagents_of(self._history, name)
        for each in _waiting_elsewhere(self._history, head, subagents):
            subagents[f"{subagent_prefix(name)}paused-{each[:8]}"] = each
        self._missing.add(_commit_keys(head.id, subagents))
        return Ref(
            name, head.id, (), subagents, self._add_checkpoint(name, head) if memory else None
        )

    def send(self) -> int:
        """Send what was planned, and give the number of bytes."""
        self._remote.prepare()
        keys = sorted(dict.fromkeys(self._as_sent()), key=lambda key: not key[0].is_bulk)
        return self._remote.packs.write(map(self._item, keys), self._needs)

    def complete(self, ref: Ref) -> Ref:
        keys = _commit_keys(ref.head, ref.subagents)
        keys += [(Kind.checkpoint, ref.checkpoint)] if ref.checkpoint else []
        packs = filter(None, map(self._remote.packs.holder, keys))
        return msgspec.structs.replace(ref, packs=tuple(sorted(set(packs))))

    def _is_held(self, key: Key) -> bool:
        """Whether the remote has an item. If so, what is sent now depends on the pack it is in."""
        if pack := self._remote.packs.holder(key):
            self._needs.add(pack)
        return bool(pack)

    def _is_there(self, key: Key) -> bool:
        forms = (key, (Kind.chunk_list, key[1])) if key[0] is Kind.data else (key,)
        return any(map(self._is_held, forms))

    def _as_sent(self) -> Iterator[Key]:
        """A block that is cut here travels as its chunks, most of which the remote may have."""
        for kind, key in self._missing.found:
            extents = self._store.objects.chunk_list(key) if kind is Kind.data else []
            yield from filterfalse(self._is_held, ((Kind.data, each.chunk_id) for each in extents))
            yield (Kind.chunk_list if extents else kind), key

    def _add_checkpoint(self, name: str, head: Commit) -> bytes | None:
        if not (key := self._store.as_recorded(head.snapshot).checkpoint):
            return None
        if (manifest := self._finished_checkpoint(key)) is None:
            reason = self._checkpoints.why_lost(key) or "their memory was not saved in time"
            text = f"The processes of {name} will be restarted, because {reason}."
            self.notices.append(Notice("memory-not-pushed", text))
            return None
        data = msgspec.msgpack.encode(manifest)
        item = (Kind.checkpoint, sha256(data).digest())
        if not (self._is_held(item) or item[1] in self._manifests):
            self._missing.add((Kind.memory, chunk_id) for chunk_id in chunks_in(manifest))
            self._missing.add([item])
            self._manifests[item[1]] = data
            self.with_memory.append(head)
        return item[1]

    def _finished_checkpoint(self, key: bytes) -> Manifest | None:
        """Wait for a checkpoint, as a step returns before its checkpoint is stored."""
        deadline = time.monotonic() + _CHECKPOINT_PATIENCE
        while not (key in self._checkpoints or self._checkpoints.why_lost(key)):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return self._checkpoints.manifest(key)

    def _item(self, key: Key) -> Item:
        kind, item_id = key
        match kind:
            case Kind.commit:
                commit = self._history.commit(item_id.hex())
                return Item(key, self._history.body(commit), self._history.written_on(commit))
            case Kind.checkpoint:
                return Item(key, self._manifests[item_id])
            case Kind.chunk_list:
                return Item(key, chunks.encode(self._store.objects.chunk_list(item_id)))
            case Kind.memory:
                return Item(key, self._checkpoints.chunk(item_id))
        return Item(key, self._store.objects.get(item_id))
