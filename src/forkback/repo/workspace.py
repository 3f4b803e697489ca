"""The user's directory, and the state at which a branch last agreed with it."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from forkback.errors import ForkbackError, UsageError
from forkback.notices import Notice, Notices
from forkback.repo.git.head import Head, HeadMove
from forkback.repo.over_image import over_image, without_image
from forkback.repo.report import count, explained, readable
from forkback.snapshot.directory import Directory, Links
from forkback.snapshot.ignore import Ignores, Selection
from forkback.snapshot.merge import Merge, real_changes, same
from forkback.snapshot.overwrite import is_torn
from forkback.snapshot.resolution import Resolution
from forkback.snapshot.scan import (
    SMALL_WORKSPACE,
    Progress,
    scan_workspace,
    scanned_size,
    workspace_records,
)
from forkback.snapshot.snapshot import BaseImage, Origin
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, Change, Entry, Trees
from forkback.store.tables import Variable
from forkback.trace.events import Record

_SMALL_BYTES = 512 << 20


class _NotSmallError(Exception):
    pass


class Applied(Record, frozen=True):
    """One apply: the branch and the workspace agreed on `base`, and now agree on `result`."""

    base: Entry
    result: Entry
    time: float
    previous: bytes | None = None
    origin: Origin | None = None
    """What `base` was worked out from. For that origin, no earlier apply need be read again."""
    commits: tuple[str, ...] = ()
    """The Git commits that it checked out in the workspace."""


class Rewrite(Record, frozen=True):
    """Some paths of the workspace, before and after Forkback wrote to them."""

    before: Entry
    after: Entry
    applied: bytes | None = None
    """The id of the `Applied` that it carried out."""
    hard_links: tuple[tuple[bytes, ...], ...] = ()
    """The names of each file that gains or loses one, so that a name comes back as a link."""
    heads: tuple[HeadMove, ...] = ()
    """The Git repositories that move along with the files."""


def counted_changes(trees: Trees, old: Entry, new: Entry) -> Iterator[Change]:
    """The changes as people count them: a directory only if it is empty, or its mode changed."""
    for change in real_changes(trees, old, new):
        sides = change.old, change.new
        if all(sides) or not any(e and e.is_dir and e.content != EMPTY for e in sides):
            yield change


def changed_paths(trees: Trees, old: Entry, new: Entry) -> list[bytes]:
    return [change.path for change in counted_changes(trees, old, new)]


class Workspace:
    """Callers hold a pin on the store, unless a method says otherwise."""

    def __init__(self, store: Store, path: str, on_progress: Progress | None = None) -> None:
        self._store = store
        self.path = path
        self._on_progress = on_progress
        self._directory = Directory(store, path)
        self._journal = Variable(store.database, "journal", Rewrite)

    def scan(self, if_long: Callable[[], None] | None = None) -> tuple[Origin, Notices]:
        """Read all of it as it is now, with notices of what could not be read.

        `if_long` is called before a first scan that will take a while.
        """
        if not self.path:
            return Origin(), ()
        started = time.time()
        tree, notices = scan_workspace(
            self._store, self.path, self._on_progress, for_branch=True, if_long=if_long
        )
        return self.origin(tree, started), tuple(notices)

    def origin(self, tree: Entry, read_at: float) -> Origin:
        home = os.path.realpath(os.path.expanduser(b"~"))
        return Origin(tree, read_at, os.fsencode(self.path), home)

    def scan_if_small(self) -> Entry | None:
        """Read its tree, unless that would hold up a command noticeably."""

        def give_up_if_large(files: int, size: int) -> None:
            if files > SMALL_WORKSPACE or size > _SMALL_BYTES:
                raise _NotSmallError

        with suppress(_NotSmallError):
            give_up_if_large(scanned_size(self._store).get() or 0, 0)
            return scan_workspace(self._store, self.path, give_up_if_large)[0]
        # With no records to go by, as after an upgrade, each try would read all those bytes again.
        if b"" not in workspace_records(self._store):
            scanned_size(self._store).set(SMALL_WORKSPACE + 1)
        return None

    def select(
        self,
        old: Entry,
        new: Entry,
        *,
        ignored: bool = False,
        origin: Origin | None = None,
        paths: Collection[bytes] = (),
    ) -> Selection:
        return Selection(self._store, None if ignored else self.ignores(), old, new, origin, paths)

    def ignores(self) -> Ignores:
        return Ignores(self._store, self.path)

    def agreement(
        self, origin: Origin, applied: bytes | None, image: BaseImage | None
    ) -> tuple[Entry, list[Rewrite]]:
        """Return the base: what a branch last read of the workspace, with what it applied since.

        Also return the rewrites that are owed to the user. Each gives back edits of the user's that
        an apply changed, in steps that have since been reverted.
        """
        base, since = origin.tree, []
        for _, record in self.applies(applied):
            if record.origin == origin:
                base = record.result
                break
            if record.time <= origin.time:
                break
            since.append(record)
        owed: list[Rewrite] = []
        for record in reversed(since):
            if base == record.base:
                base = record.result
                continue
            # They differ after a revert past a sync. The user's edits must then stay out of the
            # base, or the next apply would take them for the branch's own, and remove them.
            before, base = base, self.merge(record.base, base, record.result)[0]
            left = self.merge(base, record.result, before)[0]
            if record.origin and not same(self._store.trees, left, record.base):
                owed.insert(0, Rewrite(left, record.base))
        # After a pull, whose record has no origin, even an empty directory has the image's files.
        if base.content == EMPTY and not any(each.origin for _, each in self.applies(applied)):
            base = over_image(self._store, image, base)
        return base, owed

    def applied_commits(self, origin: Origin, applied: bytes | None) -> tuple[str, ...]:
        """The Git commits that a branch has given the workspace since it last read it."""
        records = (record for _, record in self.applies(applied))
        since = takewhile(lambda record: record.time > origin.time, records)
        return tuple(commit for record in since for commit in record.commits)

    def giving_back(self, owed: Sequence[Rewrite], present: Entry) -> Entry:
        """Make the owed rewrites in a tree. Where the user edited again, the later edit stays."""
        for each in owed:
            present = self.merge(each.before, present, each.after)[0]
        return present

    def applies(self, *latest: bytes | None) -> Iterator[tuple[bytes, Applied]]:
        """Walk back from each of these applies, with ids. One that they share is yielded once."""
        seen = set()
        for applied in latest:
            while applied and applied not in seen:
                seen.add(applied)
                record = msgspec.msgpack.decode(self._store.objects.get(applied), type=Applied)
                yield applied, record
                applied = record.previous

    def edits(self, base: Entry, present: Entry) -> list[bytes]:
        """Where the workspace differs from a base, outside `.git` and what Git ignores."""
        return changed_paths(self._store.trees, base, self.select(base, present).tree)

    def merge(
        self,
        base: Entry,
        ours: Entry,
        theirs: Entry,
        *,
        whole_databases: bool = True,
        resolution: Resolution | None = None,
    ) -> tuple[Entry, Merge]:
        """The merged tree, and the merge, which lists what it could not bring in."""
        with self._store.edit() as editor:
            merge = Merge(editor, whole_databases=whole_databases, resolve=lambda path: resolution)
            return merge.trees(base, ours, theirs), merge

    def plan(
        self,
        old: Entry,
        new: Entry,
        owed: Sequence[Rewrite] = (),
        resolution: Resolution | None = None,
        image: BaseImage | None = None,
    ) -> tuple[Rewrite, Merge]:
        """How to make the change from `old` to `new` around the user's edits."""
        before = self.scan()[0].tree if owed else self._directory.read(old, new)
        shown = over_image(self._store, image, before, old)
        after, merge = self.merge(old, self.giving_back(owed, shown), new, resolution=resolution)
        return Rewrite(before, without_image(self._store, before, shown, after)), merge

    @contextmanager
    def rewriting(self, rewrite: Rewrite) -> Iterator[Links]:
        """Write the files, then run the block in a transaction. Both happen, or neither."""
        database = self._store.database
        heads = [Head(self.path, move) for move in rewrite.heads]
        for head in heads:
            head.check()
        self._journal.set(rewrite)
        database.sync()
        try:
            for head in heads:
                head.move()
            links = self._directory.rewrite(rewrite.before, rewrite.after, rewrite.hard_links)
            with database.transaction():
                yield links
                self._journal.clear()
        except BaseException:
            self._roll_back()
            raise
        database.sync()

    @contextmanager
    def locked(self) -> Iterator[Notices]:
        """Lock the workspace, and roll back what a crash left there. Take it before the pin."""
        with self._store.locks.hold("workspace"):
            notices: Notices = ()
            if self.unfinished():
                with self._store.pinned():
                    restored = count(self._roll_back(), "file")
                text = f"An interrupted write to the workspace was rolled back ({restored})."
                notices = (Notice("apply-rolled-back", text),)
            yield notices

    def recover(self) -> Notices:
        """Roll back a write that a crash interrupted, if there is one. It takes its own locks.

        A failure is only a notice, as it must not keep the user from reading the store.
        """
        if not self.unfinished():
            return ()
        try:
            with explained(), self.locked() as notices:
                return notices
        except ForkbackError as error:
            text = f"An interrupted apply could not be rolled back yet. {error}"
            return (Notice("rollback-pending", text),)

    def unfinished(self) -> Rewrite | None:
        return self._journal.get()

    def relative(self, path: str | os.PathLike[str]) -> bytes:
        """A path as trees name it. One that is not absolute starts at the top of the workspace."""
        whole = os.path.normpath(os.path.join(self.path, path))
        directory, name = os.path.split(whole)
        for spelling in (whole, os.path.join(os.path.realpath(directory), name)):
            if os.path.commonpath((spelling, self.path)) == self.path:
                return os.fsencode(spelling[len(self.path) :].lstrip("/"))
        raise UsageError(f"{readable(whole)} is outside the workspace, {readable(self.path)}.")

    def require(self) -> None:
        if not self.path:
            raise UsageError("A branch in memory has no workspace. Use one of Repo.open(path).")

    def _roll_back(self) -> int:
        """Undo the rewrite in the journal, around any later edits, and count the files."""
        unfinished = self.unfinished()
        if unfinished is None:
            return 0
        self._directory.remove_staged(unfinished.before, unfinished.after)
        present = self._directory.read(unfinished.after, unfinished.before)
        written = self._with_torn_files(unfinished, present)
        # A database may be half written, so each of its files goes back on its own.
        restored, _ = self.merge(written, present, unfinished.before, whole_databases=False)
        self._directory.remove_staged(present, restored)
        self._directory.rewrite(present, restored, unfinished.hard_links)
        for move in unfinished.heads:
            Head(self.path, move).roll_back()
        self._journal.clear()
        return len(changed_paths(self._store.trees, present, restored))

    def _with_torn_files(self, unfinished: Rewrite, present: Entry) -> Entry:
        """What the rewrite wrote, so that a file that it tore is not taken for the user's edit."""
        store, torn = self._store, {}
        for path, old, new in real_changes(store.trees, unfinished.before, unfinished.after):
            found = store.trees.find(present, path)
            if found and old and new and is_torn(store.objects, found, old, new):
                torn[path] = replace(new, content=found.content, size=found.size)
        return store.edited(unfinished.after, torn)
