"""The forks that a meta-agent makes beside a user's branch. `undo` passes over them all."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from forkback import Branch, Commit, Repo
from forkback.errors import UsageError
from forkback.repo.repo import Revision
from forkback.threads import to_the_end


def side_name(branch: Branch, purpose: str) -> str:
    """A new name beneath a branch's, such as `main/best-1f0c9a`."""
    return f"{branch.name[:100]}/{purpose}-{secrets.token_hex(3)}"


def parked_fork(repo: Repo, commit: Commit, name: str) -> Branch:
    """A fork whose processes are parked at once, as it is only there to hold notes."""
    branch = repo.fork(commit, name, logged=False)
    repo.stop(branch)
    return branch


@asynccontextmanager
async def throwaway(repo: Repo, commit: Commit) -> AsyncIterator[Branch]:
    """A fork that is gone afterwards, with its processes."""
    name = f"throwaway-{secrets.token_hex(6)}"
    try:
        yield await to_the_end(repo.fork, commit, name, logged=False)
    finally:
        with suppress(UsageError):  # The fork may have failed, leaving no branch.
            await to_the_end(repo.discard, name, logged=False)


async def starting_point(repo: Repo, head: Commit, start: Revision | None) -> Commit:
    """An earlier step keeps the head's narrower permissions, as it does in a revert."""
    if start is None:
        return head
    step = repo.resolve(start)
    async with throwaway(repo, head) as fork:
        await to_the_end(fork.revert, step, logged=False)
        return fork.head
