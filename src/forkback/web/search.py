"""Which steps did this? Both answers cover every branch, and the steps that were left behind."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from forkback.repo.core import Core
from forkback.repo.differences import change_at, how, name, within
from forkback.repo.repo import Repo, core_of
from forkback.repo.report import readable
from forkback.repo.steps import around
from forkback.sandbox.screen import without_escapes
from forkback.snapshot.merge import same
from forkback.trace.commit import Commit

_COMMITS_AT_ONCE = 500
_CONTEXT = 40


def search(repo: Repo, text: str) -> dict[str, str]:
    """The steps that have a text in their words or in a path that they changed, and where."""
    core, wanted = core_of(repo), re.compile(re.escape(text), re.IGNORECASE)
    found = {}
    with core.store.pinned():
        for step in _steps(core):
            if where := _in_paths(core, step, wanted) or _in_words(step, wanted):
                found[step.id] = where
    return found


def history(repo: Repo, key: str) -> dict[str, str]:
    """The steps that changed a file or a directory, oldest first, and how."""
    core, path = core_of(repo), unquote_to_bytes(key)
    trees = core.store.trees
    with core.store.pinned():
        changes = ((step, change_at(trees, *around(core, step), path)) for step in _steps(core))
        return {step.id: how(each) for step, each in changes if not same(trees, each.old, each.new)}


def _steps(core: Core) -> Iterator[Commit]:
    position = 0
    while rows := list(core.history.stored_after(position, _COMMITS_AT_ONCE)):
        yield from (commit for commit, _ in rows if commit.event.is_step)
        position = core.history.position(rows[-1][0].id)


def _in_paths(core: Core, step: Commit, wanted: re.Pattern[str]) -> str:
    trees, sides = core.store.trees, around(core, step)
    for root in (b"", b"/"):
        for change in within(trees, change_at(trees, *sides, root)):
            if wanted.search(os.fsdecode(change.path)):
                return f"{how(change)} {readable(name(change))}"
    return ""


def _in_words(step: Commit, wanted: re.Pattern[str]) -> str:
    for recorded in (step.event.details(), step.event.summary()):
        text = without_escapes(recorded)
        if match := wanted.search(text):
            start, end = max(match.start() - _CONTEXT, 0), match.end() + _CONTEXT
            excerpt = " ".join(text[start:end].split())
            return f"{'…' if start else ''}{excerpt}{'…' if end < len(text) else ''}"
    return ""
