"""One agent with one task on a branch of its own, as its supervisor sees it."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from forkback import Branch, Commit, Repo
from forkback.errors import UsageError
from forkback.meta.recording import ancestry
from forkback.meta.supervision.overlap import Place, edits, overlaps
from forkback.notices import shortened

Status = Literal["running", "done", "paused", "limit", "failed", "discarded", "conflict", "merged"]
_WIDTH = 160
_PLACES = 20


@dataclass(eq=False)
class Worker:
    """What a supervisor, and whoever started it, can read of a worker."""

    name: str
    task: str = field(repr=False)
    branch: Branch
    _start: Commit = field(repr=False)
    status: Status = "running"
    output: Any = None
    """Its final answer."""
    error: BaseException | None = None
    """Why it is `failed`, at its `limit` or in `conflict`."""

    def steps(self, limit: int | None = None) -> list[Commit]:
        """Its own steps, newest first."""
        own = ancestry(self.branch.repo, _head(self.branch, self._start), after=self._start)
        return list(islice((each for each in own if each.event.is_step), limit))

    def diff(self) -> str:
        """All that its workspace differs in from the start, as a patch."""
        return self._patch().decode(errors="replace")

    def view(self, steps: int = 5) -> str:
        """Its status, the lines that it has changed and its latest steps, in brief."""
        places = [str(each) for each in edits(self._patch())]
        changed = ", ".join(places[:_PLACES]) + (", ..." if places[_PLACES:] else "")
        lines = [f"{self.name} ({self.status}) has changed: {changed or 'nothing'}"]
        for step in reversed(self.steps(steps)):
            result = f" -> {step.event.details()[-_WIDTH:]}" if step.type == "tool" else ""
            gist = " ".join(f"{shortened(step.event.summary(), _WIDTH)}{result}".split())
            lines.append(f"  {step.short_id} {gist}")
        return "\n".join(lines)

    def _patch(self) -> bytes:
        return self.branch.repo.diff(self._start, _head(self.branch, self._start)).patch


def changed_by_both(start: Commit, ours: Branch, theirs: Branch, handed: bool) -> set[Place]:
    """The lines that two workers have changed, each in its own way.

    If either was `handed` another's sandbox, they may have a later base in common than the start.
    """
    repo, base = ours.repo, start
    first, second = _head(ours, start), _head(theirs, start)
    if handed:
        shared = _ancestors(repo, first, start) & _ancestors(repo, second, start)
        base = max(shared, key=lambda commit: commit.time)
    patch = repo.diff(base, first).patch
    return overlaps(patch, repo.diff(base, second).patch) if patch else set()


def _head(branch: Branch, start: Commit) -> Commit:
    try:
        return branch.head
    except UsageError:  # The worker was discarded.
        return start


def _ancestors(repo: Repo, head: Commit, start: Commit) -> set[Commit]:
    found, unread = {start}, [head]
    while unread:
        if (commit := unread.pop()) not in found:
            found.add(commit)
            unread += map(repo.resolve, commit.parents)
    return found
