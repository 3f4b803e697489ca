"""Which parts of a push may hold secrets, and so need the user's consent."""

import re
from collections.abc import Iterator

from forkback.errors import ConsentError
from forkback.notices import shortened
from forkback.repo.core import Core
from forkback.repo.report import readable
from forkback.repo.transfer.outgoing import Outgoing
from forkback.snapshot.ignore import Ignores, Selection
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY_DIRECTORY, Entry

_LISTED = 40
_LOGIN = re.compile(rb"https?://[^/\s]*@|extraheader", re.IGNORECASE)


def require_consent(core: Core, outgoing: Outgoing, url: str) -> None:
    if not (items := sorted(set(_sensitive(core, outgoing)))):
        return
    rows = "".join(f"\n  {item}" for item in items[:_LISTED])
    if len(items) > _LISTED:
        rows += f"\n  and {len(items) - _LISTED:,} more, which --json lists"
    raise ConsentError(
        f"Nothing was sent to {url} yet, because these may hold secrets:{rows}\n"
        "To send them, pass --yes (yes=True in Python).",
        items,
    )


def _sensitive(core: Core, outgoing: Outgoing) -> Iterator[str]:
    store, ignores = core.store, core.workspace.ignores()
    commits = outgoing.commits
    parents = {parent for commit in commits for parent in commit.parents}
    sent: dict[str, Snapshot] = {}
    """For each new commit, the snapshot of its nearest ancestor that the remote has."""
    for commit in commits:
        old, new = Snapshot(), store.as_recorded(commit.snapshot)
        sent[commit.id] = old
        for parent in commit.parents[:1]:
            old = store.as_recorded(core.history.commit(parent).snapshot)
            sent[commit.id] = sent.get(parent, old)
        if new != old:
            yield from _in_step(store, ignores, old, new)
        if commit.id not in parents:  # A file may have been written before the rule that hides it.
            yield from _ignored(store, ignores, sent[commit.id].workspace, new.workspace)
    for commit in outgoing.with_memory:
        for process in store.as_recorded(commit.snapshot).processes:
            yield f"the memory of `{shortened(process.command, 80)}`"


def _in_step(store: Store, ignores: Ignores, old: Snapshot, new: Snapshot) -> Iterator[str]:
    yield from _ignored(store, ignores, old.workspace, new.workspace)
    if new.origin.tree != new.workspace:
        yield from _ignored(store, ignores, old.origin.tree, new.origin.tree)
    yield from _in_home(store, old, new)
    was, now = (store.trees.find(each.workspace, b".git/config") for each in (old, new))
    is_new = now and now.is_file and now != was
    if now and is_new and _LOGIN.search(store.objects.content(now.content, now.size)):
        yield "a login in .git/config"
    known = {process.environment for process in old.processes}
    for process in new.processes if new.permissions.env else ():
        if process.environment not in known:
            yield f"the variables that were passed in to `{shortened(process.command, 80)}`"


def _ignored(store: Store, ignores: Ignores, old: Entry, new: Entry) -> Iterator[str]:
    for path in Selection(store, ignores, old, new).ignored if old != new else ():
        if entry := store.trees.find(new, path):
            yield f"ignored by Git: {readable(path)}{'/' * entry.is_dir}"


def _in_home(store: Store, old: Snapshot, new: Snapshot) -> Iterator[str]:
    was, now = (store.trees.find(each.system, new.origin.home[1:]) for each in (old, new))
    for path, _, entry in store.trees.changes(was or EMPTY_DIRECTORY, now):
        if entry and entry.is_file:
            names = path.split(b"/")
            yield f"written to home: ~/{readable(b'/'.join(names[:3]))}{'/' * (len(names) > 3)}"
