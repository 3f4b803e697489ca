"""Waking, listing and stopping what runs in the branches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from forkback.errors import BusyError, ForkbackError, UsageError
from forkback.notices import Notice, Notices
from forkback.repo.core import Core
from forkback.repo.report import Report
from forkback.sandbox.protocol import Driver, Sandbox
from forkback.trace.commit import Commit


class BranchProcess(Struct, frozen=True):
    branch: str
    pid: int
    """This is the id that the branch's own commands see."""
    state: Literal["running", "parked"]
    """One that is parked comes back with the branch's next command."""
    command: str
    restarted: str
    """Why it was started anew in this branch, instead of restored with its memory."""


def wake(core: Core, name: str, head: Commit, *, strict: bool = False) -> Notices:
    """Bring back a commit's processes in a branch's sandbox, and say how that went."""
    return core.driver.sandbox(name).wake(head.snapshot, strict=strict) if core.driver else ()


def wake_moved(core: Core, name: str, head: Commit) -> Notices:
    """Wake a branch that has moved. The move cannot fail any more, so an error is a notice."""
    try:
        return wake(core, name, head)
    except ForkbackError as error:
        text = f"The background processes are not back yet. {error}"
        return (Notice("processes-not-back", text),)


def check_restorable(core: Core, commit: Commit) -> None:
    if core.driver:
        with scratch_sandbox(core.driver) as sandbox:
            sandbox.wake(commit.snapshot, strict=True)


@contextmanager
def scratch_sandbox(driver: Driver) -> Iterator[Sandbox]:
    sandbox = driver.sandbox(f"~{os.urandom(6).hex()}")  # No branch can have such a name.
    try:
        yield sandbox
    finally:
        sandbox.drop()


def ps(core: Core) -> list[BranchProcess]:
    if (driver := core.driver) is None:
        return []
    live = driver.running()
    return [
        BranchProcess(
            name, each.pid, "running" if name in live else "parked", each.command, each.restarted
        )
        for name, head in core.history.heads().items()
        for each in live.get(name) or driver.sandbox(name).parked(head.snapshot)
    ]


def stop(core: Core, name: str) -> Report:
    with core.writer(name) as writer:
        notices = writer.park()
    return Report(f"Stopped {name}.", (), notices)


def stop_all(core: Core) -> Report:
    notices: list[Notice] = []
    busy = []
    for name in core.history.tips():
        try:
            notices += (Notice(each.code, f"{name}: {each}") for each in stop(core, name).notices)
        except BusyError:
            busy.append(name)
        except UsageError:
            if core.exists(name):  # A branch that was discarded just now needs no stopping.
                raise
    if busy:
        problem = (
            f"Stopped every branch but {', '.join(busy)}, where a command or an agent is at work. "
            "Interrupt it or let it finish, and stop again."
        )
        raise BusyError("\n".join([*notices, problem]))
    if core.driver:
        core.driver.shut_down()
    return Report("Nothing runs in any branch now.", (), tuple(notices))
