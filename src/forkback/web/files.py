"""What differs between two commits, a file at a time, so that a huge step stays cheap to open."""

import re
from stat import filemode
from urllib.parse import quote_from_bytes, unquote_to_bytes

from forkback.errors import UsageError
from forkback.repo.diff import compared
from forkback.repo.repo import Repo, core_of
from forkback.repo.report import count, listed, readable
from forkback.repo.workspace import changed_paths
from forkback.snapshot.patch import patch as git_patch
from forkback.snapshot.tree import Change, Entry

_FILES = 300
_FILE_SIZE = 1_000_000
_LINES = 2000
_LINE_LENGTH = 2000
# A file that became a link has two.
_HEADER = re.compile(r"^diff --git .*?(?=^@@|\Z)", re.MULTILINE | re.DOTALL)
_SEE_ALL = "`forkback diff` prints everything."


def changes(repo: Repo, old: str, new: str) -> dict[str, object]:
    core = core_of(repo)
    trees = core.store.trees
    with core.store.pinned():
        before, chosen = compared(core, old, new)
        paths = changed_paths(trees, before, chosen.tree)
        files = [_file(_change(repo, before, chosen.tree, path)) for path in paths[:_FILES]]
    notes = [f"Also changed, and ignored by Git: {listed(chosen.ignored)}."] * bool(chosen.ignored)
    if len(paths) > _FILES:
        notes.append(f"And {count(len(paths) - _FILES, 'more file')}. {_SEE_ALL}")
    return {"count": len(paths), "files": files, "notes": notes}


def patch(repo: Repo, old: str, new: str, key: str) -> dict[str, object]:
    """The hunks of one file, with a note on whatever they do not show."""
    core = core_of(repo)
    with core.store.pinned():
        change = _change(repo, _workspace(repo, old), _workspace(repo, new), unquote_to_bytes(key))
        if change.old == change.new:
            raise UsageError("There is no such change between these steps. Reload the page.")
        if any(entry and entry.size > _FILE_SIZE for entry in (change.old, change.new)):
            return {"lines": [], "note": f"This file is too large to show. {_SEE_ALL}"}
        text = readable(git_patch(core.store.objects, change))
    lines = _HEADER.sub("", text).split("\n")[:-1]
    note = ""
    if len(lines) > _LINES or any(len(line) > _LINE_LENGTH for line in lines):
        note = f"This diff is cut short. {_SEE_ALL}"
    elif "\nGIT binary patch\n" in text:
        note = "A binary file."
    elif change.old and change.new and change.old.mode != change.new.mode:
        note = f"Its mode went from {filemode(change.old.mode)} to {filemode(change.new.mode)}."
    elif not lines:
        note = "It is empty."
    return {"lines": [line[:_LINE_LENGTH] for line in lines[:_LINES]], "note": note}


def _workspace(repo: Repo, revision: str) -> Entry:
    return core_of(repo).snapshot(repo.resolve(revision)).workspace


def _change(repo: Repo, old: Entry, new: Entry, path: bytes) -> Change:
    find = core_of(repo).store.trees.find
    return Change(path, find(old, path), find(new, path))


def _file(change: Change) -> dict[str, str]:
    how = "added" if not change.old else "changed" if change.new else "removed"
    return {"path": readable(change.path), "key": quote_from_bytes(change.path), "how": how}
