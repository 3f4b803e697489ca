"""What differs between two sides, a file at a time, so that a huge step stays cheap to open."""

import re
from urllib.parse import quote_from_bytes, unquote_to_bytes

from msgspec import Struct
from msgspec.structs import replace

from forkback.errors import UsageError
from forkback.notices import shortened
from forkback.repo.changes import sizes
from forkback.repo.core import Core
from forkback.repo.differences import (
    LARGEST_TEXT,
    Area,
    change_at,
    differences,
    explain,
    how,
    is_directory,
    name,
    within,
)
from forkback.repo.repo import Repo, core_of
from forkback.repo.report import readable
from forkback.repo.steps import around
from forkback.snapshot import lines
from forkback.snapshot.patch import patch as git_patch
from forkback.snapshot.patch import patch_of_contents
from forkback.snapshot.snapshot import Snapshot
from forkback.snapshot.tree import EMPTY_DIRECTORY, Change, Entry

_FILES = 300
_MARKED_FILES = 5
_LINES = 2000
_LINE_LENGTH = 2000
# A file that became a link has two headers.
_HEADER = re.compile(r"^diff --git .*?(?=^@@|\Z)", re.MULTILINE | re.DOTALL)
_TREE = re.compile(r"tree:([0-9a-f]{64})")
_SEE_ALL = "`forkback diff --all` prints all of a file in the workspace."


class File(Struct):
    path: str
    key: str
    """The path's exact bytes, in a form that an address can hold."""
    how: str


class Listing(Struct):
    count: int
    files: list[File]
    """The first of them."""


def describe(change: Change, word: str = "") -> File:
    return File(readable(name(change)), quote_from_bytes(change.path), word or how(change))


def tree_side(tree: Entry) -> str:
    """A side is a revision, or in this form a tree that no commit holds."""
    return f"tree:{tree.content.hex()}"


def changes(repo: Repo, old: str, new: str) -> dict[Area, Listing]:
    core = core_of(repo)
    with core.store.pinned():
        found = differences(core, _snapshot(core, old), _snapshot(core, new))
    return {area: _listing(each, _FILES) for area, each in found.items()}


def marks(repo: Repo, steps: str) -> list[dict[Area, Listing]]:
    """What each of some steps changed, as briefly as a row says it."""
    core = core_of(repo)
    with core.store.pinned():
        ignores, commits = core.workspace.ignores(), map(core.resolve, steps.split(","))
        return [
            {area: _listing(each, _MARKED_FILES) for area, each in found.items() if each}
            for found in (differences(core, *around(core, step), ignores) for step in commits)
        ]


def patch(repo: Repo, old: str, new: str, key: str) -> dict[str, object]:
    """The hunks of a file or the files in a directory, with remarks on what those do not show."""
    core = core_of(repo)
    with core.store.pinned():
        sides = (_snapshot(core, old), _snapshot(core, new))
        change = change_at(core.store.trees, *sides, unquote_to_bytes(key))
        if change.old == change.new:
            raise UsageError("There is no such change between these steps. Reload the page.")
        remarks = explain(core, change)
        if is_directory(change):
            inside = _listing(list(within(core.store.trees, change)), _FILES)
            return {"inside": inside, "remarks": remarks or ["It is an empty directory."]}
        hunks, more = _hunks(core, change)
    return {"lines": hunks, "remarks": remarks + more}


def _hunks(core: Core, change: Change) -> tuple[list[str], list[str]]:
    if max(sizes(change)) > LARGEST_TEXT:
        return [], [f"This file is too large to show. {_SEE_ALL}"]
    text, remarks = _patch(core, change)
    found = _HEADER.sub("", text).split("\n")[:-1]
    if len(found) > _LINES or any(len(line) > _LINE_LENGTH for line in found):
        remarks.append(f"This diff is cut short. {_SEE_ALL}")
    if change.path.startswith(b"/") and not change.old:
        remarks.append("If the machine has a version of its own, that is not recorded.")
    if "\nGIT binary patch\n" in text:
        remarks.append("A binary file.")
    elif not any(sizes(change)) and any(entry and entry.is_file for entry in change[1:]):
        remarks.append("It is empty.")
    return [shortened(line, _LINE_LENGTH) for line in found[:_LINES]], remarks


def _patch(core: Core, change: Change) -> tuple[str, list[str]]:
    """A change of every line's ending would hide the other edits, so it is taken out."""
    objects, (path, old, new) = core.store.objects, change
    if old and new and old.is_file and new.is_file:
        texts = [objects.content(side.content, side.size) for side in (old, new)]
        if set(map(lines.endings, texts)) == {"CRLF", "LF"} and not any(
            map(lines.is_binary, texts)
        ):
            text = readable(
                patch_of_contents(path, *(each.replace(b"\r\n", b"\n") for each in texts))
            )
            return text, ["The diff leaves the line endings out."] if text else []
    return readable(git_patch(objects, change)), []


def _listing(found: list[Change], limit: int) -> Listing:
    return Listing(len(found), [describe(change) for change in found[:limit]])


def _snapshot(core: Core, side: str) -> Snapshot:
    if tree := _TREE.fullmatch(side):
        return Snapshot(replace(EMPTY_DIRECTORY, content=bytes.fromhex(tree[1])))
    return core.snapshot(core.resolve(side))
