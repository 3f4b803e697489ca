"""What differs between two commits, a file at a time, so that a huge step stays cheap to open."""

import re
from stat import filemode
from urllib.parse import quote_from_bytes, unquote_to_bytes

from forkback.errors import UsageError
from forkback.repo.changes import changes as compare
from forkback.repo.changes import kind, sizes
from forkback.repo.repo import Repo, core_of
from forkback.repo.report import count, listed, readable
from forkback.snapshot.patch import patch as git_patch
from forkback.snapshot.tree import Change

_FILES = 300
_FILE_SIZE = 1_000_000
_LINES = 2000
_LINE_LENGTH = 2000
# A file that became a link has two headers.
_HEADER = re.compile(r"^diff --git .*?(?=^@@|\Z)", re.MULTILINE | re.DOTALL)
_SEE_ALL = "`forkback diff` prints everything."


def changes(repo: Repo, old: str, new: str) -> dict[str, object]:
    with compare(core_of(repo), old, new) as found:
        paths, ignored = found.paths, found.selection.ignored
        files = [_file(found.at(path)) for path in paths[:_FILES]]
    notes = [f"Also changed, and ignored by Git: {listed(ignored)}."] if ignored else []
    if len(paths) > _FILES:
        notes.append(f"And {count(len(paths) - _FILES, 'more file')}. {_SEE_ALL}")
    return {"count": len(paths), "files": files, "notes": notes}


def patch(repo: Repo, old: str, new: str, key: str) -> dict[str, object]:
    """The hunks of one file, with a note on whatever they do not show."""
    core, path = core_of(repo), unquote_to_bytes(key)
    with core.store.pinned():
        sides = (core.snapshot(core.resolve(each)).workspace for each in (old, new))
        change = Change(path, *(core.store.trees.find(side, path) for side in sides))
        if change.old == change.new:
            raise UsageError("There is no such change between these steps. Reload the page.")
        if max(sizes(change)) > _FILE_SIZE:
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


def _file(change: Change) -> dict[str, str]:
    path = change.path
    return {"path": readable(path), "key": quote_from_bytes(path), "how": kind(change)}
