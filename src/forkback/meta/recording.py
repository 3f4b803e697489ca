"""Reading a recorded run."""

from collections.abc import Iterable, Iterator

from forkback.agent.state import State, fold, origin
from forkback.errors import UsageError
from forkback.repo.repo import Repo
from forkback.trace.commit import Commit
from forkback.trace.conversation import SubagentStarted, Updated

_SUBAGENTS = "_subagents"


def commits(repo: Repo, head: Commit, after: Commit | None = None) -> list[Commit]:
    """Those of one conversation up to `head`, oldest first, whether they are steps or not."""
    found = []
    while head != after:
        found.append(head)
        if not head.parents or isinstance(head.event, SubagentStarted):
            break
        head = repo.resolve(head.parents[0])
    return found[::-1]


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
    records = updates.get(_SUBAGENTS, {}).items()
    return {key.partition(":")[2]: record["branch"] for key, record in records if record}


def subagent_commits(repo: Repo, branch: str) -> list[Commit]:
    """Empty if its branch was discarded."""
    try:
        return commits(repo, repo.resolve(branch))
    except UsageError:
        return []
