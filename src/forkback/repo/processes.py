"""Listing and stopping what runs in the branches."""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from forkback.errors import BusyError
from forkback.repo.report import Report

if TYPE_CHECKING:
    from forkback.repo.branch import Branch
    from forkback.repo.repo import Repo


class BranchProcess(Struct, frozen=True):
    branch: str
    pid: int
    """As the branch's own commands see it."""
    state: Literal["running", "parked"]
    """One that is parked comes back with the branch's next command."""
    command: str
    restarted: str
    """Why it was started anew in this branch, instead of restored with its memory."""


def ps(repo: "Repo") -> list[BranchProcess]:
    live = repo._driver.running() if repo._driver else {}
    return [
        BranchProcess(
            branch.name,
            process.pid,
            "running" if branch.name in live else "parked",
            process.command,
            process.restarted,
        )
        for branch in repo.branches()
        for process in live.get(branch.name, repo._store.snapshot(branch.head.snapshot).processes)
    ]


def stop(branch: "Branch") -> Report:
    with branch._writer() as writer:
        notices = writer.park()
    return Report(f"Stopped {branch.name}.", (), notices)


def stop_all(repo: "Repo") -> Report:
    notices: list[str] = []
    busy = []
    for branch in repo.branches():
        try:
            notices += (f"{branch.name}: {notice}" for notice in stop(branch).notices)
        except BusyError:
            busy.append(branch.name)
    if busy:
        problem = (
            f"Stopped every branch but {', '.join(busy)}, where a command or an agent is at work. "
            "Interrupt it or let it finish, and stop again."
        )
        raise BusyError("\n".join([*notices, problem]))
    if repo._driver:
        repo._driver.shut_down()
    return Report("Stopped every branch.", (), tuple(notices))
