"""Reading a recorded run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from forkback import Commit, Repo
from forkback.agent.folds import line_of
from forkback.agent.state import State, fold, origin
from forkback.errors import UsageError
from forkback.trace.conversation import (
    SUBAGENTS,
    Compacted,
    ModelSaid,
    RepliesDiscarded,
    StateChange,
    ToolIntent,
    Updated,
)
from forkback.trace.events import ExecOutcome
from forkback.trace.messages import Usage

_WORK = (ModelSaid, ToolIntent, StateChange, Compacted, ExecOutcome)
"""The time before one of these counts as work. Before any other, it was a wait for a person."""


@dataclass(frozen=True)
class Spent:
    calls: int = 0
    """Requests to a model, those of subagents and for summaries included."""
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0

    @property
    def tokens(self) -> int:
        return self.usage.input_tokens + self.usage.output_tokens

    def __add__(self, other: "Spent") -> "Spent":
        calls, seconds = self.calls + other.calls, self.seconds + other.seconds
        return Spent(calls, self.usage + other.usage, seconds)


def ancestry(repo: Repo, head: Commit, after: Commit) -> Iterator[Commit]:
    """The commits of one conversation since another, newest first, steps or not."""
    return takewhile(lambda commit: commit != after, line_of(repo, head))


def commits(repo: Repo, head: Commit) -> list[Commit]:
    """All the commits of one conversation, oldest first."""
    return [*line_of(repo, head)][::-1]


def with_states(line: Iterable[Commit]) -> Iterator[tuple[State, Commit]]:
    """Each commit of a conversation, with the agent's state just before it."""
    state = None
    for commit in line:
        state = state or origin(commit)
        assert state
        yield state, commit
        state = fold(state, commit, {})


def subagents_named(commit: Commit) -> dict[str, str]:
    """The branches of the subagents that this commit tells of, by the id of their `task` call."""
    updates = dict(commit.event.updates) if isinstance(commit.event, Updated) else {}
    records = updates.get(SUBAGENTS, {}).items()
    return {key.partition(":")[2]: record["branch"] for key, record in records if record}


def subagent_commits(repo: Repo, branch: str) -> list[Commit]:
    """The commits of a subagent, or none if its branch was discarded."""
    try:
        return commits(repo, repo.resolve(branch))
    except UsageError:
        return []


def spent_on(repo: Repo, line: list[Commit]) -> Spent:
    """What it took to make these commits, with the subagents that they started."""
    total = Spent()
    for commit in line:
        event = commit.event
        if isinstance(event, _WORK):
            total += Spent(seconds=max(commit.time - repo.resolve(commit.parents[0]).time, 0))
        if isinstance(event, ModelSaid | Compacted):
            total += Spent(1, event.usage)
        elif isinstance(event, RepliesDiscarded):
            total += Spent(0, event.usage)
    for name in {name for commit in line for name in subagents_named(commit).values()}:
        total += replace(spent_on(repo, subagent_commits(repo, name)), seconds=0)
    return total
