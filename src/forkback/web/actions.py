"""What the page's buttons do."""

import os
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from forkback.errors import ForkbackError
from forkback.repo.apply import apply as apply_revision
from forkback.repo.merge import merge as merge_revision
from forkback.repo.repo import Repo, core_of, existing
from forkback.repo.report import Report
from forkback.repo.steps import step_at
from forkback.repo.undo import undo_or_redo
from forkback.snapshot.resolution import OnConflict
from forkback.trace.operations import State
from forkback.web.review import Preview, reviewed, reviewed_with_conflicts


class Logged(Struct):
    """An operation in the log. Titles repeat, so the page names one by its number."""

    number: int
    title: str
    writes_workspace: bool


class Done(Struct):
    report: Report
    undo: Logged | None = None
    """The operation that this made, if it made one."""


def fork(repo: Repo, step: str, name: str) -> Done | Preview:
    def run() -> Report:
        branch = repo.fork(step, name)
        return Report(f"Forked {name} from {branch.head.short_id}.", (), branch.notices)

    return _offering_undo(repo, run)


def revert(repo: Repo, step: str, branch: str, head: str) -> Done | Preview:
    """`head` is the step from which the page counted what would be left behind."""
    moving = existing(repo, branch)
    if step_at(core_of(repo), moving.head.id) != head:
        raise ForkbackError(
            f"Nothing was changed, because {branch} has just moved. Check the count, and try again."
        )
    return _offering_undo(repo, partial(moving.revert, step))


def apply(
    repo: Repo,
    revision: str,
    ignored: bool = False,
    keys: tuple[str, ...] = (),
    on_conflict: OnConflict | None = None,
    confirmed: frozenset[str] | None = None,
) -> Done | Preview:
    core, paths = core_of(repo), [os.fsdecode(unquote_to_bytes(key)) for key in keys]
    write = partial(apply_revision, core, revision, ignored=ignored, paths=paths)
    run = partial(reviewed_with_conflicts, core, write, on_conflict, confirmed)
    return _offering_undo(repo, run)


def merge(
    repo: Repo,
    revision: str,
    into: str,
    on_conflict: OnConflict | None = None,
    confirmed: frozenset[str] | None = None,
) -> Done | Preview:
    core = core_of(repo)
    write = partial(merge_revision, core, revision, existing(repo, into).name)
    run = partial(reviewed_with_conflicts, core, write, on_conflict, confirmed)
    return _offering_undo(repo, run)


def undo(repo: Repo, number: int, confirmed: frozenset[str] | None = None) -> Done | Preview:
    return _walk(repo, "done", number, confirmed)


def redo(repo: Repo, number: int, confirmed: frozenset[str] | None = None) -> Done | Preview:
    return _walk(repo, "undone", number, confirmed)


def next_operation(repo: Repo, state: State) -> Logged | None:
    """What `undo` would take next of the operations done, or `redo` of those undone."""
    if found := core_of(repo).operations.next(state):
        number, operation = found
        return Logged(number, operation.title, bool(operation.written))
    return None


def _walk(
    repo: Repo, state: State, number: int, confirmed: frozenset[str] | None
) -> Done | Preview:
    operation = next_operation(repo, state)
    if not operation or operation.number != number:
        raise ForkbackError(
            "Nothing was changed, because that is no longer the latest operation. "
            "Look at the graph, and try again."
        )
    core = core_of(repo)
    result = reviewed(core, partial(undo_or_redo, core, back=state == "done"), confirmed)
    return Done(result) if isinstance(result, Report) else result


def _offering_undo(repo: Repo, run: Callable[[], Report | Preview]) -> Done | Preview:
    before = next_operation(repo, "done")
    if isinstance(result := run(), Preview):
        return result
    after = next_operation(repo, "done")
    return Done(result, after if after != before else None)
