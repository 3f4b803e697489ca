"""The events of a wrapped agent: another program, such as Claude Code, at work in a branch."""

from typing import Any, ClassVar

from forkback.trace.conversation import describe_call, json_text
from forkback.trace.events import Outcome, Record
from forkback.trace.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolCall,
    ToolMessage,
    UserMessage,
)


class TranscriptChange(Record, frozen=True):
    """How an agent's own transcript differs from the one at its event before."""

    path: str
    """Where the file lies in the agent's home."""
    kept: int = 0
    """How many of the earlier lines remain."""
    added: tuple[str, ...] = ()


class Wrapped(Outcome, frozen=True, kw_only=True):
    agent: str
    turn: str = ""
    """The agent's id for the round that it is in. Those agents call a round a turn."""
    transcript: TranscriptChange | None = None

    def messages(self) -> tuple[Message, ...]:
        """What it adds to the conversation, for an export."""
        return ()


class Prompted(Wrapped, frozen=True, kw_only=True, tag="wrap_prompt"):
    text: str

    def summary(self) -> str:
        return f"user: {self.text}"

    def details(self) -> str:
        return self.text if "\n" in self.text or len(self.text) > 60 else ""

    def messages(self) -> tuple[Message, ...]:
        return (UserMessage((Text(self.text),)),)


class Called(Wrapped, frozen=True, kw_only=True, tag="wrap_tool"):
    call_id: str
    name: str
    args: dict[str, Any]
    result: str
    is_error: bool = False
    by_subagent: bool = False

    def summary(self) -> str:
        return describe_call(self.name, self.args) + "  (error)" * self.is_error

    def details(self) -> str:
        rest = dict(list(self.args.items())[1:])  # The first argument is in the summary.
        return f"{json_text(rest)}\n{self.result}" if rest else self.result

    def messages(self) -> tuple[Message, ...]:
        return (
            AssistantMessage((ToolCall(self.call_id, self.name, self.args),)),
            ToolMessage(self.call_id, self.name, (Text(self.result),), self.is_error),
        )


class Replied(Wrapped, frozen=True, kw_only=True, tag="wrap_reply"):
    """The end of a round."""

    text: str

    def summary(self) -> str:
        return f"{self.agent}: {self.text}"

    def details(self) -> str:
        return self.text

    def messages(self) -> tuple[Message, ...]:
        return (AssistantMessage((Text(self.text),)),)


class Changed(Wrapped, frozen=True, kw_only=True, tag="wrap_change"):
    """What a program did that no hook reported."""

    def summary(self) -> str:
        return f"changes by {self.agent}"


class Transcribed(Wrapped, frozen=True, kw_only=True, tag="wrap_transcript"):
    """What an agent wrote for itself after its last step: lines of its transcript, and caches."""

    is_step: ClassVar[bool] = False
