"""An operation that writes files runs twice: to list them, and then to write what was listed.

Both runs take the same path, up to the moment of writing. So the list is never a guess, and a file
that changed in between is not written unseen.
"""

import os
from collections.abc import Callable
from functools import partial
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from forkback.errors import ConflictError, ForkbackError
from forkback.notices import Notices
from forkback.repo.core import Core
from forkback.repo.report import Proposal, Report, listed
from forkback.repo.workspace import counted_changes
from forkback.snapshot.resolution import OnConflict
from forkback.snapshot.tree import Change
from forkback.web.files import File, describe, tree_side


class Preview(Struct):
    old: str = ""
    new: str = ""
    """The two sides, for `patch`."""
    files: dict[str, File] = {}
    """Each under a digest of its change, by which the page confirms it."""
    notices: Notices = ()
    conflicts: list[File] = []
    obstacle: str = ""
    """Why the conflicts cannot be settled in the way that was asked for."""


class _StopError(Exception):
    def __init__(self, preview: Preview) -> None:
        self.preview = preview


def reviewed(
    core: Core, operation: Callable[..., Report], confirmed: frozenset[str] | None
) -> Report | Preview:
    """With nothing confirmed, stop the operation where it would begin to write files."""

    def review(proposal: Proposal) -> None:
        before, after = proposal.before, proposal.after
        changes = counted_changes(core.store.trees, before, after)
        files = {_digest(change): describe(change) for change in changes}
        if confirmed is None:
            raise _StopError(Preview(tree_side(before), tree_side(after), files, proposal.notices))
        if unseen := [file.path for digest, file in files.items() if digest not in confirmed]:
            raise ForkbackError(
                f"Nothing was written, because it would change {listed(unseen)} in a way that you "
                "did not confirm. Look at the list again."
            )

    try:
        return operation(review=review)
    except _StopError as stop:
        return stop.preview


def reviewed_with_conflicts(
    core: Core,
    operation: Callable[..., Report],
    on_conflict: OnConflict | None,
    confirmed: frozenset[str] | None,
) -> Report | Preview:
    """Until the user has chosen a side, a preview shows each conflict between markers."""
    if confirmed is not None:
        return reviewed(core, partial(operation, on_conflict=on_conflict), confirmed)
    try:
        return reviewed(core, operation, None)
    except ConflictError as error:
        paths = map(os.fsencode, error.paths)
        conflicts = [describe(Change(path, None, None), "conflict") for path in paths]
    try:
        found = reviewed(core, partial(operation, on_conflict=on_conflict or "markers"), None)
    except ConflictError as error:
        return Preview(conflicts=conflicts, obstacle=str(error))
    return replace(found, conflicts=conflicts) if isinstance(found, Preview) else found


def _digest(change: Change) -> str:
    sides = [entry and (entry.mode, entry.is_dir or entry.content) for entry in change[1:]]
    return sha256(repr((change.path, sides)).encode()).hexdigest()[:32]
