"""Taking back what abandoned steps did outside their sandbox, and listing what cannot be."""

from collections.abc import Callable, Iterable
from functools import reduce
from importlib import import_module

from forkback.notices import Notice, Notices, shortened
from forkback.repo.core import Core
from forkback.trace.commit import Commit
from forkback.trace.events import Intent, Outcome, Undo


def take_back(core: Core, branch: str, abandoned: list[Commit]) -> tuple[bool, Notices]:
    """Run the undo functions in the order given. Return whether any worked, and notices."""
    compensated, notices = False, []
    if abandoned and isinstance(abandoned[0].event, Intent):
        text = f"Its outcome is unknown, so not undone: {_step(abandoned[0])}"
        notices.append(Notice("effect-unknown", text))
    for commit in abandoned:
        outcome = commit.event
        if not isinstance(outcome, Outcome):
            continue
        if outcome.undo:
            problem = _compensate(core, branch, commit, outcome.undo)
            compensated |= problem is None
            if problem:
                text = f"Not undone, as {problem}: {_step(commit)}"
                notices.append(Notice("effect-not-undone", text))
            else:
                notices.append(Notice("effect-undone", f"Undone: {_step(commit)}"))
        if outcome.connections:
            reached = ", ".join(outcome.connections)
            text = f"Irreversible, as it connected to {reached}: {_step(commit)}"
            notices.append(Notice("effect-irreversible", text))
        elif outcome.effect == "irreversible":
            notices.append(Notice("effect-irreversible", f"Irreversible: {_step(commit)}"))
    return compensated, tuple(notices)


def reaches_outside(commits: Iterable[Commit]) -> bool:
    outcomes = (commit.event for commit in commits if isinstance(commit.event, Outcome))
    return any(outcome.undo or outcome.effect == "irreversible" for outcome in outcomes)


def _compensate(core: Core, branch: str, commit: Commit, undo: Undo) -> str | None:
    """Run one step's undo function. If its effect was not taken back, return the reason."""
    ran, key = core.history.compensated, bytes.fromhex(commit.id)
    if core.history.is_pulled(commit):
        return "it was pulled from another store"
    if (owner := core.history.written_on(commit)) != branch:
        return f"it was done on {owner}"
    if key in ran:
        return f"{undo.function} has already run once"
    try:
        function = _load(undo.function)
    except (Exception, SystemExit) as error:
        return f"{undo.function} could not be loaded ({error})"
    ran.add(key)
    try:
        function(**undo.arguments)
    except Exception as error:
        return f"{undo.function} failed ({str(error) or type(error).__name__})"
    return None


def _load(path: str) -> Callable[..., object]:
    module, _, name = path.partition(":")
    function: object = reduce(getattr, name.split("."), import_module(module))
    if not callable(function):
        raise TypeError("it is not a function")
    return function


def _step(commit: Commit) -> str:
    return f"{commit.short_id} {' '.join(shortened(commit.event.summary(), 120).split())}"
