"""The steps, as the page reads them."""

import os
from contextlib import suppress
from hashlib import sha256
from itertools import islice

from forkback.errors import ForkbackError
from forkback.notices import shortened
from forkback.repo.repo import Repo, core_of
from forkback.repo.steps import parent_steps, processes_at, remarks, step_at, warning
from forkback.trace.commit import Commit
from forkback.trace.conversation import StateChange
from forkback.trace.messages import Image, Usage
from forkback.web.actions import next_operation

_COMMITS_AT_ONCE = 2000
_MESSAGES_AT_ONCE = 30
_ROW_LENGTH = 200
_MESSAGE_LENGTH = 2000
_STEP_LENGTH = 200_000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def graph(repo: Repo, after: str = "", version: str = "") -> dict[str, object] | None:
    """The steps stored since the commit `after`, oldest first. None if nothing has changed."""
    core = core_of(repo)
    # Names are read before commits, so that the page never has a name without its step.
    tips = core.history.tips()
    undo, redo = next_operation(repo, "done"), next_operation(repo, "undone")
    present = sha256(repr((tips, undo, redo, core.history.count())).encode()).hexdigest()[:16]
    if present == version:
        return None
    # If `gc` has removed that commit, the page starts again from the first one.
    start = 0
    with suppress(ForkbackError, ValueError):
        start = core.history.position(after)
    rows = list(core.history.stored_after(start, _COMMITS_AT_ONCE))
    page: dict[str, object] = {
        "after": rows[-1][0].id if rows else after if start else "",
        "skipped": core.history.count(up_to=start),
        "read": len(rows),
        "steps": [_row(repo, commit, branch) for commit, branch in rows if commit.event.is_step],
    }
    if len(rows) == _COMMITS_AT_ONCE:
        return page
    return page | {
        "version": present,
        "workspace": os.path.basename(repo.workspace),
        "branches": [(name, step_at(core, tip.head)) for name, tip in tips.items()],
        "undo": undo,
        "redo": redo,
    }


def step(repo: Repo, step: str) -> dict[str, object]:
    commit = repo.resolve(step)
    message = getattr(commit.event, "message", None)
    images = [part for part in getattr(message, "parts", ()) if isinstance(part, Image)]
    return _told(commit, _STEP_LENGTH) | {
        "model": getattr(message, "model", ""),
        "images": [image for image in images if image.media_type in _IMAGE_TYPES],
        "other_images": [each.media_type for each in images if each.media_type not in _IMAGE_TYPES],
        "trace_files": list(commit.event.files) if isinstance(commit.event, StateChange) else [],
        "processes": processes_at(core_of(repo), commit),
        "remarks": remarks(commit),
    }


def messages(repo: Repo, step: str) -> list[dict[str, object]]:
    """A step and those just before it, newest first."""
    steps = islice(core_of(repo).history.steps(repo.resolve(step)), _MESSAGES_AT_ONCE)
    return [_told(commit, _MESSAGE_LENGTH) for commit in steps]


def _row(repo: Repo, commit: Commit, branch: str) -> dict[str, object]:
    usage = getattr(commit.event, "usage", None)
    core = core_of(repo)
    return {
        "id": commit.id,
        "type": commit.type,
        "summary": shortened(commit.event.summary(), _ROW_LENGTH),
        "time": commit.time,
        "parents": parent_steps(core, commit),
        "branch": branch,
        "usage": usage if isinstance(usage, Usage) else {},
        "running": len(processes_at(core, commit)),
        "warning": warning(commit),
    }


def _told(commit: Commit, length: int) -> dict[str, object]:
    summary, details = commit.event.summary(), commit.event.details()
    return {
        "id": commit.id,
        "summary": shortened(summary, length),
        "details": shortened(details, length),
        "cut": max(len(summary), len(details)) > length,
    }
