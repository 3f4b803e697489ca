"""What the page's buttons do."""

from forkback.errors import ForkbackError
from forkback.repo.repo import Repo, core_of, existing
from forkback.repo.report import Report
from forkback.trace.operations import State


def fork(repo: Repo, step: str, name: str) -> Report:
    branch = repo.fork(step, name)
    return Report(f"Forked {name} from {branch.head.short_id}.", (), branch.notices)


def revert(repo: Repo, step: str, branch: str) -> Report:
    return existing(repo, branch).revert(step)


def undo(repo: Repo, title: str) -> Report:
    _expect(repo, "done", title)
    return repo.undo()


def redo(repo: Repo, title: str) -> Report:
    _expect(repo, "undone", title)
    return repo.redo()


def next_title(repo: Repo, state: State) -> str | None:
    """What `undo` would take next of the operations done, or `redo` of those undone."""
    found = core_of(repo).operations.next(state)
    return found[1].title if found else None


def _expect(repo: Repo, state: State, title: str) -> None:
    """Refuse if another operation came after the one that the page showed."""
    if next_title(repo, state) != title:
        raise ForkbackError(
            f"Nothing was changed, because another operation came after “{title}”. "
            "Look at the graph, and try again."
        )
