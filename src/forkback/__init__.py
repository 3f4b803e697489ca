"""Run AI agents so that any step can be forked, reverted or replayed."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forkback.errors import ConflictError as ConflictError
    from forkback.errors import ForkbackError as ForkbackError
    from forkback.repo.branch import Branch as Branch
    from forkback.repo.repo import Repo as Repo
    from forkback.trace.commit import Commit as Commit

# Loaded on first use, so that `forkback exec` does not pay for the agent's imports.
_HOMES = {
    "Branch": "repo.branch",
    "Commit": "trace.commit",
    "ConflictError": "errors",
    "ForkbackError": "errors",
    "Repo": "repo.repo",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'forkback' has no attribute {name!r}")
    return getattr(import_module(f"forkback.{_HOMES[name]}"), name)
