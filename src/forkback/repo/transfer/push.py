"""Sending branches to a remote."""

from forkback.errors import ForkbackError, UsageError
from forkback.repo.core import Core
from forkback.repo.report import Report, count, listed
from forkback.repo.transfer.consent import require_consent
from forkback.repo.transfer.outgoing import Outgoing, subagents_of
from forkback.repo.transfer.places import Url
from forkback.repo.transfer.remote import Ref, Remote
from forkback.trace.commit import Commit


def push(core: Core, url: Url, branch: str | None, *, yes: bool) -> Report:
    core.workspace.require()
    remote = Remote(url, create=True)
    saved = core.save_background(*([branch] if branch else core.history.tips()))
    with core.store.pinned():
        heads = _chosen(core, branch)
        registers = {name: remote.branch(name) for name in heads}
        theirs = {name: ref for name, each in registers.items() if (ref := each.read())}
        if apart := [name for name, ref in theirs.items() if not _holds(core, heads[name], ref)]:
            raise _diverged(remote, apart)
        remote.packs.survey(core.store.database)
        outgoing = Outgoing(core, remote)
        refs = [outgoing.add(name, head, memory=True) for name, head in heads.items()]
        if not yes:
            require_consent(core, outgoing, remote.url)
        size = outgoing.send()
    moved = []
    for ref in map(outgoing.complete, refs):
        if _is_news(remote, ref, theirs.get(ref.name)):
            if not registers[ref.name].swap(ref):
                raise _diverged(remote, [ref.name])
            moved.append(ref.name)
    if not moved:
        return Report(f"{remote.url} is up to date.", (), (*saved, *outgoing.notices))
    sent = f"{count(len(outgoing.commits), 'new commit')}, {size / 1e6:,.1f} MB"
    return Report(
        f"Pushed {listed(moved)} to {remote.url}: {sent}.", (), (*saved, *outgoing.notices)
    )


def _chosen(core: Core, branch: str | None) -> dict[str, Commit]:
    if branch is not None:
        return {branch: core.head(branch)}
    heads = core.history.heads()
    if not heads:
        raise UsageError("There are no branches yet: `forkback exec` or `forkback run` starts one.")
    carried = {each for name in heads for each in subagents_of(core.history, name)}
    return {name: head for name, head in heads.items() if name not in carried}


def _holds(core: Core, head: Commit, theirs: Ref) -> bool:
    return theirs.head in core.history and core.history.descends(head.id, theirs.head)


def _is_news(remote: Remote, ours: Ref, theirs: Ref | None) -> bool:
    if theirs is None or (ours.head, ours.subagents) != (theirs.head, theirs.subagents):
        return True
    return ours.checkpoint not in (None, theirs.checkpoint) or not all(
        map(remote.packs.has, theirs.packs)
    )


def _diverged(remote: Remote, names: list[str]) -> ForkbackError:
    return ForkbackError(
        f"Refused to overwrite {listed(names)} at {remote.url}, which has diverged or is ahead: it "
        "has steps that are not on the branch here. Pull first, or push a fork with another name."
    )
