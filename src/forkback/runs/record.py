"""A run is a branch with a note at each change of its status. Nothing else is kept of it."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from forkback.agent.conversation import Conversation
from forkback.agent.decisions import Command
from forkback.agent.folds import line_of
from forkback.agent.recovery import close_open_calls
from forkback.agent.run import MAX_STEPS
from forkback.agent.state import Reducers
from forkback.agent.transcript import user_message
from forkback.errors import BusyError
from forkback.repo.repo import Branch, Repo, core_of, writer_of
from forkback.runs.shapes import UNFINISHED, Status
from forkback.store.tables import Keys
from forkback.trace.commit import Commit
from forkback.trace.conversation import Decided, ModelSaid, UserSaid
from forkback.trace.events import Noted, Record

BY = "run"
_CANCEL_PATIENCE = 60
_searched: dict[str, tuple[Commit, Commit]] = {}
"""For each run with steps since its latest mark: the head at the last search, and what it found."""


class Mark(Record, frozen=True, kw_only=True):
    """A change of status. For `running` it holds the request, so any process can carry that out."""

    branch: str
    status: Status
    decisions: dict[str, Any] | None = None
    max_steps: int = MAX_STEPS
    request: str | None = None
    """A digest of the request that made the run, to tell a retry from another use of its key."""
    error: str | None = None

    def as_note(self) -> Noted:
        return Noted(by=BY, text=self.status, data=msgspec.to_builtins(self))


def mark_in(commit: Commit) -> Mark | None:
    if isinstance(commit.event, Noted) and commit.event.by == BY:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(commit.event.data, Mark)
    return None


def marks(branch: Branch) -> Iterator[Mark]:
    """Newest first, without those of the run that it was forked from.

    A pulled mark never counts as running, because anyone may have written its request.
    """
    core = core_of(branch)
    for commit in line_of(branch.repo, _last_marked(branch)) if core.exists(branch.name) else ():
        if (mark := mark_in(commit)) and mark.branch == branch.name:
            is_elsewhere = mark.status == "running" and core.history.is_pulled(commit)
            yield replace(mark, status="cancelled") if is_elsewhere else mark


def _last_marked(branch: Branch) -> Commit:
    """Clients ask for a status often, so a search reads only the steps since the one before it."""
    head, (searched, found) = branch.head, _searched.pop(branch.name, (None, None))
    for commit in line_of(branch.repo, head):
        if found and commit == searched:
            commit = found
            break
        if mark_in(commit):
            break
    if commit is not head:
        _searched[branch.name] = head, commit
    return commit


def status_of(branch: Branch) -> Status | None:
    return next((mark.status for mark in marks(branch)), None)


def remaining(branch: Branch) -> tuple[Command | None, int]:
    """What is left of the latest request: its decisions, until they are written, and its steps."""
    mark = next(marks(branch))
    line = line_of(branch.repo, branch.head)
    since = [each.event for each in takewhile(lambda commit: mark_in(commit) != mark, line)]
    steps = max(1, mark.max_steps - sum(isinstance(event, ModelSaid) for event in since))
    if mark.decisions and not any(isinstance(event, Decided) for event in since):
        return Command({"decisions": mark.decisions}), steps
    return None, steps


def write(branch: Branch, mark: Mark, reducers: Reducers, prompt: str | None = None) -> None:
    """A prompt is written with its mark, so that no later message can overtake it."""
    with Conversation.open(branch, reducers) as conversation:
        if prompt:
            close_open_calls(conversation, new_prompt=True)
            conversation.receive()
        with core_of(branch).atomic():
            cancellations(branch.repo).remove([branch.name])
            conversation.record(mark.as_note())
            if prompt:
                conversation.record(UserSaid(message=user_message(prompt)))


def claim(branch: Branch) -> AbstractContextManager[object]:
    """Lock a run for this process, even while it has no writer. A process that dies lets go."""
    return core_of(branch).locked(f"{branch.name}@claim")


def is_claimed(branch: Branch) -> bool:
    with suppress(BusyError), claim(branch):
        return False
    return True


def cancellations(repo: Repo) -> Keys[str]:
    """The names of the runs that are asked to stop. Like an inbox, any process can add to it."""
    return Keys(core_of(repo).store.database, "cancellations")


def cancel(branch: Branch) -> None:
    """End a run and its processes, whichever process is in charge of it. It blocks."""
    if status_of(branch) not in UNFINISHED:
        return
    asked = cancellations(branch.repo)
    asked.add(branch.name)
    deadline = time.monotonic() + _CANCEL_PATIENCE
    while time.monotonic() < deadline:
        with suppress(BusyError), claim(branch), writer_of(branch) as writer:
            writer.park()
            with core_of(branch).atomic():
                if status_of(branch) in UNFINISHED:
                    writer.append(Mark(branch=branch.name, status="cancelled").as_note())
                asked.remove([branch.name])
            return
        time.sleep(0.02)
    raise BusyError(f"The run on {branch.name} was told to stop, and has not yet. Try again.")
