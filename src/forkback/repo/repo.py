"""`Repo` and `Branch`, which users hold. Each method hands its work to an operation on the core.

The two share a module because each gives out the other. An operation that is slow to import is
imported by its method, so that `forkback exec` starts without it.
"""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self
from weakref import WeakValueDictionary

import msgspec

from forkback.errors import UsageError
from forkback.notices import Notices, as_text
from forkback.repo import diff, images, moves, processes, replay
from forkback.repo.changes import Paths
from forkback.repo.core import Core
from forkback.repo.diff import Diff
from forkback.repo.processes import BranchProcess
from forkback.repo.replay import Replay
from forkback.repo.report import Checkup, Report, explained
from forkback.repo.sandboxed import Sandboxed
from forkback.repo.start import start
from forkback.repo.writer import Writer
from forkback.sandbox.choice import explain_choice
from forkback.sandbox.protocol import Check
from forkback.snapshot.resolution import OnConflict
from forkback.snapshot.scan import Progress
from forkback.trace.commit import Commit
from forkback.trace.events import Event, Noted
from forkback.trace.history import check_branch_name
from forkback.trace.operations import KEEP_DAYS
from forkback.trace.permissions import Permissions


class Branch(Sandboxed):
    """Get one from `Repo.branch` or `Repo.fork`."""

    def __init__(self, repo: "Repo", name: str) -> None:
        check_branch_name(name)
        super().__init__(core_of(repo), name)
        self.repo = repo
        self.notices: Notices = ()
        """The call that made it says here which files it left out, or how processes came back."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Branch) and (other.repo, other.name) == (self.repo, self.name)

    def __hash__(self) -> int:
        return hash((self.repo, self.name))

    def __repr__(self) -> str:
        return f"<Branch {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """End its sandbox, with all that it holds in the last step. The branch stays."""
        if self._core.exists(self.name):
            self.repo.stop(self)

    @property
    def head(self) -> Commit:
        return self._core.head(self.name)

    @property
    def permissions(self) -> Permissions:
        return self._core.snapshot(self.head).permissions

    @explained()
    def restrict(self, permissions: Permissions) -> Report:
        """Narrow the permissions, which no revert widens again. Processes are restarted."""
        return moves.restrict(self._core, self.name, permissions)

    @explained()
    def note(self, text: str, *, by: str = "user", data: Mapping[str, Any] | None = None) -> Commit:
        """Record a remark as a step. `data` is JSON-like. No model sees either."""
        try:
            plain = msgspec.json.decode(msgspec.json.encode(dict(data or {}), enc_hook=as_text))
        except (TypeError, ValueError) as error:
            raise UsageError(f"A note takes text, and data that JSON can hold: {error}.") from None
        with self._core.writer(self.name, wait=True) as writer:
            return writer.append(Noted(by=by, text=text, data=plain))

    def post(self, text: str, *, by: str = "user") -> None:
        """Send its agent a message, to be read before the next model turn. This never waits."""
        _ = self.head  # A discarded branch has nobody to read it.
        self._core.inbox(self.name).post(text, by)

    def inbox(self) -> list[str]:
        """What was posted and is not yet read, oldest first."""
        return [each.text for each in self._core.inbox(self.name).waiting().values()]

    @explained()
    def pick(self, revision: "Revision", event: Event | None = None) -> Commit:
        """Record a copy of a commit here, with its files and processes, and run nothing.

        `event` takes the place of the commit's own. With `Merged`, later merges start from there.
        """
        commit = self.repo.resolve(revision)
        return moves.pick(self._core, self.name, commit, event or commit.event)

    @explained()
    def revert(self, revision: "Revision", *, strict: bool = False, logged: bool = True) -> Report:
        """Move to another commit, with its conversation, files and processes.

        With `strict`, processes that would be restarted instead of restored are an error.
        """
        return moves.revert(
            self._core, self.name, self.repo.resolve(revision), strict=strict, logged=logged
        )

    @explained()
    def sync(self, *, on_conflict: OnConflict | None = None) -> Report:
        """Bring in what was edited in the workspace since the two last agreed.

        A conflict raises `ConflictError`, unless `on_conflict` settles it. "ours" is the branch.
        """
        from forkback.repo.merge import sync

        with self._core.writer(self.name) as writer:
            return sync(self._core, writer, on_conflict)

    def unsynced(self) -> tuple[str, ...]:
        """The paths that `sync` would bring in, apart from `.git` and what Git ignores."""
        return diff.unsynced(self._core, [self])[0]

    def log(self) -> list[Commit]:
        """Its steps, newest first."""
        return self.repo.log(self)


Revision = Commit | Branch | str
"""A string is a branch or a prefix of a commit id, either with `~N` for N steps back."""


class Repo:
    """Get one from `Repo.open`. It blocks, and threads and processes may share a workspace."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.workspace = core.workspace.path
        self.notices: Notices = core.workspace.recover()
        """What opening it mended after a crash."""
        self._handles: WeakValueDictionary[str, Branch] = WeakValueDictionary()

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str] = ".",
        *,
        driver: str | None = None,
        on_progress: Progress | None = None,
    ) -> Self:
        """Open the store of exactly this directory, making one if there is none.

        With no `driver`, it is the one in FORKBACK_DRIVER, or else the best that works here.
        """
        return cls(Core.open(path, driver, on_progress))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the store. Background processes carry on; `stop` ends them."""
        self._core.close()

    @explained()
    def branch(
        self,
        name: str = "main",
        *,
        permissions: Permissions | None = None,
        image: str | None = None,
        workdir: str | None = None,
    ) -> Branch:
        """The branch of that name, made from the workspace as it is now if there is none.

        A new branch may have any permissions. Those of an existing one can only be narrowed.

        With an `image`, that is its root in place of the host, and its workspace is the image's
        `workdir` with this directory laid over it.
        """
        if workdir is not None and image is None:
            raise UsageError("A workdir is a folder in an image. Name the image too.")
        branch, core = self._handle(name), self._core
        notices = None if core.exists(name) else start(core, name, permissions, image, workdir)
        if image is not None and notices is None:
            images.check_same_image(core, name, image, workdir)
        if permissions and notices is None:
            notices = branch.restrict(permissions).notices
        branch.notices = notices or ()
        return branch

    def branches(self) -> list[Branch]:
        return [self._handle(name) for name in self._core.history.tips()]

    def resolve(self, revision: Revision) -> Commit:
        return self._core.resolve(revision)

    def log(self, revision: Revision = "main") -> list[Commit]:
        """The steps that lead to a revision along first parents, newest first."""
        return list(self._core.history.steps(self.resolve(revision)))

    @explained()
    def diff(
        self,
        revision: Revision,
        other: Revision | None = None,
        *,
        all: bool = False,
        paths: Paths = (),
    ) -> Diff:
        """What `apply` would change; or with two revisions, what leads from one to the other."""
        return diff.diff(self._core, revision, other, ignored=all, paths=paths)

    @explained()
    def fork(
        self,
        revision: Revision,
        name: str,
        *,
        permissions: Permissions | None = None,
        strict: bool = False,
        logged: bool = True,
    ) -> Branch:
        """A new branch with the conversation, files and processes of a revision.

        `permissions` can only narrow the revision's. With `strict`, processes that would be
        restarted instead of restored are an error. With `logged=False`, as for a throwaway fork,
        it is no operation, so `undo` passes over it. `discard` and `revert` take that too.
        """
        branch = self._handle(name)
        branch.notices = moves.fork(
            self._core, revision, name, permissions, strict=strict, logged=logged
        )
        return branch

    @explained()
    def merge(
        self,
        revision: Revision,
        into: Branch | str,
        *,
        logged: bool = True,
        on_conflict: OnConflict | None = None,
    ) -> Report:
        """Bring a revision's changes to files into a branch.

        A conflict raises `ConflictError`, unless `on_conflict` settles it. "ours" is `into`.
        """
        from forkback.repo.merge import merge

        name = existing(self, into).name
        return merge(self._core, revision, name, logged=logged, on_conflict=on_conflict)

    @explained()
    def discard(self, branch: Branch | str, *, logged: bool = True) -> Report:
        """End a branch's processes and remove its name."""
        return moves.discard(self._core, existing(self, branch).name, logged=logged)

    @explained()
    def apply(
        self,
        revision: Revision,
        *,
        all: bool = False,
        paths: Paths = (),
        commits: bool = False,
        on_conflict: OnConflict | None = None,
    ) -> Report:
        """Write a revision's changes to the workspace, or only those at or below `paths`.

        With `all`, that includes the files that Git ignores. With `commits`, the current Git branch
        is fast-forwarded to the revision's commits. A conflict raises `ConflictError`, unless
        `on_conflict` settles it. "ours" is the workspace.
        """
        from forkback.repo.apply import apply

        return apply(
            self._core, revision, ignored=all, paths=paths, commits=commits, on_conflict=on_conflict
        )

    @explained()
    def undo(self) -> Report:
        """Take back the latest fork, revert, merge, discard, sync, apply or pull that stands."""
        from forkback.repo.undo import undo_or_redo

        return undo_or_redo(self._core, back=True)

    @explained()
    def redo(self) -> Report:
        from forkback.repo.undo import undo_or_redo

        return undo_or_redo(self._core, back=False)

    @explained()
    def replay(self, revision: Revision, *, verify: bool = False) -> Replay:
        """The recorded steps. With `verify`, their commands run again in a scratch fork."""
        return replay.replay(self._core, self.resolve(revision), verify=verify)

    @explained()
    def push(
        self, url: str | os.PathLike[str], branch: Branch | str | None = None, *, yes: bool = False
    ) -> Report:
        """Send a branch, or all, to a directory or to `s3://BUCKET/PREFIX`.

        Without `yes`, whatever may hold secrets raises `ConsentError`, and nothing is sent.
        """
        from forkback.repo.transfer.push import push

        name = None if branch is None else existing(self, branch).name
        return push(self._core, url, name, yes=yes)

    @explained()
    def pull(
        self,
        url: str | os.PathLike[str],
        branch: Branch | str | None = None,
        *,
        trust: bool = False,
    ) -> Report:
        """Bring a branch, or all, from where they were pushed. It runs nothing.

        Only with `trust` do they keep their process memory, and permissions beyond the defaults.
        """
        from forkback.repo.transfer.pull import pull

        name = branch.name if isinstance(branch, Branch) else branch
        return pull(self._core, url, name, trust=trust)

    @explained()
    def ps(self) -> list[BranchProcess]:
        return processes.ps(self._core)

    @explained()
    def stop(self, branch: Branch | str | None = None) -> Report:
        """Park the processes of one branch, or of all, until its next command."""
        if branch is None:
            return processes.stop_all(self._core)
        return processes.stop(self._core, existing(self, branch).name)

    @explained()
    def gc(self, *, keep_days: float = KEEP_DAYS) -> Report:
        """Free what neither a branch nor an operation of the last `keep_days` can reach."""
        from forkback.repo.gc import gc

        return gc(self._core, keep_days)

    @explained()
    def fsck(self) -> Checkup:
        """Check every commit and object against its hash."""
        from forkback.repo.fsck import fsck

        return fsck(self._core)

    @explained()
    def doctor(self) -> list[Check]:
        """Try out what the sandbox needs from this machine."""
        if (driver := self._core.driver) is None:
            return []
        return [explain_choice(self._core.store, driver.name), *driver.diagnose()]

    def _handle(self, name: str) -> Branch:
        """Return the same object for as long as somebody holds it, and keep nothing after that."""
        return self._handles.setdefault(name, Branch(self, name))


def core_of(holder: Repo | Branch) -> Core:
    """The way in for Forkback's other packages. It is a function, so users are not promised it."""
    return holder._core  # noqa: SLF001 (this is the one door to the core)


def writer_of(branch: Branch, *, wait: bool = False) -> AbstractContextManager[Writer]:
    return core_of(branch).writer(branch.name, wait=wait)


def existing(repo: Repo, branch: Branch | str) -> Branch:
    """The branch of that name. Unlike `Repo.branch`, this refuses to make one."""
    if isinstance(branch, Branch):
        if branch.repo is not repo and not (repo.workspace == branch.repo.workspace != ""):
            raise UsageError(f"{branch!r} is of another workspace. Use its own `.repo`.")
        branch = branch.name
    core_of(repo).require(branch)
    return Branch(repo, branch)
