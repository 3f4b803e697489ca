"""Holds every test to this: between compactions, a request extends the one before it."""

import pytest

from forkback.agent.loop import Loop
from forkback.trace.conversation import Compacted, ModelSaid, SubagentStarted


def prefix_fault(before, after) -> str | None:
    if after.system != before.system:
        return "the system prompt changed"
    if list(after.tools) != list(before.tools):
        return "the tools changed"
    if after.cache_key != before.cache_key:
        return "the cache key changed"
    if list(after.messages)[: len(before.messages)] != list(before.messages):
        return "an earlier message changed"
    return None


@pytest.fixture(autouse=True)
def stable_prefix(request, monkeypatch):
    """Compares each request with the last on its line of history, through forks and reverts.

    A test that moves the prefix on purpose says why: `@pytest.mark.prefix_moves("reason")`.
    """
    sent, faults, respond = {}, [], Loop._respond

    async def checked(run, asked):
        head = run.conversation.writer.head
        turn_seen = False
        for commit in run.conversation.core.history.ancestry(head):
            if turn_seen and commit.id in sent:
                if fault := prefix_fault(sent[commit.id], asked):
                    faults.append(f"turn {asked.turn} on {run.conversation.branch.name}: {fault}")
                break
            if isinstance(commit.event, Compacted | SubagentStarted):
                break
            turn_seen |= isinstance(commit.event, ModelSaid)
        sent[head.id] = asked
        return await respond(run, asked)

    monkeypatch.setattr(Loop, "_respond", checked)
    yield faults
    if marker := request.node.get_closest_marker("prefix_moves"):
        assert marker.args, "prefix_moves needs a reason"
    else:
        assert not faults, f"The request prefix moved, which loses the prompt cache: {faults}"
