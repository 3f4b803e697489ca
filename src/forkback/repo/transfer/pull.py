"""Bringing branches from a remote."""

import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from forkback.errors import ForkbackError, UsageError
from forkback.repo import confine
from forkback.repo.branch import Branch
from forkback.repo.report import Report, count, listed, readable
from forkback.repo.transfer.incoming import Incoming
from forkback.repo.transfer.moving import Mover, exceeds_defaults
from forkback.repo.transfer.packs import INDEX_TOPIC, BadRemoteError
from forkback.repo.transfer.places import Url
from forkback.repo.transfer.remote import Ref, Remote
from forkback.repo.workspace import Applied
from forkback.snapshot.tree import EMPTY_DIRECTORY
from forkback.trace.commit import Commit
from forkback.trace.database import Notes
from forkback.trace.history import Tip, check_branch_name
from forkback.trace.operations import Operation

if TYPE_CHECKING:
    from forkback.repo.repo import Repo


def pull(repo: "Repo", url: Url, branch: Branch | str | None, *, trust: bool) -> Report:
    repo._workspace.require()
    repo._store.check_quota()
    remote = Remote(url, create=False)
    refs = _chosen(remote, branch.name if isinstance(branch, Branch) else branch)
    remote.packs.survey(Notes(repo._store.database, INDEX_TOPIC))
    incoming = Incoming(repo, remote, trust=trust)
    with repo._store.pinned():
        if trust:
            _trust_earlier(repo, refs)
        fetched = sum(map(incoming.fetch, refs))
    moved, apart = [], []
    notices: list[str] = []
    for ref in refs:
        before = repo._history.tip(ref.name)
        if (outcome := advance(repo, ref, logged=True)) is None:
            apart.append(ref)
        elif outcome:
            moved.append(ref.name)
            notices += _notices(repo, ref, trust)
            notices += _synced_elsewhere(repo, ref, before.head) if before else ()
    done = f"Pulled {listed(moved)} from {remote.url}: {count(fetched, 'new commit')}."
    if apart:
        raise ForkbackError("\n".join([*([done] if moved else []), *notices, *map(_help, apart)]))
    return Report(done if moved else f"Nothing is new at {remote.url}.", (), tuple(notices))


def advance(repo: "Repo", ref: Ref, *, logged: bool) -> bool | None:
    """Bring a branch up to a fetched ref. Gives whether it moved, or None if they have diverged."""
    moved = _advance(repo, ref.name, ref.head, logged)
    for name, head in ref.subagents.items() if moved is not None else ():
        _advance(repo, name, head, logged=False)
    return moved


def _advance(repo: "Repo", name: str, head: str, logged: bool) -> bool | None:
    history, branch = repo._history, repo._handle(name)
    if tip := history.tip(name):
        if history.descends(tip.head, head):
            return False
        if not history.descends(head, tip.head):
            return None
    with branch._locked():
        if history.tip(name):
            branch._new_writer().vacate()  # What its processes wrote since is work too.
        with repo._store.pinned(), repo._store.database.transaction():
            history.require(head)  # `gc` may have run meanwhile.
            target, before = history.commit(head), history.tip(name)
            if before is None:
                history.move(name, Tip(head, _nothing_applied(repo, target)))
            elif history.descends(head, before.head):
                target = confine.move_within(branch, target)
            else:
                return None
            if logged:
                repo._operations.record(Operation(f"pull {name}", name, before, target.id))
    return True


def _nothing_applied(repo: "Repo", head: Commit) -> bytes | None:
    """An empty directory has none of the project yet, so `apply` is to write all of it."""
    if os.listdir(repo.workspace):
        return None
    origin = repo._store.snapshot(head.snapshot).origin
    return repo._store.put_record(Applied(origin.tree, EMPTY_DIRECTORY, time.time()))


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


def _trust_earlier(repo: "Repo", refs: list[Ref]) -> None:
    """Give back what earlier pulls of these branches withheld."""
    store, history, mover = repo._store, repo._history, Mover(repo, trust=True)
    heads = [ref.head for ref in refs if ref.head in history]
    known = {commit.snapshot for commit in history.reachable(heads)}
    pulled = known & store.views.all().keys()
    store.set_views({each: mover.view(store.as_recorded(each), known) for each in pulled})


def _notices(repo: "Repo", ref: Ref, trust: bool) -> Iterator[str]:
    name, snapshot_id = ref.name, repo._history.commit(ref.head).snapshot
    recorded, view = repo._store.as_recorded(snapshot_id), repo._store.snapshot(snapshot_id)
    if recorded.origin.path != view.origin.path:
        yield f"{name} was at {readable(recorded.origin.path)}, and is now at {repo.workspace}."
    if not trust and exceeds_defaults(recorded.permissions):
        yield (
            f"The permissions of {name} were narrowed to the defaults. --trust would keep them: "
            f"{recorded.permissions.describe()}."
        )
    if recorded.disk != view.disk:
        yield f"{name} names the disk {recorded.disk[:80]}, which only --trust would use."
    if view.processes:
        commands = listed([f"`{each.command[:80]}`" for each in view.processes])
        how = "restored where this host matches, and else restarted"
        how = how if trust and ref.checkpoint else "restarted"
        hint = " --trust would bring their memory." if ref.checkpoint and not trust else ""
        yield f"On first use of {name}, these processes will be {how}: {commands}.{hint}"


def _synced_elsewhere(repo: "Repo", ref: Ref, before: str) -> Iterator[str]:
    """Its new base is kept: against the old one, `apply` would remove what that copy lacks."""
    heads = map(repo._history.commit, (before, ref.head))
    old, new = (repo._store.snapshot(head.snapshot).origin for head in heads)
    if old.tree != new.tree:
        yield (
            f"{ref.name} was synced with another copy of the workspace, so `apply` leaves out what "
            "that copy had by then, even if this one lacks it, and `sync` would remove that from "
            f"{ref.name}. To have it here, run `forkback apply {before[:10]}`, and give "
            f"`forkback diff {before[:10]} {ref.name}` to `git apply`."
        )


def _help(ref: Ref) -> str:
    theirs = ref.head[:10]
    return (
        f"{ref.name} has diverged from the remote's, so it was left as it is. The remote's steps "
        f"are here: `forkback merge {theirs} {ref.name}` or `forkback fork {theirs} NAME`."
    )
