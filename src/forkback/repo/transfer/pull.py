"""Bringing branches from a remote."""

import os
import time
from collections.abc import Iterator

from forkback.errors import ForkbackError, UsageError
from forkback.notices import Notice, shortened
from forkback.repo import confine, images
from forkback.repo.core import Core
from forkback.repo.report import Report, count, listed, readable
from forkback.repo.transfer.incoming import Incoming
from forkback.repo.transfer.moving import Mover, exceeds_defaults
from forkback.repo.transfer.packs import BadRemoteError
from forkback.repo.transfer.places import Url
from forkback.repo.transfer.remote import Ref, Remote
from forkback.repo.workspace import Applied
from forkback.snapshot.tree import EMPTY_DIRECTORY
from forkback.trace.commit import Commit
from forkback.trace.history import Tip, check_branch_name


def pull(core: Core, url: Url, name: str | None, *, trust: bool) -> Report:
    core.workspace.require()
    core.store.check_quota()
    remote = Remote(url, create=False)
    refs = _chosen(remote, name)
    remote.packs.survey(core.store.database)
    incoming = Incoming(core, remote, trust=trust)
    with core.store.pinned():
        if trust:
            _trust_earlier(core, refs)
        fetched = sum(map(incoming.fetch, refs))
    moved, apart = [], []
    notices: list[Notice] = []
    for ref in refs:
        before = core.history.tip(ref.name)
        if (outcome := advance(core, ref, logged=True)) is None:
            apart.append(ref)
        elif outcome:
            moved.append(ref.name)
            notices += _notices(core, ref, trust)
            notices += _synced_elsewhere(core, ref, before.head) if before else ()
    done = f"Pulled {listed(moved)} from {remote.url}: {count(fetched, 'new commit')}."
    if apart:
        raise ForkbackError("\n".join([*([done] if moved else []), *notices, *map(_help, apart)]))
    return Report(done if moved else f"Nothing is new at {remote.url}.", (), tuple(notices))


def advance(core: Core, ref: Ref, *, logged: bool) -> bool | None:
    """Bring a branch up to a fetched ref. Gives whether it moved, or None if they have diverged."""
    moved = _advance(core, ref.name, ref.head, logged)
    for name, head in ref.subagents.items() if moved is not None else ():
        _advance(core, name, head, logged=False)
    return moved


def _advance(core: Core, name: str, head: str, logged: bool) -> bool | None:
    history = core.history
    if tip := history.tip(name):
        if history.descends(tip.head, head):
            return False
        if not history.descends(head, tip.head):
            return None
    with core.locked(name) as lock:
        core.end_sandbox(lock)  # This may add a step, with what its processes wrote meanwhile.
        if (tip := history.tip(name)) and not history.descends(head, tip.head):
            return None
        with core.transaction(f"pull {name}" if logged else None, lock) as tx:
            target = history.commit(head)
            if tx.before:
                confine.move_within(core, tx, target)
            else:
                tx.place(Tip(head, _nothing_applied(core, target)))
    return True


def _nothing_applied(core: Core, head: Commit) -> bytes | None:
    """An empty directory has none of the project yet, so `apply` is to write all of it."""
    if os.listdir(core.workspace.path):
        return None
    origin = core.snapshot(head).origin
    return core.store.put_record(Applied(origin.tree, EMPTY_DIRECTORY, time.time()))


def _chosen(remote: Remote, name: str | None) -> list[Ref]:
    if name is None:
        return remote.branches()
    check_branch_name(name)
    if (ref := remote.branch(name).read()) is None:
        names = listed([each.name for each in remote.branches()]) or "none"
        raise UsageError(f"There is no branch {name!r} at {remote.url}. It has: {names}.")
    if ref.name != name:
        raise BadRemoteError(remote.url, f"the record of {name} names another branch")
    return [ref]


def _trust_earlier(core: Core, refs: list[Ref]) -> None:
    """Give back what earlier pulls of these branches withheld."""
    store, history, mover = core.store, core.history, Mover(core, trust=True)
    heads = [ref.head for ref in refs if ref.head in history]
    known = {commit.snapshot for commit in history.reachable(heads)}
    pulled = known & set(store.views)
    store.set_views({each: mover.view(store.as_recorded(each), known) for each in pulled})


def _notices(core: Core, ref: Ref, trust: bool) -> Iterator[Notice]:
    name, snapshot_id = ref.name, core.history.commit(ref.head).snapshot
    recorded, view = core.store.as_recorded(snapshot_id), core.store.snapshot(snapshot_id)
    if view.base_image:
        yield from images.claim(core.store, view.base_image)
    elif recorded.origin.path != view.origin.path:
        there, here = readable(recorded.origin.path), core.workspace.path
        yield Notice("workspace-moved", f"{name} was at {there}, and is now at {here}.")
    if not trust and exceeds_defaults(recorded.permissions):
        yield Notice(
            "permissions-narrowed",
            f"The permissions of {name} were narrowed to the defaults. --trust would keep "
            f"them: {recorded.permissions.describe()}.",
        )
    if recorded.disk != view.disk:
        text = f"{name} names the disk {recorded.disk[:80]}, which only --trust would use."
        yield Notice("disk-not-trusted", text)
    if view.processes:
        commands = listed([f"`{shortened(each.command, 80)}`" for each in view.processes])
        how = "restored where this host matches, and else restarted"
        how = how if trust and ref.checkpoint else "restarted"
        hint = " --trust would bring their memory." if ref.checkpoint and not trust else ""
        text = f"On first use of {name}, these processes will be {how}: {commands}.{hint}"
        yield Notice("processes-pulled", text)


def _synced_elsewhere(core: Core, ref: Ref, before: str) -> Iterator[Notice]:
    """The branch keeps its new base, or `apply` would remove what the other copy lacks."""
    heads = map(core.history.commit, (before, ref.head))
    old, new = (core.snapshot(head).origin for head in heads)
    if old.tree != new.tree:
        yield Notice(
            "synced-elsewhere",
            f"{ref.name} was synced with another copy of the workspace, so `apply` leaves out "
            "what that copy had by then, even if this one lacks it, and `sync` would remove "
            f"that from {ref.name}. To have it here, run `forkback apply {before[:10]}`, and "
            f"give `forkback diff {before[:10]} {ref.name}` to `git apply`.",
        )


def _help(ref: Ref) -> str:
    theirs = ref.head[:10]
    return (
        f"{ref.name} has diverged from the remote's, so it was left as it is. The remote's steps "
        f"are here: `forkback merge {theirs} {ref.name}` or `forkback fork {theirs} NAME`."
    )
