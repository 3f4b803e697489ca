"""Which paths of a workspace tree are a person's work, and which are Git's or ignored by it."""

import os
import stat
from collections.abc import Callable, Collection
from functools import cache, partial

from msgspec.structs import replace

from forkback.snapshot import databases
from forkback.snapshot.git import Worktree
from forkback.snapshot.ignore_rules import RuleFinder, Scope
from forkback.snapshot.merge import alike, real_changes, same
from forkback.snapshot.patterns import Pattern, Rules
from forkback.snapshot.snapshot import Origin
from forkback.snapshot.store import Store
from forkback.snapshot.tree import EMPTY, Change, Entry, TreeEditor, Trees, join, node_of

_MOUNT_POINTS = (b".agents", b".aws", b".codex")
"""Codex's sandbox makes these to mount over them. While they are empty, they are no one's work."""
_PROJECT_ID = b"/.git/opencode"
"""opencode notes its name for a repository here whenever it starts."""


def is_git(path: bytes) -> bool:
    return b".git" in path.lower().split(b"/")


def has_work(trees: Trees, old: Entry | None, new: Entry | None, path: bytes = b"") -> bool:
    """Whether a directory has changed in more than times, and what agents leave for themselves."""
    changed = (b"/" + join(path, change.path) for change in real_changes(trees, old, new))
    return not alike(old, new) or any(not each.endswith(_PROJECT_ID) for each in changed)


def is_within(path: bytes, directory: bytes) -> bool:
    """Whether a path is that directory, or lies below it."""
    return not directory or (path + b"/").startswith(directory + b"/")


class Ignores:
    """Git's rules for the trees of one workspace. Each tree brings its own `.gitignore` files.

    In place of a tree, None stands for the workspace itself as it is now.
    """

    def __init__(self, store: Store, workspace: str) -> None:
        worktree = cache(lambda top: Worktree(os.path.join(os.fsencode(workspace), top)))
        self._in = cache(partial(_InTree, store, os.fsencode(workspace), worktree))
        self._latest: tuple[object, bool] = (None, False)

    def ignored(self, root: Entry | None, path: bytes) -> bool:
        """Whether Git ignores a path of this tree. A directory with a tracked file is not."""
        directory, _, name = path.rpartition(b"/")
        tree = self._in(root)
        question = (tree.scope(directory).rules, name, stat.S_ISDIR(tree.mode(path)))
        # A path is judged in several trees in turn, and they mostly have the same rules.
        if question != self._latest[0]:
            self._latest = (question, Rules.exclude(*question))
        return self._latest[1] and not tree.is_tracked(path)

    def tracked(self, root: Entry | None, path: bytes) -> bool:
        """Whether a path is in the user's index, or in this tree's."""
        return self._in(root).is_tracked(path)

    def mode(self, root: Entry | None, path: bytes) -> int:
        """The type and permissions of a path, or 0 if there is no such path."""
        return self._in(root).mode(path)


class _InTree(RuleFinder):
    """It asks the host's Git for all but the `.gitignore` files and the tree's own index."""

    def __init__(
        self,
        store: Store,
        workspace: bytes,
        worktree: Callable[[bytes], Worktree],
        root: Entry | None,
    ) -> None:
        super().__init__()
        self._store = store
        self._workspace = workspace
        self._worktree = worktree
        self._root = root
        self._directory = cache(partial(store.trees.find, root))
        self._index = cache(lambda top: root and self._read(join(top, b".git/index")))

    def mode(self, path: bytes) -> int:
        if self._root:
            directory, _, name = path.rpartition(b"/")
            entry = self._store.trees.child(self._directory(directory), name)
            return entry.mode if entry else 0
        try:
            return os.lstat(join(self._workspace, path)).st_mode
        except OSError:
            return 0

    def _outer_rules(self, directory: bytes, inherited: Scope) -> Rules | None:
        if directory and not self.mode(join(directory, b".git")):
            return None
        return Rules(tuple(self._worktree(directory).outer_patterns))

    def _own_patterns(self, directory: bytes, scope: Scope) -> list[Pattern]:
        text = self._read(join(directory, b".gitignore"))
        return self._worktree(scope.top or b"").parse(text or b"")

    def _tracks(self, top: bytes, path: bytes) -> bool:
        return any(path in self._worktree(top).tracked(index) for index in (None, self._index(top)))

    def _read(self, path: bytes) -> bytes | None:
        if not stat.S_ISREG(self.mode(path)):
            return None
        if entry := self._store.trees.find(self._root, path):
            return self._store.objects.content(entry.content, entry.size)
        return self._worktree(b"").read(path)


