"""Keeps the layers in proportion to the files of the live branches.

Two things are spare: a layer that no branch or container stands on, and a large file that all of
them have since replaced or removed. The second is emptied where it lies and recorded as a hole,
because rewriting its layer would cost as much as everything else in it.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from forkback.sandbox.linux.checkpoints.cache import CHECKPOINTS
from forkback.sandbox.linux.files.layers import WORKSPACE, Layer, Layers, stack_of
from forkback.sandbox.linux.files.overlays import Overlay
from forkback.sandbox.linux.files.upper import Upper
from forkback.sandbox.linux.files.usage import LARGE, Usage, is_large, measure
from forkback.snapshot import files
from forkback.snapshot.tree import Entry, Trees
from forkback.store.objects import DamagedError
from forkback.store.space import record_cache_size

_LEAST_SPARE = 4 << 20
_LEAST_PAUSE, _LONGEST_PAUSE, _SHARE_OF_CPU = 1.0, 60.0, 0.01
_WORTH_SAVING = 256
"""A layer of more weight than this is not measured again by each new daemon."""
_UNMEASURED = Usage(has_redirect=True)


class Evictor:
    """Spare layers make a revert quicker, so they stay until they are half as large as the rest."""

    def __init__(self, layers: Layers, trees: Trees, overlays: Callable[[], list[Overlay]]) -> None:
        self._layers = layers
        self._trees = trees
        self._overlays = overlays
        self._last_size = self._growth = 0
        self._next_turn = time.monotonic() + _LEAST_PAUSE
        self._uppers: dict[Upper, tuple[int, int]] = {}
        """The weight of each upper directory when it was last measured, and its size then."""

    def take_turn(self) -> bool:
        """Whether it is time for a regular eviction, which notices a branch that has shrunk."""
        is_time = time.monotonic() > self._next_turn
        if is_time:
            self._next_turn = time.monotonic() + _LONGEST_PAUSE  # `evict` brings it forward.
        return is_time

    def has_grown(self, new: Iterable[Layer]) -> bool:
        """Whether so much has been added that eviction should not wait for its turn."""
        self._size_of_layers()
        self._growth += sum(_usage(layer).size for layer in new)
        return self._growth > max(self._last_size, _LEAST_SPARE) / 4

    def evict(
        self, heads: Callable[[], Iterable[Layer | None]], *, all_spare: bool = False
    ) -> None:
        """Keep what the branches' heads need. With `all_spare`, nothing else stays."""
        size, began = self._size_of_layers(), time.thread_time()
        prepared = (self._layers.find(o.mount_point, o.cached_node) for o in self._overlays())
        # The heads are asked for only now, so that they include the step of each measured layer.
        tops = {layer for layer in (*heads(), *prepared) if layer}
        if not all_spare and not any(top.mount_point == WORKSPACE for top in tops):
            # The next branch is likely to be much like the last one.
            tops.update(filter(None, [self._layers.base(WORKSPACE, ())]))
        kept, hidden, _ = self._plan(tops)
        needed = sum(_usage(layer).size for layer in kept)
        needed -= sum(_usage(layer).large[path] for layer, path in hidden)
        pause = max(_LEAST_PAUSE, (time.thread_time() - began) / _SHARE_OF_CPU)
        self._next_turn = time.monotonic() + pause
        if all_spare or size - needed > max(needed / 2, _LEAST_SPARE):
            self._remove_spare(tops)
        self._last_size, self._growth = self._size_of_layers(), 0
        others = self._size_of_uppers() + measure(CHECKPOINTS).size
        record_cache_size(".", self._last_size + others)

    def _size_of_layers(self) -> int:
        layers = self._layers.all()
        for layer in layers:
            if not layer.usage:
                layer.usage = measure(layer.path)
                if layer.weight > _WORTH_SAVING:
                    self._layers.save()
        return sum(_usage(layer).size for layer in layers)

    def _size_of_uppers(self) -> int:
        """An upper directory is measured again only once an eighth of it may have changed."""
        known, self._uppers = self._uppers, {}
        for upper in (overlay.upper for overlay in self._overlays()):
            weight, size = known.get(upper, (0, 0))
            if (upper.weight - weight) * LARGE > size / 8:
                weight, size = upper.weight, measure(upper.path).size
            self._uppers[upper] = weight, size
        return sum(size for _, size in self._uppers.values())

    def _remove_spare(self, tops: set[Layer]) -> None:
        with self._layers.unused():  # A container may have been built since the first plan.
            kept, hidden, needed_whole = self._plan(tops)
            for layer in kept - needed_whole:
                layer.holes |= {path for _, path in hidden.intersection(_files(stack_of(layer)))}
            for layer, path in hidden:
                _usage(layer).size -= _usage(layer).large.pop(path)
            dropped = self._layers.keep_only(kept)
        for layer in dropped:
            files.remove(layer.path)
        for layer, path in hidden:
            with files.directory(layer.path) as top, files.parent_of(top, path) as (parent, name):
                os.close(os.open(name, os.O_WRONLY | os.O_TRUNC, dir_fd=parent))

    def _plan(self, tops: set[Layer]) -> tuple[set[Layer], set[tuple[Layer, bytes]], set[Layer]]:
        """The layers to keep, their large files that nothing shows, and the tops of the stacks."""
        everything = self._layers.all()
        # A layer that is not measured yet is so new that its step may not be a head yet.
        stacks = [stack_of(each) for each in everything if each in tops or not each.usage]
        stacks += (overlay.stack for overlay in self._overlays() if overlay.stack)
        kept = {each for stack in stacks for layer in stack for each in stack_of(layer)}
        # A renamed directory shows lower files under other paths, so all below it must stay whole.
        stacks += [
            stack[place + 1 :]
            for stack in (*stacks, *map(stack_of, kept))
            for place, layer in enumerate(stack[:-1])
            if _usage(layer).has_redirect
        ]
        # `shorten` may have moved a mounted layer onto a new stack, which must stay whole too.
        stacks += [stack_of(stack[0]) for stack in stacks]
        hidden = {(layer, path) for layer in kept for path in _usage(layer).large}
        for stack in set(map(tuple, stacks)):
            hidden -= self._shown(hidden.intersection(_files(stack)), stack[0])
        return kept, hidden, {stack[0] for stack in stacks}

    def _shown(self, topmost: set[tuple[Layer, bytes]], top: Layer) -> set[tuple[Layer, bytes]]:
        """Leave out those that were removed, or that a small file or a hole has replaced."""
        tree = Entry(stat.S_IFDIR, top.node)
        with suppress(DamagedError):  # `gc` may have taken the tree.
            return {
                (layer, path)
                for layer, path in topmost
                if path not in top.holes and is_large(self._trees.find(tree, path))
            }
        return topmost


def _files(stack: Iterable[Layer]) -> Iterator[tuple[Layer, bytes]]:
    """The topmost large file at each path."""
    above: set[bytes] = set()
    for layer in stack:
        paths = _usage(layer).large.keys()
        yield from ((layer, path) for path in paths - above)
        above |= paths


def _usage(layer: Layer) -> Usage:
    return layer.usage or _UNMEASURED
