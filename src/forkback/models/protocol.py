"""What the loop needs from a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from forkback.errors import ForkbackError
from forkback.trace.messages import AssistantMessage, Message, Usage


class ModelError(ForkbackError):
    """The model could not answer, even after retries."""

    usage = Usage()
    """What the replies cost that could not be used, such as a refusal."""


class ContextOverflowError(ModelError):
    """The request is larger than the model's window."""


@dataclass(frozen=True, slots=True)
class ToolSchema:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ModelRequest:
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    turn: int = 0
    """How many model turns the branch has had, compacted ones included."""
    cache_key: str = ""
    """The same for every fork of a run, so that providers route them to one cache."""


class Model(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def context_window(self) -> int | None: ...

    async def respond(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> AssistantMessage:
        """Answer the request, passing text to `on_text` as it arrives."""
