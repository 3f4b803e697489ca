"""The operations that only make, move or remove a name: fork, revert and discard."""

from typing import TYPE_CHECKING

from forkback.errors import UsageError
from forkback.repo.effects import take_back
from forkback.repo.report import Report, count
from forkback.trace.commit import Commit
from forkback.trace.history import Tip
from forkback.trace.operations import Operation

if TYPE_CHECKING:
    from forkback.repo.branch import Branch
    from forkback.repo.repo import Revision


def fork(revision: "Revision", branch: "Branch") -> None:
    repo, name = branch.repo, branch.name
    exists = UsageError(f"Branch {name!r} already exists. Choose another name, or discard it.")
    if repo._history.tip(name):
        raise exists
    with branch._locked(), repo._store.pinned(), repo._store.database.transaction():
        if repo._history.tip(name):
            raise exists
        source = repo._locate(revision)
        head = source.commit.id
        repo._history.move(name, Tip(head, source.applied))
        repo._operations.record(Operation(f"fork {source.label} as {name}", name, None, head))


def revert(branch: "Branch", target: Commit) -> Report:
    repo, name = branch.repo, branch.name
    with branch._writer() as writer:
        repo._history.position(target.id)  # Refuse a commit of another store before anything ends.
        notices = writer.park()
        before = writer.head.id
        if before == target.id:
            return Report(f"{name} is already at {target.short_id}.", (), notices)
        abandoned = list(repo._history.abandoned(before, target.id))
        # Before the name moves, so that a revert which is killed can be run again to finish.
        compensated, left = take_back(repo, name, abandoned)
        title = f"revert {name} to {target.short_id}"
        with repo._store.pinned(), repo._store.database.transaction():
            repo._history.position(target.id)  # `gc` may have run meanwhile.
            repo._history.set_head(name, target.id)
            operation = Operation(title, name, Tip(before), target.id, compensated=compensated)
            repo._operations.record(operation)
    steps = count(sum(commit.event.is_step for commit in abandoned), "step")
    return Report(
        f"Reverted {name} to {target.short_id}, leaving {steps} behind.", (), notices + left
    )


def discard(branch: "Branch") -> Report:
    repo, name = branch.repo, branch.name
    with branch._writer() as writer:
        notices = writer.park()
        with repo._store.pinned(), repo._store.database.transaction():
            repo._operations.record(Operation(f"discard {name}", name, repo._history.tip(name)))
            repo._history.move(name, None)
    return Report(f"Discarded {name}, which was at {writer.head.short_id}.", (), notices)
