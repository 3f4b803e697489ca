"""How much of a recording still holds after a change."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Self

from forkback import Commit, Repo
from forkback.agent.tools import split_tools
from forkback.meta.recording import subagent_commits, subagents_named
from forkback.trace.conversation import (
    ModelSaid,
    SubagentActed,
    SubagentStarted,
    ToolIntent,
    ToolOutcome,
    UserSaid,
)
from forkback.trace.events import Merged


@dataclass
class Reach:
    """What a change to an agent affects."""

    every_turn: bool = False
    """Whether the model has changed, or what it is sent has."""
    tools: set[str] = field(default_factory=set)
    subagents: set[str] = field(default_factory=set)

    @classmethod
    def between(cls, old: Mapping[str, Any], new: Mapping[str, Any]) -> Self:
        """From the arguments of two agents."""
        changed = {name for name in new if new[name] != old[name]}
        tools, provided = zip(
            *(split_tools(side["tools"] or ()) for side in (old, new)), strict=True
        )
        teams = [side["subagents"] or () for side in (old, new)]
        shown = [
            ([each.schema for each in own], [(each["name"], each["description"]) for each in team])
            for own, team in zip(tools, teams, strict=True)
        ]
        if changed - {"tools", "subagents"} or shown[0] != shown[1] or provided[0] != provided[1]:
            return cls(every_turn=True)
        return cls(
            tools={a.name for a, b in zip(*tools, strict=True) if a.function != b.function},
            subagents={a["name"] for a, b in zip(*teams, strict=True) if a != b},
        )


@dataclass(frozen=True)
class Divergence:
    step: Commit | None
    """The first one that is affected."""
    shared: list[Commit]
    """The recording up to where the replay forks."""
    copied: list[Commit]
    """What is reused after that: the model turn that led to `step`, and its unaffected results."""


def diverge(
    repo: Repo, line: list[Commit], reach: Reach, replaced: Commit | None, since: int
) -> Divergence:
    """`reach` applies from the commit at the index `since`."""
    for index, commit in enumerate(line):
        if commit == replaced:
            return Divergence(commit, line[:index], [commit])
        if not isinstance(commit.event, ModelSaid):
            continue
        if reach.every_turn and index >= since:
            return Divergence(commit, line[:index], [])
        turn = _turn(line, index)
        earlier = {_call_id(each) for each in turn[: max(since - index, 0)] if each.type == "tool"}
        stale = _stale_calls(repo, turn, reach) - earlier
        if stale or replaced in turn:
            hit = (each for each in turn if each == replaced or _call_id(each) in stale)
            step = next((each for each in hit if each.event.is_step), commit)
            return Divergence(step, line[:index], _unaffected(turn, stale))
    return Divergence(None, line, [])


def _turn(line: list[Commit], index: int) -> list[Commit]:
    """A model's reply, and all that its calls led to."""
    following = (line[each] for each in range(index + 1, len(line)))
    led_to = takewhile(lambda each: not isinstance(each.event, ModelSaid | UserSaid), following)
    return [line[index], *led_to]


def _call_id(commit: Commit) -> str | None:
    if isinstance(commit.event, ToolIntent):
        return commit.event.call_id
    if isinstance(commit.event, ToolOutcome):
        return commit.event.message.call_id
    return next(iter(subagents_named(commit)), None)


def _ran(commits: list[Commit]) -> dict[str, str]:
    """The name of the tool that each call really started."""
    intents = (each.event for each in commits if isinstance(each.event, ToolIntent))
    return {each.call_id: each.name for each in intents}


def _stale_calls(repo: Repo, turn: list[Commit], reach: Reach) -> set[str]:
    stale = {call for call, name in _ran(turn).items() if name in reach.tools}
    for commit in turn if reach.tools or reach.subagents else ():
        for call, branch in subagents_named(commit).items():
            work = subagent_commits(repo, branch)
            kind = work[0].event.name if work and isinstance(work[0].event, SubagentStarted) else ""
            if not kind or kind in reach.subagents or reach.tools & {*_ran(work).values()}:
                stale.add(call)
    return stale


def _unaffected(turn: list[Commit], stale: set[str]) -> list[Commit]:
    """Calls overlap, so any change to the files since a stale one began may be its doing."""
    delegated = any(stale & subagents_named(each).keys() for each in turn)
    kept, begun = turn[:1], False
    for commit in turn[1:]:
        begun |= _call_id(commit) in stale
        if begun and commit.snapshot != kept[-1].snapshot:
            break
        by_subagent = delegated and isinstance(commit.event, SubagentActed | Merged)
        if not (by_subagent or _call_id(commit) in stale):
            kept.append(commit)
    while not isinstance(kept[-1].event, ToolOutcome | ModelSaid):
        kept.pop()
    return kept
