"""Walking back and forward through the log of operations."""

from collections.abc import Iterator

from msgspec.structs import replace

from forkback.errors import ForkbackError
from forkback.notices import Notice, Notices
from forkback.repo import apply, confine
from forkback.repo.core import Core
from forkback.repo.effects import reaches_outside
from forkback.repo.processes import wake_moved
from forkback.repo.report import Report, Review, count
from forkback.trace.events import Idled
from forkback.trace.operations import Operation, State


def undo_or_redo(core: Core, *, back: bool, review: Review | None = None) -> Report:
    """Undo the latest operation that stands, or redo the one that was undone last."""
    state: State = "undone" if back else "done"
    with core.workspace.locked() as notices:
        found = core.operations.next("done" if back else "undone")
        if found is None:
            raise ForkbackError(
                "There is no operation to undo. To take back a step, use `forkback revert`."
                if back
                else "There is no undone operation to redo."
            )
        number, operation = found
        paths: tuple[str, ...] = ()
        if operation.written:
            with core.store.pinned(), apply.reversing(core, operation, review, back=back) as paths:
                core.operations.update(number, state, operation)
        else:
            notices += tuple(dict.fromkeys(_swap(core, number, operation, state)))
    if operation.compensated and back:
        text = "What the revert's undo functions took back is not done again."
        notices += (Notice("undone-stays-undone", text),)
    return Report(f"{'Undid' if back else 'Redid'} {operation.title}.", paths, notices)


def _swap(core: Core, number: int, operation: Operation, state: State) -> Notices:
    """Move a branch to where the operation remembers it, and remember where it is now."""
    name, other = operation.branch, operation.other
    with core.locked(name) as lock:
        notices = core.end_sandbox(lock)
        with core.transaction(None, lock) as tx:
            present = tx.before
            if other is None:
                tx.remove()
            elif present and operation.left_at:
                confine.move_within(core, tx, core.history.commit(other.head))
            else:
                tx.place(other)
            left_at = core.head(name).id if other else None
            core.operations.update(
                number, state, replace(operation, other=present, left_at=left_at)
            )
        if other:
            notices += wake_moved(core, name, core.head(name))
    if present and present.head != operation.left_at:
        notices += tuple(_set_aside(core, operation, present.head, state))
    return notices


def _set_aside(core: Core, operation: Operation, head: str, state: State) -> Iterator[Notice]:
    history, left_at = core.history, operation.left_at
    later = list(history.abandoned(head, left_at) if left_at else history.reachable([head]))
    if all(isinstance(commit.event, Idled) for commit in later):
        return
    steps = sum(commit.event.is_step for commit in later)
    work = count(steps, "later step") if steps else "the later background work"
    yield Notice(
        "steps-set-aside",
        f"Set aside {work} of {operation.branch}. To have that work again, run "
        f"`forkback {'redo' if state == 'undone' else 'undo'}` now, or "
        f"`forkback fork {head[:10]} NAME` later.",
    )
    if reaches_outside(later):
        text = "What was done there outside the sandbox is not taken back."
        yield Notice("effect-not-undone", text)
