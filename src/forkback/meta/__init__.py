"""Agents over agents: what cheap forks make possible, built on the public API alone."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forkback.meta.budget import Budget as Budget
    from forkback.meta.budget import BudgetError as BudgetError

# Loaded on first use, so that `forkback bisect` does not pay for the agent's imports.
# No module may have the name of an export, which it would hide once imported.
_HOMES = {
    "Budget": "budget",
    "BudgetError": "budget",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'forkback.meta' has no attribute {name!r}")
    return getattr(import_module(f"forkback.meta.{_HOMES[name]}"), name)
