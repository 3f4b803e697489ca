"""The operations that only make, move or remove a name: fork, revert, restrict and discard."""

from msgspec.structs import replace

from forkback import settings
from forkback.errors import ForkbackError, UsageError
from forkback.notices import Notice, Notices
from forkback.repo import confine
from forkback.repo.core import Core, Revision
from forkback.repo.effects import take_back
from forkback.repo.enforcement import check_enforced
from forkback.repo.processes import check_restorable, wake, wake_moved
from forkback.repo.report import Report, count
from forkback.trace.commit import Commit
from forkback.trace.events import Event, Merged, Outcome
from forkback.trace.history import Tip
from forkback.trace.permissions import Permissions


def fork(
    core: Core,
    revision: Revision,
    name: str,
    wanted: Permissions | None,
    *,
    strict: bool,
    logged: bool,
) -> Notices:
    """Make the branch, and return notices of how its processes came back.

    They wake before the name is written, so that a fork which fails leaves no branch behind.
    """
    saved = core.save_background(revision)
    source = core.locate(revision)
    head = source.commit
    narrowed = confine.narrowed(core, head, wanted) if wanted else None
    title = f"fork {source.label} as {name}" if logged else None
    # This is checked before the lock too, whose error would only say that the name has a writer.
    _check_free(core, name)
    with core.locked(name) as lock:
        _check_free(core, name)
        try:
            # Processes must not wake with wider permissions, so a narrowed fork wakes them last.
            notices = () if narrowed else wake(core, name, head, strict=strict)
            with core.transaction(title, lock) as tx:
                tx.place(Tip(head.id, source.applied))
                if narrowed:
                    head = confine.confined(core, tx, head, narrowed)
            if narrowed:
                notices = check_enforced(core.driver, narrowed) + wake_moved(core, name, head)
        except ForkbackError:
            if core.driver:
                core.driver.sandbox(name).drop()
            raise
    return saved + notices


def branch_off(
    core: Core, head: Commit, first: Event, wanted: Permissions | None, name: str
) -> None:
    """Make a branch that goes on from a commit with the event `first`. It wakes no processes."""
    with core.transaction(None, name) as tx:
        if wanted:
            head = confine.confined(core, tx, head, confine.narrowed(core, head, wanted))
        tx.append(first, (head.id,), head.snapshot)


def create(core: Core, name: str, tip: Tip) -> None:
    """Give a name to a commit. It wakes no processes, and it is not an operation for `undo`."""
    with core.transaction(None, name) as tx:
        tx.place(tip)


def take_over(core: Core, name: str, fork: str) -> None:
    """Move a branch to the head of a stopped fork, take its unread messages, and remove it."""
    with (
        core.locked(name) as lock,
        core.locked(fork) as fork_lock,
        core.transaction(None, lock) as tx,
        core.transaction(None, fork_lock) as fork_tx,
    ):
        tx.move(core.head(fork).id)
        fork_tx.remove()
        core.move_messages(fork, name)


def revert(core: Core, name: str, target: Commit, *, strict: bool, logged: bool) -> Report:
    with core.writer(name) as writer:
        core.history.require(target.id)  # Refuse a commit of another store before anything ends.
        if strict or settings.STRICT.read():
            check_restorable(core, target)
        notices = writer.save_background()
        if writer.head.id == target.id:
            return Report(f"{name} is already at {target.short_id}.", (), notices)
        notices += writer.end_shared_jobs()
        before = writer.head.id
        if writer.sandbox:
            writer.sandbox.drop()
        abandoned = list(core.history.abandoned(before, target.id))
        # Undo functions run before the name moves, so a revert that is killed can be run again.
        compensated, left = take_back(core, name, abandoned)
        title = f"revert {name} to {target.short_id}" if logged else None
        with core.transaction(title, writer) as tx:
            head = confine.move_within(core, tx, target)
            core.history.record_revert(head, before)
            tx.compensated = compensated
        notices += wake_moved(core, name, head)
    steps = count(sum(commit.event.is_step for commit in abandoned), "step")
    return Report(
        f"Reverted {name} to {target.short_id}, leaving {steps} behind.", (), notices + left
    )


def pick(core: Core, name: str, commit: Commit, event: Event) -> Commit:
    if isinstance(event, Outcome):  # Its intent and its undo function stay with the original.
        effect = "irreversible" if event.undo else event.effect
        event = replace(event, intent=None, undo=None, effect=effect)
    with core.writer(name) as writer:
        held = core.snapshot(writer.head).permissions
        permissions = core.snapshot(commit).permissions.within(held)
        writer.end_sandbox()
        with core.transaction(None, writer) as tx:
            core.history.require(commit.id)  # `gc` may have run meanwhile.
            merged = (commit.id,) if isinstance(event, Merged) else ()
            picked = tx.append(event, (writer.head.id, *merged), commit.snapshot)
            confine.confined(core, tx, picked, permissions)
    return picked


def restrict(core: Core, name: str, wanted: Permissions) -> Report:
    with core.writer(name) as writer:
        permissions = confine.narrowed(core, writer.head, wanted)
        notices = check_enforced(core.driver, permissions)
        if permissions != core.snapshot(writer.head).permissions:
            notices += writer.end_sandbox()
            with core.transaction(None, writer) as tx:
                head = confine.confined(core, tx, writer.head, permissions)
            notices += wake_moved(core, name, head)
    return Report(f"The permissions of {name} are: {permissions.describe()}.", (), notices)


def discard(core: Core, name: str, *, logged: bool) -> Report:
    inbox = core.inbox(name)
    with core.writer(name) as writer:
        notices = writer.end_sandbox()
        with core.transaction(f"discard {name}" if logged else None, writer) as tx:
            tx.remove()
            unread = inbox.waiting()
            inbox.remove(unread)  # Otherwise the next branch of this name would get them.
    notices += tuple(
        Notice("message-unread", f"Never read, from {each.by}: {each.text}")
        for each in unread.values()
    )
    return Report(f"Discarded {name}, which was at {writer.head.short_id}.", (), notices)


def _check_free(core: Core, name: str) -> None:
    if core.exists(name):
        raise UsageError(f"Branch {name!r} already exists. Choose another name.")
