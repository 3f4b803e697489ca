"""A branch as LangGraph shows a thread: all its messages, its state, and what it waits for."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import takewhile
from typing import Any

from langchain_core import messages as their
from langgraph.types import Interrupt

from forkback.agent.folds import line_of
from forkback.agent.state import State
from forkback.langchain.files import to_file_data
from forkback.langchain.messages import to_langchain, to_reply
from forkback.langchain.state import public
from forkback.langchain.tools import ARTIFACT
from forkback.repo.repo import Repo
from forkback.trace import conversation as said
from forkback.trace.commit import Commit


class Messages:
    """Every message of a conversation, read from its commits, so that no summary shortens it."""

    def __init__(self, repo: Repo, agent_name: str | None) -> None:
        self._repo = repo
        self._agent_name = agent_name
        self._head: str | None = None
        self._messages: list[their.BaseMessage] = []
        self._calls: list[str] = []
        """The ids of the latest turn's calls."""

    def at(self, head: Commit) -> list[their.BaseMessage]:
        """It reads only the commits that are new since the last call."""
        unread = [*takewhile(lambda commit: commit.id != self._head, line_of(self._repo, head))]
        if unread and self._head not in unread[-1].parents[:1]:  # The branch was reverted.
            self._messages = []
        for commit in reversed(unread):
            for message in messages_of(commit, self._agent_name):
                self._add(message)
        self._head = head.id
        return list(self._messages)

    def _add(self, message: their.BaseMessage) -> None:
        """Results go in the order of their calls, whichever finished first."""
        place = len(self._messages)
        if isinstance(message, their.AIMessage):
            self._calls = [call["id"] or "" for call in message.tool_calls]
        elif isinstance(message, their.ToolMessage):
            if message.tool_call_id not in self._calls:
                return  # Another program made this call, over MCP.
            later = self._calls[self._calls.index(message.tool_call_id) + 1 :]
            while getattr(self._messages[place - 1], "tool_call_id", None) in later:
                place -= 1
        self._messages.insert(place, message)


def messages_of(commit: Commit, agent_name: str | None) -> list[their.BaseMessage]:
    """The id of a message is that of its commit, so it also names a step to fork from."""
    match event := commit.event:
        case said.UserSaid():
            return [to_langchain(event.message, id=commit.id)]
        case said.ModelSaid():
            return [to_reply(event.message, id=commit.id, name=agent_name)]
        case said.ToolOutcome():
            artifact = dict(event.updates).get(ARTIFACT + event.message.call_id)
            return [to_langchain(event.message, id=commit.id, artifact=deepcopy(artifact))]
        case said.HistoryGiven():
            numbered = enumerate(event.messages)
            return [to_langchain(each, id=f"{commit.id}-{number}") for number, each in numbered]
    return []


def values_of(state: State, messages: list[their.BaseMessage]) -> dict[str, Any]:
    files = {path: to_file_data(data) for path, data in state.files.items()}
    return {"messages": messages, "files": files, **deepcopy(public(state.values))}


def interrupts_of(waiting: Sequence[said.Interrupt]) -> tuple[Interrupt, ...]:
    """One interrupt for all the calls that wait, as LangChain's middleware gives."""
    if not waiting:
        return ()
    requests = [
        {
            "name": each.name,
            "args": deepcopy(each.args),
            "description": each.description or said.describe_call(each.name, each.args),
        }
        for each in waiting
    ]
    reviews = [
        {"action_name": each.name, "allowed_decisions": list(each.allowed_decisions)}
        for each in waiting
    ]
    return (Interrupt({"action_requests": requests, "review_configs": reviews}, waiting[0].id),)
