"""The memory of captured processes, in compressed chunks that checkpoints share.

A checkpoint lies outside the hash of its snapshot, so it can be finished late or evicted early.
"""

import mmap
import os
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from typing import TypeVar

import msgspec

from forkback.errors import ForkbackError
from forkback.snapshot import files
from forkback.snapshot.store import Store
from forkback.store.compression import compress, expand
from forkback.store.tables import Table

KEY_SIZE = 16
"""A shorter key stands for memory that was never kept, and `why_lost` gives the reason."""

_PAGE = 4096
_AVERAGE_PAGES, _MOST_PAGES = 16, 64
_EVICT_TO = 0.8
_WORTH_THREADS = 16 << 20

_T = TypeVar("_T")

Manifest = dict[str, list[bytes]]
"""The ids of each file's chunks."""
_decode = msgspec.msgpack.Decoder(Manifest).decode


def chunks_in(manifest: Manifest) -> Iterator[bytes]:
    return (chunk_id for chunk_ids in manifest.values() for chunk_id in chunk_ids)


class NoCheckpointError(ForkbackError):
    """The processes cannot be captured or restored. The message is the reason."""


class Checkpoints:
    """Whoever changes the checkpoints holds a pin, or the store's exclusive lock."""

    def __init__(self, store: Store) -> None:
        self._manifests = f"{store.path}/images/manifests"
        self._chunks = f"{store.path}/images/chunks"
        self._losses: Table[bytes, str] = Table(store.database, "lost_checkpoints", str)

    def why_lost(self, key: bytes) -> str | None:
        return self._losses.get(key)

    def mark_lost(self, key: bytes, reason: str) -> None:
        self._losses.update({key: reason.encode(errors="replace").decode()})

    def __contains__(self, key: bytes) -> bool:
        return os.path.exists(f"{self._manifests}/{key.hex()}")

    def save(self, key: bytes, directory: str) -> int:
        """Store the files of a directory, and give the number of bytes that this added."""
        from concurrent.futures import ThreadPoolExecutor  # It would slow down `forkback log`.

        manifest: Manifest = {}
        added = 0
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for name in os.listdir(directory):
                manifest[name] = []
                runs = _in_runs(_chunks_of(f"{directory}/{name}"))
                is_large = os.path.getsize(f"{directory}/{name}") > _WORTH_THREADS
                for chunk_ids, size in (pool.map if is_large else map)(self._add_chunks, runs):
                    manifest[name] += chunk_ids
                    added += size
        return added + self.add(key, manifest)

    def manifest(self, key: bytes) -> Manifest | None:
        with (
            suppress(OSError, msgspec.DecodeError),
            open(f"{self._manifests}/{key.hex()}", "rb") as file,
        ):
            return _decode(file.read())
        return None

    def lacking(self, manifest: Manifest) -> set[bytes]:
        return set(filter(self._lacks, set(chunks_in(manifest))))

    def add_chunk(self, chunk_id: bytes, chunk: bytes | memoryview) -> int:
        return _write_whole(f"{self._chunks}/{chunk_id.hex()}", b"".join(compress(chunk)))

    def add(self, key: bytes, manifest: Manifest) -> int:
        """Make a checkpoint of chunks that are stored."""
        return _write_whole(f"{self._manifests}/{key.hex()}", msgspec.msgpack.encode(manifest))

    def unpack(self, key: bytes, directory: str) -> None:
        manifest = self.manifest(key)
        if manifest is None:
            raise NoCheckpointError(self.why_lost(key) or "their memory was not saved in time")
        from concurrent.futures import ThreadPoolExecutor  # It would slow down `forkback log`.

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for name, chunk_ids in manifest.items():
                runs = list(_in_runs(chunk_ids))
                with open(f"{directory}/{os.path.basename(name)}", "wb") as file:
                    for start in range(0, len(runs), 16):
                        file.writelines(pool.map(self._read_chunks, runs[start : start + 16]))

    def size(self) -> int:
        return sum(self._sizes(self._chunks).values()) + sum(self._sizes(self._manifests).values())

    def fit(self, budget: float, precious: Collection[bytes]) -> None:
        """Evict the oldest checkpoints, the precious ones last, until the rest fit."""
        sizes = self._sizes(self._chunks)
        ages = {entry.name: entry.stat().st_mtime_ns for entry in os.scandir(self._manifests)}
        first = {key.hex() for key in precious}
        kept: set[bytes] = set()
        held: set[str] = set()
        total = 0
        for name in sorted(ages, key=lambda name: (name in first, ages[name]), reverse=True):
            needed = self._chunk_names(name) - held
            cost = sum(sizes.get(chunk, 0) for chunk in needed)
            cost += os.path.getsize(f"{self._manifests}/{name}")
            if total + cost <= budget * (1 if name in first else _EVICT_TO):
                kept.add(bytes.fromhex(name))
                held |= needed
                total += cost
            else:
                why = "their memory was evicted to keep within FORKBACK_IMAGE_BUDGET"
                self.mark_lost(bytes.fromhex(name), why)
        self._sweep(kept)

    def retain(self, keys: Collection[bytes]) -> None:
        """Remove all checkpoints but these."""
        self._losses.retain(keys)
        self._sweep(keys)

    def _sweep(self, keys: Collection[bytes]) -> None:
        names = {key.hex() for key in keys}
        for name in self._sizes(self._manifests).keys() - names:
            os.unlink(f"{self._manifests}/{name}")
        held = set().union(*map(self._chunk_names, names))
        for name in self._sizes(self._chunks).keys() - held:
            os.unlink(f"{self._chunks}/{name}")

    def _lacks(self, chunk_id: bytes) -> bool:
        """An empty file counts as none, since a power cut can leave a new file empty."""
        with suppress(FileNotFoundError):
            return os.path.getsize(f"{self._chunks}/{chunk_id.hex()}") == 0
        return True

    def _chunk_names(self, name: str) -> set[str]:
        return {each.hex() for each in chunks_in(self.manifest(bytes.fromhex(name)) or {})}

    def _add_chunks(self, chunks: list[memoryview]) -> tuple[list[bytes], int]:
        """Give their ids, and the number of bytes that the new ones took."""
        chunk_ids, added = [], 0
        for chunk in chunks:
            chunk_ids.append(chunk_id := sha256(chunk).digest())
            if self._lacks(chunk_id):
                added += self.add_chunk(chunk_id, chunk)
        return chunk_ids, added

    def _read_chunks(self, chunk_ids: list[bytes]) -> bytes:
        return b"".join(map(self.chunk, chunk_ids))

    def chunk(self, chunk_id: bytes) -> bytes:
        path = f"{self._chunks}/{chunk_id.hex()}"
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            chunk = expand(file.read(1), file.readall(), _MOST_PAGES * _PAGE)
            if sha256(chunk).digest() == chunk_id:
                return chunk
        files.remove(path)  # Otherwise later checkpoints would share the damage.
        raise NoCheckpointError("their saved memory is damaged")

    @staticmethod
    def _sizes(directory: str) -> dict[str, int]:
        if not os.path.isdir(directory):
            return {}
        return {entry.name: entry.stat().st_blocks * 512 for entry in os.scandir(directory)}