def _is_protected(origin: Origin, path: bytes) -> bool:
    """A database's key file stands for its folder and its side files too."""
    return bool(origin.protected) and any(
        part in origin.protected for part in (os.path.dirname(path), *databases.family(path))
    )


class Selection:
    """The old tree with only those changes of the new one that may leave a branch.

    A removed path is judged by the old tree's rules, and any other by the new tree's. The parts of
    a database share one verdict. Given the branch's `origin`, a path that the user has is also
    judged by the user's own rules, then and now, so nothing that the branch did can expose it.
    Given `paths`, it has only the changes at or below those, and the rest of their databases.
    """

    def __init__(
        self,
        store: Store,
        ignores: Ignores | None,
        old: Entry,
        new: Entry,
        origin: Origin | None = None,
        paths: Collection[bytes] = (),
    ) -> None:
        self._ignores = ignores
        self._objects, self._trees = store.objects, store.trees
        self._old, self._new = old, new
        self._origin = origin
        self._paths = paths
        self.git: list[bytes] = []
        self.ignored: list[bytes] = []
        self.special: list[bytes] = []
        self.blocked: list[bytes] = []
        """Directories that became files, although they hold something that is to be skipped."""
        with store.edit() as editor:
            self.tree = replace(old, content=self._children(editor, b"", old, new, None))

    def _children(
        self,
        editor: TreeEditor,
        path: bytes,
        old: Entry | None,
        new: Entry | None,
        key_file: bytes | None,
    ) -> bytes:
        """Inside a database's folder, its `key_file` is judged in place of each path."""
        chosen = {}
        for name, was, now in sorted(editor.differing(node_of(old), node_of(new))):
            change = Change(join(path, name), was, now)
            wanted = change if key_file or not self._paths else self._wanted(change, old, new)
            if wanted and not same(editor, was, wanted.new):
                key = key_file or self._key_file(wanted, old, new)
                chosen[name] = self._entry(editor, wanted, key)
        return editor.edit(node_of(old), chosen)

    def _wanted(self, change: Change, *parents: Entry | None) -> Change | None:
        """As much of a change as the chosen paths call for."""
        database = databases.find(self._objects, self._trees, change.path, parents)
        parts = database.paths if database else (change.path,)
        if any(is_within(part, path) for part in parts for path in self._paths):
            return change
        if not any(is_within(path, change.path) for path in self._paths):
            return None
        # A chosen path lies below. If a file took this directory's place, that was not chosen.
        return change if change.new and change.new.is_dir else change._replace(new=None)

    def _key_file(self, change: Change, *parents: Entry | None) -> bytes | None:
        path, old, new = change
        if not (databases.is_side_file(path) or (old and old.is_dir) or (new and new.is_dir)):
            return None
        database = databases.find(self._objects, self._trees, path, parents)
        return database.key_file if database else None

    def _entry(self, editor: TreeEditor, change: Change, key_file: bytes | None) -> Entry | None:
        path, old, new = change
        if (skipped := self._skipped_as(change, key_file)) is not None:
            if has_work(editor, old, new, path):
                skipped.append(path)
            return old
        below = self._children(editor, path, old, new, key_file)
        if new and new.is_dir:
            is_left_over = new.content != EMPTY or os.path.basename(path) in _MOUNT_POINTS
            is_wanted = old or below != EMPTY or not is_left_over
            return replace(new, content=below) if is_wanted else None
        if old and below != EMPTY:
            if new is None:
                return replace(old, content=below)
            self.blocked.append(path)
        return new

    def _is_ignored(self, ignores: Ignores, path: bytes) -> bool:
        if ignores.ignored(self._new if ignores.mode(self._new, path) else self._old, path):
            return True
        if (origin := self._origin) is None:
            return False
        if not ignores.mode(origin.tree, path) and (
            ignores.mode(self._old, path) or not ignores.mode(None, path)
        ):
            return False  # The user has no such file, or has it only from an earlier apply.
        if _is_protected(origin, path) and not ignores.tracked(None, path):
            return True
        return ignores.ignored(origin.tree, path) or ignores.ignored(None, path)

    def _skipped_as(self, change: Change, key_file: bytes | None) -> list[bytes] | None:
        path, old, new = change
        if is_git(path):
            return self.git
        if self._ignores and self._is_ignored(self._ignores, key_file or path):
            return self.ignored
        if any(each and not (each.is_file or each.is_dir or each.is_link) for each in (old, new)):
            return self.special
        return None
