"""Reading a file as the fixed blocks that name it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain, islice

BLOCK_SIZE = 256 * 1024
"""Longer content is named by the listing of its blocks' ids, so this size can never change."""

_GROUP = 8
_THREADS = min(os.cpu_count() or 1, 4)


def read_blocks(descriptor: int) -> Iterator[bytes]:
    """Only the last block is short, even if the file grows meanwhile."""
    with open(descriptor, "rb", closefd=False) as file:
        while block := file.read(BLOCK_SIZE):
            yield block
            if len(block) < BLOCK_SIZE:
                return


def with_ids(blocks: Iterator[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Pair each block with its id. Most of a long file is hashed on other threads."""
    groups = iter(lambda: list(islice(blocks, _GROUP)), [])
    yield from _hashed(next(groups, []))
    if not (second := next(groups, [])):
        return
    from concurrent.futures import Future, ThreadPoolExecutor  # It is slow to import.

    with ThreadPoolExecutor(_THREADS) as threads:
        ahead: deque[Future[list[tuple[bytes, bytes]]]] = deque()
        for group in chain([second], groups):
            ahead.append(threads.submit(_hashed, group))
            if len(ahead) > _THREADS:
                yield from ahead.popleft().result()
        for rest in ahead:
            yield from rest.result()


def _hashed(blocks: Iterable[bytes]) -> list[tuple[bytes, bytes]]:
    return [(block, sha256(block).digest()) for block in blocks]