def _chunks_of(path: str) -> Iterator[memoryview]:
    """Cut where the content says, so that one page more or less changes just one chunk."""
    if not os.path.getsize(path):
        return
    with open(path, "rb", buffering=0) as file:  # Reading would cost as much as hashing does.
        data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    start = 0
    for end in range(_PAGE, len(data), _PAGE):
        sample = zlib.crc32(data[end - 2048 : end - 1920])
        if sample % _AVERAGE_PAGES == 1 or end - start == _MOST_PAGES * _PAGE:
            yield data[start:end]
            start = end
    yield data[start:]


def _in_runs(items: Iterable[_T]) -> Iterator[list[_T]]:
    """Each is enough work to be worth handing to a thread."""
    remaining = iter(items)
    while run := list(islice(remaining, 32)):
        yield run


def _write_whole(path: str, data: bytes) -> int:
    """It is begun under a name that no manifest has, so `_sweep` removes what a crash leaves."""
    if not os.path.isdir(folder := os.path.dirname(path)):
        for name in ("manifests", "chunks"):
            os.makedirs(f"{os.path.dirname(folder)}/{name}", exist_ok=True)
    unfinished = f"{os.path.dirname(folder)}/chunks/unfinished-{os.urandom(8).hex()}"
    with open(unfinished, "wb") as file:
        file.write(data)
    os.rename(unfinished, path)
    return -(-len(data) // _PAGE) * _PAGE
