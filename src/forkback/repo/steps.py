"""What the log and the viewer tell about a step, beyond its event's own words."""

from itertools import islice

from forkback.repo.core import Core
from forkback.snapshot.checkpoints import Checkpoints
from forkback.snapshot.snapshot import Snapshot
from forkback.store.objects import DamagedError
from forkback.trace.commit import Commit
from forkback.trace.events import Noticed, Outcome


def step_at(core: Core, commit_id: str) -> str:
    """The id of the commit if it is a step, or else of the last step before it."""
    return next(core.history.steps(core.history.commit(commit_id))).id


def parent_steps(core: Core, commit: Commit) -> list[str]:
    return [step_at(core, parent) for parent in commit.parents]


def around(core: Core, commit: Commit) -> tuple[Snapshot, Snapshot]:
    """The snapshots before and after a step. A first step has changed nothing."""
    before = next(islice(core.history.steps(commit), commit.event.is_step, None), commit)
    return core.snapshot(before), core.snapshot(commit)


def processes_at(core: Core, commit: Commit) -> list[dict[str, str]]:
    try:
        snapshot = core.snapshot(commit)
    except DamagedError:
        return []  # The log must still lead to a sound step.
    lost = (
        Checkpoints(core.store).why_lost(snapshot.checkpoint) if snapshot.checkpoint else None
    ) or ""
    return [
        {"command": each.command, "restarted": each.restarted, "memory_lost": lost}
        for each in snapshot.processes
    ]


def remarks(commit: Commit) -> list[str]:
    """What could not be captured, and what cannot be taken back."""
    event = commit.event
    if not isinstance(event, Outcome):
        return list(event.notices) if isinstance(event, Noticed) else []
    if event.connections:
        return [*event.notices, f"Irreversible: it connected to {', '.join(event.connections)}."]
    if event.effect == "irreversible":
        return [*event.notices, "Irreversible."]
    return list(event.notices)


def warning(commit: Commit) -> str:
    """The remarks in one word, if there are any."""
    if isinstance(commit.event, Outcome) and commit.event.effect == "irreversible":
        return "irreversible"
    return "notice" if remarks(commit) else ""
