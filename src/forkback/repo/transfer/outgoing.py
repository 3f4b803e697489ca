"""What a remote lacks of some branches, and sending it."""

import time
from hashlib import sha256
from itertools import takewhile

import msgspec

from forkback.repo.core import Core
from forkback.repo.transfer.packs import Item, Key, Kind
from forkback.repo.transfer.remote import Ref, Remote
from forkback.snapshot.checkpoints import Checkpoints, Manifest, chunks_in
from forkback.snapshot.tree import EMPTY
from forkback.store import chunks
from forkback.store.objects import BLOCK_SIZE
from forkback.trace.commit import Commit, inputs_of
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
    """Where its paused subagents wait on other branches, as those of a fork do on its origin's."""
    turn = takewhile(lambda each: not isinstance(each.event, ModelSaid), history.ancestry(head))
    return [
        each
        for commit in turn
        for each in paused_subagents(commit.event)
        if each in history and not any(history.descends(tip, each) for tip in carried.values())
    ]


class Outgoing:
    """Its user holds a pin from the first `add` until `send` has ended."""

    def __init__(self, core: Core, remote: Remote) -> None:
        self._store = core.store
        self._history = core.history
        self._checkpoints = Checkpoints(core.store)
        self._remote = remote
        self._missing: dict[Key, None] = {}
        """Each after all that it names."""
        self._needs: set[str] = set()
        self._manifests: dict[bytes, bytes] = {}
        self.commits: list[Commit] = []
        self.with_memory: list[Commit] = []
        self.notices: list[str] = []

    def add(self, name: str, head: Commit, *, memory: bool) -> Ref:
        """Plan to send a branch. `complete` then makes its ref fit to publish."""
        subagents = subagents_of(self._history, name)
        for each in _waiting_elsewhere(self._history, head, subagents):
            subagents[f"{subagent_prefix(name)}paused-{each[:8]}"] = each
        for commit_id in (head.id, *subagents.values()):
            self._add_history(commit_id)
        return Ref(
            name, head.id, (), subagents, self._add_checkpoint(name, head) if memory else None
        )

    def send(self) -> int:
        """Gives the number of bytes."""
        self._remote.prepare()
        keys = sorted(self._missing, key=lambda key: not key[0].is_bulk)
        return self._remote.packs.write(map(self._item, keys), self._needs)

    def complete(self, ref: Ref) -> Ref:
        keys = [(Kind.commit, bytes.fromhex(each)) for each in (ref.head, *ref.subagents.values())]
        keys += [(Kind.checkpoint, ref.checkpoint)] if ref.checkpoint else []
        packs = filter(None, map(self._remote.packs.holder, keys))
        return msgspec.structs.replace(ref, packs=tuple(sorted(set(packs))))

    def _lacks(self, key: Key) -> bool:
        if pack := self._remote.packs.holder(key):
            self._needs.add(pack)
        return not (pack or key in self._missing)

    def _want(self, key: Key) -> None:
        if self._lacks(key):
            self._missing[key] = None

    def _add_history(self, head: str) -> None:
        pending = [head]
        found: dict[str, Commit] = {}
        while pending:
            commit_id = pending.pop()
            if commit_id not in found and self._lacks((Kind.commit, bytes.fromhex(commit_id))):
                found[commit_id] = self._history.commit(commit_id)
                pending += found[commit_id].parents
        for commit in map(found.__getitem__, sorted(found, key=self._history.position)):
            self._add_snapshot(commit.snapshot)
            for content_id, size in inputs_of(commit):
                self._add_content(content_id, size)
            self._missing[Kind.commit, bytes.fromhex(commit.id)] = None
            self.commits.append(commit)

    def _add_snapshot(self, snapshot_id: bytes) -> None:
        if self._lacks(key := (Kind.snapshot, snapshot_id)):
            snapshot = self._store.as_recorded(snapshot_id)
            for root in filter(None, (snapshot.workspace, snapshot.system, snapshot.origin.tree)):
                self._add_node(root.content)
            for environment in filter(None, (each.environment for each in snapshot.processes)):
                self._want((Kind.data, environment))
            self._missing[key] = None

    def _add_node(self, node_id: bytes) -> None:
        if node_id == EMPTY or not self._lacks(key := (Kind.node, node_id)):
            return
        node = self._store.trees.node(node_id)
        for bucket in node if isinstance(node, tuple) else ():
            self._add_node(bucket)
        for entry in node.values() if isinstance(node, dict) else ():
            if entry.is_dir:
                self._add_node(entry.content)
            elif entry.is_file:
                self._add_content(entry.content, entry.size)
        self._missing[key] = None

    def _add_content(self, content_id: bytes, size: int) -> None:
        if size <= BLOCK_SIZE:
            self._want((Kind.data, content_id))
        elif self._lacks(key := (Kind.listing, content_id)):
            for block_id in self._store.objects.block_ids(content_id, size):
                self._add_block(block_id)
            self._missing[key] = None

    def _add_block(self, block_id: bytes) -> None:
        """A block that is cut here travels as its chunks, most of which the remote may have."""
        whole, cut = (Kind.data, block_id), (Kind.chunk_list, block_id)
        if self._lacks(whole) and self._lacks(cut):
            extents = self._store.objects.chunk_list(block_id)
            for extent in extents:
                self._want((Kind.data, extent.chunk_id))
            self._missing[cut if extents else whole] = None

    def _add_checkpoint(self, name: str, head: Commit) -> bytes | None:
        if not (key := self._store.as_recorded(head.snapshot).checkpoint):
            return None
        if (manifest := self._finished_checkpoint(key)) is None:
            reason = self._checkpoints.why_lost(key) or "their memory was not saved in time"
            self.notices.append(f"The processes of {name} will be restarted, because {reason}.")
            return None
        data = msgspec.msgpack.encode(manifest)
        if self._lacks(item := (Kind.checkpoint, sha256(data).digest())):
            for chunk_id in chunks_in(manifest):
                self._want((Kind.memory, chunk_id))
            self._missing[item], self._manifests[item[1]] = None, data
            self.with_memory.append(head)
        return item[1]

    def _finished_checkpoint(self, key: bytes) -> Manifest | None:
        """A step returns before its checkpoint is stored."""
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
