"""The one list of what `gc` starts from. A new table that names commits or objects belongs here."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from forkback.repo.apply import load_rewrite
from forkback.repo.core import Core
from forkback.sandbox.daemon.client import DaemonDriver
from forkback.sandbox.daemon.request import Unsaved
from forkback.snapshot.scan import cached_nodes
from forkback.snapshot.walk import Key, Kind
from forkback.trace.operations import Operation


def live_roots(core: Core) -> Iterator[Key]:
    """What running sandboxes use. The daemon is asked too, as it may be another driver's."""
    with closing(DaemonDriver(core.store, core.workspace.path)) as daemon:
        in_use = daemon.snapshots_in_use()
    if core.driver:
        in_use |= core.driver.snapshots_in_use()
    return ((Kind.snapshot, each) for each in in_use)


def stored_roots(core: Core, operations: Iterable[Operation]) -> Iterator[Key]:
    """What the store's tables name, with those of its operations that are to stay."""
    tips = list(core.history.tips().values())
    rewrites = [core.workspace.unfinished()]
    for operation in operations:
        if operation.other:
            tips.append(operation.other)
        if operation.left_at:
            yield Kind.commit, bytes.fromhex(operation.left_at)
        if operation.written:
            yield Kind.data, operation.written
            rewrites.append(load_rewrite(core.store, operation.written))
    yield from ((Kind.commit, bytes.fromhex(tip.head)) for tip in tips)
    applies = {tip.applied for tip in tips}
    for rewrite in filter(None, rewrites):
        yield from ((Kind.node, tree.content) for tree in (rewrite.before, rewrite.after))
        applies.add(rewrite.applied)
    for applied_id, applied in core.workspace.applies(*applies):
        yield Kind.data, applied_id
        yield from ((Kind.node, tree.content) for tree in (applied.base, applied.result))
    yield from ((Kind.snapshot, each) for each in Unsaved(core.store).snapshots())
    yield from ((Kind.node, each) for each in cached_nodes(core.store))
